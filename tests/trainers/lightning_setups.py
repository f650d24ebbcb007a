"""Lightning's callbacks and strategies, on a tiny module."""

from functools import partial

import datasets
import lightning
import torch
from lightning.pytorch import callbacks
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.strategies import DDPStrategy, ModelParallelStrategy
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.utils.data import DataLoader

from asyncrdzv.lightning import ElasticTrainer
from asyncrdzv.torch import ElasticStream
from tests.trainers.stages import BATCH, EPOCHS, SAMPLES, Average, weights


class Module(lightning.LightningModule):
    def __init__(self, at_step):
        super().__init__()
        torch.manual_seed(0)
        self.backbone, self.head = torch.nn.Linear(6, 6), torch.nn.Linear(6, 6)
        self.at_step, self.average, self.rates = at_step, Average(), []

    def loss(self, batch):
        return (self.head(self.backbone(batch).tanh()) - batch).square().mean()

    def training_step(self, batch):
        self.at_step(self.global_step)
        self.log("trained", loss := self.loss(batch), on_epoch=True)
        return loss

    def validation_step(self, batch):
        self.log("score", self.loss(batch), sync_dist=True)

    def on_train_batch_end(self, *_):
        self.average.add(self.head.weight)

    def configure_optimizers(self):
        optimizer = self.make_optimizer([each for each in self.parameters() if each.requires_grad])
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.8)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    def make_optimizer(self, parameters):
        return torch.optim.Adam(parameters, lr=0.05, eps=1e-3)


class Unfreezing(Module):
    """It adds a group by itself, in the middle of an epoch, and later freezes another layer."""

    def __init__(self, at_step):
        super().__init__(at_step)
        self.backbone.requires_grad_(False)

    def on_train_batch_start(self, *_):
        if self.global_step == 2:
            self.backbone.requires_grad_(True)
            self.trainer.optimizers[0].add_param_group({"params": self.backbone.parameters()})
        if self.global_step == 4:
            self.head.requires_grad_(False)


class FailingLate(Module):
    """A fault comes after a step's checkpoint, which only the survivors remember."""

    def training_step(self, batch):
        return self.loss(batch)

    def on_train_batch_end(self, *_):
        self.at_step(self.global_step - 1)


class Partial(Module):
    """Its checkpoints leave out the frozen layer, in the way that Lightning's manual shows."""

    def __init__(self, at_step):
        super().__init__(at_step)
        self.backbone.requires_grad_(False)
        self.strict_loading = False

    def state_dict(self):
        return {key: each for key, each in super().state_dict().items() if "backbone" not in key}


class LineSearch(Module):
    def make_optimizer(self, parameters):
        return torch.optim.LBFGS(parameters, max_iter=2, line_search_fn="strong_wolfe")


class Zero(Module):
    def make_optimizer(self, parameters):
        return ZeroRedundancyOptimizer(parameters, torch.optim.Adam, lr=0.05, eps=1e-3)


class Sharded(Module):
    def configure_model(self):
        self.unused = torch.nn.Linear(2, 2)
        for layer in self.backbone, self.head, self.unused:
            fully_shard(layer, mesh=self.device_mesh["data_parallel"], reshard_after_forward=True)


class ShardedUnfreezing(Unfreezing, Sharded):
    pass


class EachEpoch(callbacks.WeightAveraging):
    def should_update(self, step_idx=None, epoch_idx=None):
        return epoch_idx is not None


def loader(count, batch_size=2):
    samples = torch.randn(count, 6, generator=torch.Generator().manual_seed(count))
    return DataLoader(samples, batch_size)


def fit(folder, at_step, kind=Module, per_device=2, more=(), data=None, **options):
    module, best = kind(at_step), callbacks.ModelCheckpoint(monitor="score")
    defaults = {"enable_progress_bar": False, "enable_model_summary": False, "logger": False}
    trainer = ElasticTrainer(
        global_batch_size=BATCH,
        default_root_dir=folder,
        max_epochs=EPOCHS,
        gradient_clip_val=0.3,
        callbacks=[callbacks.ModelCheckpoint(f"{folder}/last", every_n_train_steps=3), best, *more],
        **defaults | {"extra_state": {"average": module.average}} | options,
    )
    trainer.fit(module, loader(SAMPLES, per_device) if data is None else data, loader(9))
    return {
        "weights": weights(module, sharded=issubclass(kind, Sharded)),
        "average": module.average.state_dict(),
        "best": best.best_model_score,
        "rates": [group["lr"] for group in trainer.optimizers[0].param_groups],
    }


