"""Fine-tunes distilgpt2 on the lines of a text file, with Lightning's Trainer."""

import argparse
from pathlib import Path

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer, DataCollatorForLanguageModeling

from asyncrdzv import BlockingRendezvous
from asyncrdzv.lightning import ElasticTrainer

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("file", type=Path)
parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
parser.add_argument("--output", default="finetuned", help="a folder that all hosts share")
parser.add_argument("--epochs", type=int, default=1)
parser.add_argument("--rate", type=float, default=5e-5)
parser.add_argument("--in-process", action="store_true", help="if the launcher has that flag")
args = parser.parse_args()


class LanguageModel(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = AutoModelForCausalLM.from_pretrained(args.model).train()

    def training_step(self, batch):
        loss = self.model(**batch).loss
        self.log("loss", loss, prog_bar=True)
        return loss

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=args.rate)
        steps = self.trainer.estimated_stepping_batches
        schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.1, steps)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


tokenizer = AutoTokenizer.from_pretrained(args.model)
tokenizer.pad_token = tokenizer.eos_token
lines = [line for line in args.file.read_text(encoding="utf-8").splitlines() if line.strip()]
loader = DataLoader(
    [tokenizer(line, truncation=True, max_length=128) for line in lines],
    batch_size=4,
    shuffle=True,
    collate_fn=DataCollatorForLanguageModeling(tokenizer, mlm=False),
)

trainer = ElasticTrainer(
    default_root_dir=args.output,
    max_epochs=args.epochs,
    log_every_n_steps=5,
    callbacks=[ModelCheckpoint(every_n_train_steps=100)],
    global_batch_size=16,
    count_items=lambda batch: (batch["labels"][:, 1:] != -100).sum(),  # The predicted tokens
    rendezvous=BlockingRendezvous.from_env() if args.in_process else None,
)
trainer.fit(module := LanguageModel(), loader)
if trainer.is_global_zero:
    module.model.save_pretrained(f"{args.output}/model")
    tokenizer.save_pretrained(f"{args.output}/model")
