"""One epoch in each framework: with `ElasticTrainer` if `elastic` has arguments for it."""

import os

import lightning
import torch
import transformers
from torch.utils.data import DataLoader
from transformers import GPT2Config, GPT2LMHeadModel, TrainingArguments

import asyncrdzv.lightning
import asyncrdzv.transformers


def gpt():
    torch.manual_seed(0)
    sizes = {"vocab_size": 2048, "n_positions": 128, "n_embd": 256, "n_layer": 2, "n_head": 4}
    return GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))


def texts(count, tokens):
    return [{"input_ids": row, "labels": row} for row in torch.randint(2048, (count, tokens))]


def hugging_face(model, data, batch_size, accumulation, folder, elastic):
    args = TrainingArguments(
        folder,
        per_device_train_batch_size=batch_size,
        gradient_accumulation_steps=accumulation,
        num_train_epochs=1,
        use_cpu=True,
    )
    kind = asyncrdzv.transformers.ElasticTrainer if elastic else transformers.Trainer
    return kind(model, args, train_dataset=data, **elastic).train().global_step


class Module(lightning.LightningModule):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def training_step(self, batch):
        return self.model(**batch).loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=5e-5)


def with_lightning(model, data, batch_size, accumulation, folder, elastic):
    settings = {"default_root_dir": folder, "max_epochs": 1}
    if elastic:
        trainer = asyncrdzv.lightning.ElasticTrainer(
            count_items=lambda batch: batch["labels"][:, 1:].numel(), **settings, **elastic
        )
    else:
        devices = int(os.environ["WORLD_SIZE"])
        trainer = lightning.Trainer(
            strategy="ddp", devices=devices, accumulate_grad_batches=accumulation, **settings
        )
    trainer.fit(Module(model), DataLoader(data, batch_size, shuffle=True))
    return trainer.global_step
