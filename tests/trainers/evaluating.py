"""Scripts that evaluate weights that do not move, on a number of samples that nothing divides."""

import importlib

import lightning
import torch

import asyncrdzv.lightning
import asyncrdzv.transformers
from tests.trainers import hugging_face, texts, with_lightning
from tests.trainers.settings import BATCH, SIZE

#: Two ranks' shares then differ by a batch of Lightning's, and Accelerate's last batch is short.
COUNT, PER_DEVICE = 17, 4


def main(folder, rendezvous=None, own=False, framework=None):
    elastic = {} if own else {"global_batch_size": BATCH, "rendezvous": rendezvous}
    diary = texts.Diary(folder)
    diary.finish(torch.nn.Identity(), values=globals()[framework](f"{folder}/{own}", elastic))


def _labelled(samples):
    batch = texts.collate(samples)
    return batch | {"labels": batch["input_ids"][:, 0] % 2}


def _hugging_face(folder, elastic, model, collate):
    importlib.reload(asyncrdzv.transformers)  # It reads the environment, which has changed since.
    settings = {"learning_rate": 0, "max_steps": 1, "per_device_eval_batch_size": PER_DEVICE}
    trainer = (asyncrdzv.transformers.ElasticTrainer if elastic else hugging_face.OwnTrainer)(
        model,
        hugging_face.arguments(folder, metric_for_best_model=None, **settings),
        collate,
        texts.texts(),
        {"last_is_first_ranks": texts.texts(COUNT), "last_is_seconds": texts.texts(COUNT + 5)},
        **elastic,
    )
    trainer.train()
    entries = (each for entry in trainer.state.log_history for each in entry.items())
    return {name: value for name, value in entries if name.endswith("s_loss")}


def classifier(folder, elastic):
    return _hugging_face(folder, elastic, texts.gpt(classifier=True), _labelled)


def language_model(folder, elastic):
    return _hugging_face(folder, elastic, texts.gpt(), texts.collate)


class _Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(1, 1)

    def training_step(self, batch):
        self.log("trained", batch.mean(), on_step=False, on_epoch=True, sync_dist=True)
        return self.layer(batch).mean()

    def validation_step(self, batch, _, dataloader_idx):
        self.all_gather(batch[0])  # It would wait for ever if a rank had fewer batches.
        self.log("mean", batch.mean(), sync_dist=True)
        self.log("sum", batch.sum(), reduce_fx="sum", sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0)


def in_lightning(folder, elastic):
    def loader(count):
        return torch.utils.data.DataLoader(torch.arange(1.0, count + 1)[:, None], PER_DEVICE)

    kind = asyncrdzv.lightning.ElasticTrainer if elastic else lightning.Trainer
    trainer = kind(default_root_dir=folder, max_epochs=1, **with_lightning.QUIET, **elastic)
    trainer.fit(_Module(), loader(SIZE), [loader(COUNT), loader(COUNT + 2)])
    return {name: float(value) for name, value in trainer.callback_metrics.items()}
