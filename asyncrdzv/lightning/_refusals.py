"""What Lightning can do, but not when the world size changes."""

from typing import NoReturn

from lightning.pytorch import LightningModule, Trainer, callbacks
from lightning.pytorch.strategies import DDPStrategy, Strategy
from lightning.pytorch.utilities.signature_utils import is_param_in_hook_signature

from asyncrdzv import ConfigError

_CALLBACKS = {
    callbacks.GradientAccumulationScheduler: "global_batch_size fixes the accumulation",
    callbacks.BatchSizeFinder: "training would go on from the trial's checkpoint",
    callbacks.LearningRateFinder: "training would go on from the trial's checkpoint",
    callbacks.StochasticWeightAveraging: "it changes the loop in ways that no checkpoint has",
}


def check_strategy(strategy: str | Strategy) -> None:
    if isinstance(strategy, str):
        name = strategy
        is_ddp = strategy.lower().partition("_find_unused")[0] in ("auto", "ddp")
    else:
        name = type(strategy).__name__
        is_ddp = type(strategy) is DDPStrategy and strategy._start_method == "popen"  # noqa: SLF001
    if not is_ddp:
        refuse(f"strategy={name}", "only plain DDP has the whole state in each process")


def check_fit(trainer: Trainer, module: LightningModule) -> None:
    for callback in trainer.callbacks:  # type: ignore[attr-defined]
        for kind, why in _CALLBACKS.items():
            if isinstance(callback, kind):
                refuse(kind.__name__, why)
    if trainer.overfit_batches:  # type: ignore[attr-defined]
        refuse("overfit_batches", "the samples are dealt out for you")
    if not module.automatic_optimization:
        refuse("automatic_optimization=False", "the gradients are accumulated for you")
    if is_param_in_hook_signature(module.training_step, "dataloader_iter", explicit=True):
        refuse("training_step(dataloader_iter)", "the batches are dealt out for you")


def refuse(name: str, why: str) -> NoReturn:
    raise ConfigError(f"ElasticTrainer cannot work with {name}, since {why}; train without it")
