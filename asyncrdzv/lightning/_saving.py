"""Lightning's ways of saving a checkpoint, made to outlast the faults of their storage."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

from fsspec.core import url_to_fs
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import ModelParallelStrategy, Strategy

from asyncrdzv._adapters.deferring import Deferral
from asyncrdzv._adapters.saving import NotSavedError, Saves, shadowed


def write_shards(
    saves: Saves, strategy: ModelParallelStrategy, write: Callable[[], None], folder: str
) -> None:
    """Unless the checkpoint is to be sharded, the strategy has its plugin write it on rank 0."""
    if type(strategy).save_checkpoint is not ModelParallelStrategy.save_checkpoint:
        return write()
    with Deferral(saves, folder) as deferral:
        deferral.defer(strategy.checkpoint_io, "save_checkpoint")
        return write()


@contextlib.contextmanager
def guarding_callbacks(trainer: Trainer, saves: Saves) -> Iterator[None]:
    """A block in which a `ModelCheckpoint` that cannot save keeps what it has, and goes on."""
    with contextlib.ExitStack() as stack:
        for callback in trainer.checkpoint_callbacks:
            if isinstance(callback, ModelCheckpoint):
                wanted = {
                    "_save_topk_checkpoint": callback.save_top_k,
                    "_save_last_checkpoint": callback.save_last,
                }
                methods = {
                    name: functools.partial(_attempt, saves, callback, getattr(callback, name))
                    for name, is_wanted in wanted.items()
                    if is_wanted
                }
                stack.enter_context(shadowed(callback, **methods))
        yield


def _attempt(
    saves: Saves, callback: ModelCheckpoint, save: Callable[..., None], trainer: Trainer, *args: Any
) -> None:
    if trainer.interrupted:  # The other ranks may be gone.
        return save(trainer, *args)
    strategy, folder = trainer.strategy, str(callback.dirpath)
    before = {k: dict(v) if type(v) is dict else v for k, v in vars(callback).items()}
    write = functools.partial(_write, saves, strategy, strategy.save_checkpoint, folder)
    with saves.attempt(trainer.global_step, resumable=False):
        try:
            saves.check(folder, writes=strategy.is_global_zero)
            with shadowed(strategy, save_checkpoint=write):
                save(trainer, *args)
        except NotSavedError:
            vars(callback).update(before)  # It notes a file as its best before it has written it.
            raise
    return None


def _write(
    saves: Saves,
    strategy: Strategy,
    inherited: Callable[..., None],
    folder: str,
    checkpoint: Any,
    filepath: Any,
    **options: Any,
) -> None:
    write = functools.partial(inherited, checkpoint, filepath, **options)
    files, path = url_to_fs(str(filepath))
    is_new = strategy.is_global_zero and not files.exists(path)
    remove = functools.partial(files.rm, path, recursive=True) if is_new else None
    with saves.removing_on_failure(path, remove):
        if isinstance(strategy, ModelParallelStrategy):
            write_shards(saves, strategy, write, folder)
        elif type(strategy).save_checkpoint is Strategy.save_checkpoint:
            saves.run(write, folder)
        else:
            write()
