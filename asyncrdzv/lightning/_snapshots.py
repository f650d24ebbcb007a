"""Lightning's checkpoint between two steps, with what it leaves out. Training goes on from one."""

import logging
import zipfile
from typing import Any

import torch
from fsspec.core import url_to_fs
from lightning.pytorch import Trainer

from asyncrdzv import ConfigError
from asyncrdzv.lightning._loops import Checkpoint, dump_checkpoint, go_on_as_usual

log = logging.getLogger("asyncrdzv")

#: The entry of a checkpoint that makes it a snapshot.
OURS = "asyncrdzv"
_KEPT = 2


def take(trainer: Trainer) -> Checkpoint:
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
        "frozen": [name for name, each in module.named_parameters() if not each.requires_grad],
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
    evaluating, frozen = set(saved["evaluating"]), set(saved["frozen"])
    for name, module in trainer.lightning_module.named_modules():
        module.training = name not in evaluating
    for name, parameter in trainer.lightning_module.named_parameters():
        parameter.requires_grad_(name not in frozen)


class Folder:
    """The last snapshots on disk, in `default_root_dir`. Each method is a collective."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._files, self._path = url_to_fs(f"{trainer.default_root_dir}/elastic")

    def save(self) -> None:
        trainer, files = self._trainer, self._files
        snapshot = take(trainer)
        if trainer.strategy.is_global_zero:
            path = self._name(trainer.global_step)
            files.makedirs(self._path, exist_ok=True)
            with files.open(f"{path}.partial", "wb") as file:
                torch.save(snapshot, file)
            files.mv(f"{path}.partial", path)
            older = [step for step in self._steps() if step <= trainer.global_step][_KEPT:]
            for stale in [*map(self._name, older), *files.glob(f"{self._path}/*.partial")]:
                files.rm(stale)
        trainer.strategy.barrier()

    def load(self, weights_only: bool | None) -> Checkpoint:
        """The newest whole one, or an empty one."""
        strategy = self._trainer.strategy
        own = torch.tensor(next(filter(self._is_whole, self._steps()), 0))
        newest = int(strategy.reduce(own.to(strategy.root_device), reduce_op="max"))
        if not newest:
            return {}
        if not strategy.reduce_boolean_decision(self._is_whole(newest)):
            raise ConfigError(
                f"only some ranks see {self._name(newest)}; default_root_dir must be on a file "
                "system that all share"
            )
        if strategy.is_global_zero:
            log.warning(
                "going on from %s; for a new run, use another default_root_dir", self._name(newest)
            )
        with self._files.open(self._name(newest), "rb") as file:
            snapshot: Checkpoint = torch.load(file, "cpu", weights_only=weights_only is not False)
        return snapshot

    def _name(self, step: int) -> str:
        return f"{self._path}/step-{step}.ckpt"

    def _steps(self) -> list[int]:
        names = self._files.ls(self._path, detail=False) if self._files.isdir(self._path) else []
        numbers = [name.rpartition("/step-")[2].removesuffix(".ckpt") for name in names]
        return sorted((int(number) for number in numbers if number.isdecimal()), reverse=True)

    def _is_whole(self, step: int) -> bool:
        """A machine that loses power can leave a file short, though it has been renamed."""
        try:
            with self._files.open(self._name(step), "rb") as file:
                if zipfile.is_zipfile(file):
                    return True
        except FileNotFoundError:
            return False
        log.warning("%s is not whole, so training cannot go on from it", self._name(step))
        return False
