"""A user's script for Lightning's Trainer."""

import lightning
import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from torch.optim.lr_scheduler import OneCycleLR, ReduceLROnPlateau
from torch.utils.data import DataLoader

from asyncrdzv.lightning import ElasticTrainer
from tests.trainers import texts
from tests.trainers.settings import BATCH, EPOCHS, SEED, SIZE

QUIET = {"enable_progress_bar": False, "enable_model_summary": False}


def tokens(batch):
    return (batch["labels"][:, 1:] != -100).sum()


class Module(lightning.LightningModule):
    def __init__(self, diary=None):
        super().__init__()
        self.save_hyperparameters(logger=False)
        self.gpt, self.diary = texts.gpt().train(), diary
        self.evaluations = []

    def training_step(self, batch):
        assert self.gpt.training
        if self.diary:
            rate = self.trainer.optimizers[0].param_groups[0]["lr"]
            self.diary.note(self.global_step, rate, batch["input_ids"])
        loss = self.gpt(**batch).loss
        self.log("loss", loss, on_epoch=True, sync_dist=True, batch_size=len(batch["labels"]))
        return loss

    def validation_step(self, batch):
        if self.diary:
            self.diary.obey(f"evaluating-{self.global_step}")
        self.log("score", self.gpt(**batch).loss, sync_dist=True, batch_size=1)

    def on_validation_end(self):
        if self.trainer.state.fn == "fit" and not self.trainer.sanity_checking:
            self.evaluations.append(self.global_step)

    def on_save_checkpoint(self, checkpoint):
        checkpoint["evaluations"] = list(self.evaluations)

    def on_load_checkpoint(self, checkpoint):
        self.evaluations = list(checkpoint["evaluations"])

    def configure_optimizers(self):
        # Adam would blow up the rounding of gradients that should be 0.
        optimizer = torch.optim.AdamW(self.parameters(), lr=0.01, eps=1e-4)
        steps = self.trainer.estimated_stepping_batches
        cycle = OneCycleLR(optimizer, 0.01, total_steps=steps)
        # No score is better by that much, so it acts after each epoch but the first.
        self.plateau = ReduceLROnPlateau(optimizer, patience=0, threshold=1e3, threshold_mode="abs")
        schedulers = [
            {"scheduler": cycle, "interval": "step"},
            {"scheduler": self.plateau, "monitor": "score"},
        ]
        return [optimizer], schedulers


def loader(count=SIZE, **options):
    return DataLoader(texts.texts(count), collate_fn=texts.collate, **options)


def main(folder, rendezvous=None, own=False, per_device_train_batch_size=2, workers=0, **more):
    lightning.seed_everything(SEED, verbose=False)
    diary = texts.Diary(folder)
    module, stopper = Module(diary), EarlyStopping("score", min_delta=100, patience=100)
    settings = QUIET | {
        "default_root_dir": f"{folder}/output",
        "max_epochs": EPOCHS,
        "gradient_clip_val": 1.0,
        "log_every_n_steps": 1,
        "callbacks": [stopper, ModelCheckpoint(every_n_train_steps=3)],
    }
    if own:
        trainer, data = lightning.Trainer(**settings), loader(batch_sampler=texts.SameBatches())
    else:
        trainer = ElasticTrainer(
            global_batch_size=BATCH, rendezvous=rendezvous, count_items=tokens, **settings | more
        )
        data = loader(batch_size=per_device_train_batch_size, shuffle=True, num_workers=workers)
    trainer.fit(module, data, loader(6))
    counts = [
        stopper.wait_count,
        module.plateau.last_epoch,
        trainer.fit_loop.epoch_loop._batches_that_stepped,  # The loggers' step
    ]
    trainer.save_checkpoint(f"{folder}/saved-by-{diary.name}")
    diary.finish(
        module,
        losses=[],
        evaluations=module.evaluations,
        counts=counts,
        score=trainer.validate(module, loader(6), verbose=False)[0]["score"],
        is_first=trainer.is_global_zero,
    )
