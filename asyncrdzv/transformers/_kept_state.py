"""All objects whose state a trainer keeps, and their way into a checkpoint and back."""

import contextlib
import functools
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel, Trainer
from transformers.trainer import OPTIMIZER_NAME

from asyncrdzv._adapters import extra_state, modes, optimizers
from asyncrdzv._adapters.checksums import (
    Checksums,
    Objects,
    check_load,
    checksums,
    compare_replicas,
)
from asyncrdzv._adapters.deferring import Deferral
from asyncrdzv._adapters.saving import Saves
from asyncrdzv.transformers import _state_file
from asyncrdzv.transformers._trl import Metrics


class KeptState:
    """Make it before any weights are loaded or trained. Saving and loading are collectives."""

    def __init__(self, trainer: Trainer, extra: Objects | None) -> None:
        self._trainer, self._extra = trainer, extra_state.named(extra)
        extra_state.check(self._extra)
        if metrics := Metrics(trainer):
            self._extra["token_count"] = metrics
        self._initial = _state_file.initial_checksums(self._modules)
        self.initially_frozen = modes.frozen_names(self._modules["model"])
        #: While a checkpoint is being saved
        self._live: Checksums | None = None

    @property
    def objects(self) -> dict[str, Any]:
        trainer = self._trainer
        own = {
            "optimizer": getattr(trainer.optimizer, "optimizer", trainer.optimizer),
            "scheduler": trainer.lr_scheduler,
            "scaler": trainer.accelerator.scaler,
        }
        present = {name: each for name, each in own.items() if each is not None}
        return self._modules | present | self._extra

    def describe_modes(self) -> dict[str, Any]:
        return modes.describe(self.objects["model"], [self.objects["optimizer"]])

    def prepare_load(self, saved: Mapping[str, Any]) -> None:
        modes.prepare_load(self.objects["model"], [self.objects["optimizer"]], saved)

    def freeze_only(self, names: list[str]) -> None:
        modes.freeze_only(self._modules["model"], names)

    @contextlib.contextmanager
    def saving(self, check_replicas: bool) -> Iterator[None]:
        """The block in which `Trainer` saves, and calls `complete` before its last file."""
        objects = self.objects
        live = checksums(objects)
        if check_replicas:
            compare_replicas(objects, live)
        self._live = live
        try:
            with optimizers.state_for_unused_parameters(objects["optimizer"]):
                yield
        finally:
            self._live = None

    def complete(self, folder: Path, saves: Saves) -> None:
        """Add what `Trainer`'s files lack."""
        if (live := self._live) is None:
            return
        sharded = self._trainer.is_fsdp_enabled
        paths = _state_file.changed_paths(self._modules, self._initial, live, sharded)
        entries = {"extra": extra_state.dump(self._extra), **self.describe_modes()}
        write = functools.partial(self._write, folder, live, paths, entries)
        if sharded:
            with Deferral(saves, folder):
                write()
        else:
            saves.run(write, str(folder))

    def _write(
        self, folder: Path, live: Checksums, paths: set[str], entries: Mapping[str, Any]
    ) -> None:
        """With FSDP2 this is a collective."""
        modules, sharded = self._modules, self._trainer.is_fsdp_enabled
        is_writer = self._trainer.args.should_save
        places = _state_file.find_places(folder, modules, live) if is_writer and not sharded else {}
        model = self._trainer.accelerator.unwrap_model(modules["model"], keep_torch_compile=False)
        if sharded and (isinstance(model, PreTrainedModel) or not hasattr(model, "peft_config")):
            # Accelerate has saved this model whole, and under its live names.
            paths = {path for path in paths if not path.startswith("model.")}
        _state_file.write(
            folder if is_writer else None,
            modules,
            paths - places.keys(),
            checksums=live,
            places=places,
            **entries,
        )

    def load(self, folder: Path) -> None:
        """Load all but the model that `Trainer` has not, and check all but the model."""
        saved, objects = _state_file.read(folder), self.objects
        if (folder / OPTIMIZER_NAME).exists():
            state = torch.load(folder / OPTIMIZER_NAME, "cpu", weights_only=True, mmap=True)
            optimizers.restore_dtypes(objects["optimizer"], state)
        extra_state.load(self._extra, saved["extra"] if saved else {})
        if saved:
            others = {name: each for name, each in self._modules.items() if name != "model"}
            _state_file.load_modules(folder, saved, others)
            rest = {name: each for name, each in objects.items() if name != "model"}
            check_load(rest, saved["checksums"], folder)
            self.freeze_only(saved["frozen"])

    def load_model(self, folder: Path) -> None:
        if saved := _state_file.read(folder):
            model = {"model": self._modules["model"]}
            _state_file.load_modules(folder, saved, model)
            check_load(model, saved["checksums"], folder)

    @property
    def _modules(self) -> dict[str, nn.Module]:
        """The model, and the reference model of a trainer such as DPO's, which may move too."""
        found = {name: getattr(self._trainer, name, None) for name in ("model", "ref_model")}
        return {name: each for name, each in found.items() if isinstance(each, nn.Module)}