def callbacks_that_change_weights(*where, **elastic):
    more = [callbacks.BackboneFinetuning(1), callbacks.EMAWeightAveraging(decay=0.7)]
    return fit(*where, more=more, **elastic)


def callbacks_that_watch(folder, at_step, bar=callbacks.RichProgressBar, **elastic):
    def check_the_timer(*_):
        assert timer.start_time() is None  # It would count the last round twice.

    timer = callbacks.Timer("00:01:00:00")
    more = [
        bar(),
        callbacks.DeviceStatsMonitor(),
        callbacks.EarlyStopping("score", patience=9),
        callbacks.LambdaCallback(on_fit_start=check_the_timer),
        callbacks.LearningRateMonitor(),
        callbacks.ModelCheckpoint(f"{folder}/failed", save_on_exception=True, save_last=True),
        callbacks.OnExceptionCheckpoint(f"{folder}/exception"),
        callbacks.RichModelSummary(),
        callbacks.ThroughputMonitor(len, window_size=2),
        timer,
        type("Writer", (callbacks.BasePredictionWriter,), {})(),
    ]
    shown = {"enable_progress_bar": True, "enable_model_summary": True, "log_every_n_steps": 1}
    logger = lightning.pytorch.loggers.CSVLogger(folder, version=0)
    return fit(folder, at_step, more=more, logger=logger, **shown, **elastic)


def averaging_each_epoch(*where, **elastic):
    return fit(*where, more=[EachEpoch()], **elastic)


def static_graph(*where, kind=Module, **elastic):
    strategy = DDPStrategy(static_graph=True, gradient_as_bucket_view=True)
    return fit(*where, kind, per_device=1, strategy=strategy, **elastic)


def other_ddp_options(*where, **elastic):
    strategy = DDPStrategy(
        cluster_environment=LightningEnvironment(),
        process_group_backend="gloo",
        find_unused_parameters=True,
        gradient_as_bucket_view=True,
        broadcast_buffers=False,
        bucket_cap_mb=1e-4,
    )
    return fit(*where, Unfreezing, per_device=1, strategy=strategy, **elastic)


def fsdp(*where, kind=Sharded, in_shards=True, **elastic):
    strategy = ModelParallelStrategy(4, 1, save_distributed_checkpoint=in_shards)
    return fit(*where, kind, per_device=1, strategy=strategy, **elastic)


tqdm_bar = partial(callbacks_that_watch, bar=callbacks.TQDMProgressBar)
unfreezing = partial(fit, kind=Unfreezing)
unfreezing_a_static_graph = partial(static_graph, kind=Unfreezing)
double_precision = partial(fit, precision="64-true")
failing_after_a_checkpoint = partial(fit, kind=FailingLate)
partial_state_dict = partial(fit, kind=Partial)
line_search = partial(double_precision, kind=LineSearch)
zero = partial(fit, kind=Zero)
fsdp_with_whole_checkpoints = partial(fsdp, in_shards=False)
fsdp_with_unfreezing = partial(fsdp, kind=ShardedUnfreezing)


def streamed():
    def source(lane, lanes, epoch):
        return loader(SAMPLES + epoch).dataset[lane::lanes]

    return ElasticStream(source, BATCH, lanes=3, shuffle_buffer=4)


def stream(*where, **elastic):
    return fit(*where, data=streamed(), max_steps=12, val_check_interval=4, **elastic)


def stream_in_epochs(*where, **elastic):
    options = {"limit_train_batches": 4, "reload_dataloaders_every_n_epochs": 1, "max_steps": 12}
    return fit(*where, data=DataLoader(streamed(), 1), **options, **elastic)


def fsdp_on_a_stream(*where, **elastic):
    return fsdp(*where, data=DataLoader(streamed(), 1), max_steps=12, **elastic)


def iterable_dataset(*where, **elastic):
    def collate(rows):
        return torch.tensor([row["values"] for row in rows])

    rows = datasets.Dataset.from_dict({"values": loader(SAMPLES).dataset}).to_iterable_dataset(4)
    data = DataLoader(rows, 2, collate_fn=collate, num_workers=1)
    return fit(*where, data=data, max_steps=12, **elastic)
