"""Lightning's checkpoint between two steps, with what it leaves out. Training goes on from one."""

from typing import Any

from lightning.pytorch import Trainer

from asyncrdzv import ConfigError
from asyncrdzv._adapters import modes
from asyncrdzv._adapters.checksums import Checksums
from asyncrdzv.lightning import _callbacks
from asyncrdzv.lightning._loops import Checkpoint, dump_checkpoint, go_on_as_usual

#: The entry of a checkpoint that makes it a snapshot. Those of earlier releases have no key
#: after `frozen`.
OURS = "asyncrdzv"
#: The entry, in any checkpoint, with the states of the objects in `extra_state`.
EXTRA = "asyncrdzv_extra_state"
#: The entry, in any checkpoint of a training on a stream, with that stream's `state_dict()`.
STREAM = "asyncrdzv_stream"


def take(trainer: Trainer, checksums: Checksums | None = None) -> Checkpoint:
    """Its tensors are the live ones."""
    checkpoint, module = dump_checkpoint(trainer), trainer.lightning_module
    # These can hold any object, and `fit` does not read them.
    for owner in filter(None, (type(module), trainer.datamodule)):  # type: ignore[attr-defined]
        for kind in ("KEY", "NAME", "TYPE"):
            checkpoint.pop(getattr(owner, f"CHECKPOINT_HYPER_PARAMS_{kind}"), None)
    checkpoint[OURS] = {
        "version": 1,
        "data": trainer.train_dataloader.loader.settings,  # type: ignore[union-attr]
        "should_stop": trainer.should_stop,
        "metrics": dict(trainer.callback_metrics),
        "evaluating": [name for name, each in module.named_modules() if not each.training],
        **modes.describe(module, trainer.optimizers),
        "untracked": [
            name
            for name, each in module.named_modules()
            if not getattr(each, "track_running_stats", True)
        ],
        "callbacks": _callbacks.unsaved_progress(trainer),
        "checksums": checksums,
    }
    return checkpoint


def finish_loading(trainer: Trainer, saved: dict[str, Any]) -> None:
    """Before the first step. `saved` is the snapshot's own entry."""
    settings = trainer.train_dataloader.loader.settings  # type: ignore[union-attr]
    if settings != saved["data"]:
        raise ConfigError(
            f"the job has trained with the data settings {saved['data']}, and this process has "
            f"{settings}; use the same dataset, global_batch_size and seed everywhere, or another "
            "default_root_dir for a new job"
        )
    go_on_as_usual(trainer)
    trainer.callback_metrics.update(saved["metrics"])
    restore_modes(trainer, saved)


def restore_modes(trainer: Trainer, saved: dict[str, Any]) -> None:
    evaluating, untracked = set(saved["evaluating"]), saved.get("untracked")
    for name, module in trainer.lightning_module.named_modules():
        module.training = name not in evaluating
        if untracked is not None and hasattr(module, "track_running_stats"):
            module.track_running_stats = name not in untracked
    modes.freeze_only(trainer.lightning_module, saved["frozen"])
