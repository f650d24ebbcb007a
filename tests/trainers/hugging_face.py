"""A user's script for Hugging Face's Trainer."""

import importlib

from torch.utils.data import DataLoader
from transformers import EarlyStoppingCallback, Trainer, TrainingArguments

import asyncrdzv.transformers
from asyncrdzv.transformers import ElasticTrainer
from tests.trainers import texts
from tests.trainers.settings import BATCH, EPOCHS, SEED


class OwnTrainer(Trainer):
    def get_train_dataloader(self):
        batches = texts.SameBatches()
        loader = DataLoader(
            self.train_dataset, batch_sampler=batches, collate_fn=self.data_collator
        )
        loader.set_epoch = batches.set_epoch
        return loader


def arguments(folder, kind=TrainingArguments, **more):
    settings = {
        "per_device_train_batch_size": 2,
        "per_device_eval_batch_size": 1,
        "num_train_epochs": EPOCHS,
        "learning_rate": 0.01,
        "adam_epsilon": 1e-4,  # Adam would blow up the rounding of gradients that should be 0.
        "warmup_steps": 3,
        "weight_decay": 0.1,
        "seed": SEED,
        "logging_steps": 1,
        "eval_strategy": "epoch",
        "metric_for_best_model": "loss",
        "save_steps": 3,
        "include_num_input_tokens_seen": "non_padding",
        "disable_tqdm": True,
        "dataloader_pin_memory": False,
    }
    return kind(f"{folder}/output", **settings | more)


def main(folder, rendezvous=None, own=False, workers=0, hang_timeout=None, **more):
    importlib.reload(asyncrdzv.transformers)  # It reads the environment, which has changed since.
    diary, model = texts.Diary(folder), texts.gpt()

    def note(module, _, inputs):
        if module.training:
            rate = trainer.optimizer.param_groups[0]["lr"]
            diary.note(trainer.state.global_step, rate, inputs["input_ids"])
        else:
            diary.obey(f"evaluating-{trainer.state.global_step}")

    def collate(samples):
        batch = texts.collate(samples)
        return batch | {"attention_mask": (batch["labels"] >= 0).long()}

    model.register_forward_pre_hook(note, with_kwargs=True)
    wanted = {name: more.pop(name) for name in more.keys() & {"copy_weights"}}
    elastic = wanted | {
        "global_batch_size": BATCH,
        "rendezvous": rendezvous,
        "hang_timeout": hang_timeout,
    }
    # No evaluation is better by that much, so it counts each after the first.
    stopper = EarlyStoppingCallback(100, early_stopping_threshold=100)
    trainer = (OwnTrainer if own else ElasticTrainer)(
        model,
        arguments(folder, dataloader_num_workers=workers, **more),
        collate,
        texts.texts(),
        texts.texts(6),
        callbacks=[stopper],
        **{} if own else elastic,
    )
    trainer.evaluate()  # After this, Accelerate takes the bare model for a prepared one.
    stopper.early_stopping_patience_counter = 0
    trainer.train()
    history, patience = list(trainer.state.log_history), stopper.early_stopping_patience_counter
    trainer.save_model(f"{folder}/saved-by-{diary.name}")
    diary.finish(
        model,
        losses=[entry["loss"] for entry in history if "loss" in entry],
        evaluations=[entry["step"] for entry in history if "eval_loss" in entry],
        counts=[patience, trainer.state.num_input_tokens_seen],
        score=trainer.evaluate()["eval_loss"],
        is_first=trainer.is_world_process_zero(),
    )
