"""The last snapshots on disk, in `default_root_dir/elastic`."""

import functools
import logging
import zipfile
from collections.abc import Callable

import torch
from fsspec.core import url_to_fs
from lightning.pytorch import Trainer
from lightning.pytorch.strategies import ModelParallelStrategy

from asyncrdzv import ConfigError
from asyncrdzv._adapters.checksums import Checksums
from asyncrdzv._adapters.ranks import gather
from asyncrdzv._adapters.saving import Saves
from asyncrdzv.lightning import _sharding, _snapshots
from asyncrdzv.lightning._loops import Checkpoint
from asyncrdzv.lightning._saving import write_shards

log = logging.getLogger("asyncrdzv")

_KEPT = 2


class Folder:
    """A snapshot is a file, or with FSDP2 a folder of shards. Each method is a collective."""

    def __init__(self, trainer: Trainer, weights_only: bool | None) -> None:
        self._trainer, self._weights_only = trainer, weights_only is not False
        self._url = f"{trainer.default_root_dir}/elastic"
        self._files, self._path = url_to_fs(self._url)

    def save(self, checksums: Checksums, saves: Saves) -> None:
        """Raises `NotSavedError` on all ranks if the storage fails."""
        trainer, strategy, files = self._trainer, self._trainer.strategy, self._files
        step, is_writer = trainer.global_step, strategy.is_global_zero
        path, partial = self.name(step), f"{self.name(step)}.partial"

        def on_rank_0(work: Callable[[], None]) -> None:
            saves.run(work if is_writer else None, self._url)

        def clear() -> None:
            files.makedirs(self._path, exist_ok=True)
            for stale in files.glob(f"{self._path}/*.partial"):
                files.rm(stale, recursive=True)

        def write() -> None:
            with files.open(partial, "wb") as file:
                torch.save(snapshot, file)

        def publish() -> None:
            if files.exists(path) and (files.isdir(path) or files.isdir(partial)):
                files.rm(path, recursive=True)  # Only a file can replace a file in one step.
            files.mv(partial, path)
            for older in [each for each in self._steps() if each <= step][_KEPT:]:
                files.rm(self.name(older), recursive=True)

        is_sharded = isinstance(strategy, ModelParallelStrategy)
        saves.check(self._url, writes=is_writer or is_sharded)
        with saves.removing_on_failure(partial, clear if is_writer else None):
            on_rank_0(clear)
            if isinstance(strategy, ModelParallelStrategy):
                with _sharding.saving_shards(strategy):
                    snapshot = _snapshots.take(trainer, checksums)
                    save = functools.partial(strategy.save_checkpoint, snapshot, partial)
                    write_shards(saves, strategy, save, self._path)
            else:
                snapshot = _snapshots.take(trainer, checksums)
                on_rank_0(write)
            on_rank_0(publish)  # Apart, so that a write that was given up never gets its name.

    def read(self) -> Checkpoint:
        """The newest whole one, or an empty one. `load_shards` completes one that is sharded."""
        newest = max(gather(next(filter(self._is_whole, self._steps()), 0)))
        if not newest:
            return {}
        if not all(gather(self._is_whole(newest))):
            raise ConfigError(
                f"only some ranks see {self.name(newest)}; default_root_dir must be on a file "
                "system that all share"
            )
        if self._trainer.strategy.is_global_zero:
            log.warning(
                "going on from %s; for a new run, use another default_root_dir", self.name(newest)
            )
        with self._files.open(self._main_file(newest), "rb") as file:
            snapshot: Checkpoint = torch.load(file, "cpu", weights_only=self._weights_only)
        return snapshot

    def load_shards(self, step: int) -> None:
        """With FSDP2 the strategy loads the weights and the optimizers, as it reads them."""
        strategy, path = self._trainer.strategy, self.name(step)
        if isinstance(strategy, ModelParallelStrategy):
            strategy.load_checkpoint(path, weights_only=self._weights_only)
        elif self._files.isdir(path):
            raise ConfigError(f"{path} is sharded; go on from it with ModelParallelStrategy")

    def name(self, step: int) -> str:
        return f"{self._path}/step-{step}.ckpt"

    def _main_file(self, step: int) -> str:
        path = self.name(step)
        return f"{path}/{_sharding.META_NAME}" if self._files.isdir(path) else path

    def _steps(self) -> list[int]:
        names = self._files.ls(self._path, detail=False) if self._files.isdir(self._path) else []
        numbers = [name.rpartition("/step-")[2].removesuffix(".ckpt") for name in names]
        return sorted((int(number) for number in numbers if number.isdecimal()), reverse=True)

    def _is_whole(self, step: int) -> bool:
        """A machine that loses power can leave a file short, though it has been renamed."""
        try:
            with self._files.open(self._main_file(step), "rb") as file:
                if zipfile.is_zipfile(file):
                    return True
        except FileNotFoundError:
            return False
        log.warning("%s is not whole, so training cannot go on from it", self.name(step))
        return False
