"""Takes the writes out of a framework's save that has collectives between them, as with FSDP2.

A rank that hung or failed in such a write would leave the others in the next collective. So the
writes are put off, and `Saves.run` makes them where all ranks can hear how they went.
"""

import contextlib
import errno
import functools
import os
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

import torch
from torch.distributed.checkpoint import CheckpointException, FileSystemWriter

from asyncrdzv._adapters.saving import NotSavedError, Saves, shadowed


class Deferral:
    """A block that all ranks enter, and that raises `NotSavedError` on all if the storage fails.

    In it, this thread's writes under `folder` wait for the block's end, or for the shards.
    """

    def __init__(self, saves: Saves, folder: str | os.PathLike[str]) -> None:
        self._saves, self._folder = saves, os.path.abspath(folder)
        self._thread, self._replaced = threading.current_thread(), contextlib.ExitStack()
        self._writes: list[Callable[[], object]] = []
        #: Why a look at the storage has failed, and why `flush` has.
        self._outage: OSError | None = None
        self._failure: NotSavedError | None = None

    def __enter__(self) -> Self:
        self._replace(os, "mkdir", self._mkdir)
        self._replace(os, "stat", self._stat)
        self.defer(torch, "save", lambda obj, f, *_, **__: _is_inside(f, self._folder))
        self.defer(FileSystemWriter, "finish")
        self._replace(FileSystemWriter, "write_data", self._write_shards)
        return self

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        self._replaced.close()
        if isinstance(error, CheckpointException) and self._failure:
            raise self._failure from None
        if not error:
            self.flush()

    def defer(self, owner: object, name: str, when: Callable[..., bool] | None = None) -> None:
        """Put off the calls of a function that has no collective, and no result."""

        def later(real: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            if when and not when(*args, **kwargs):
                return real(*args, **kwargs)
            return self._writes.append(functools.partial(real, *args, **kwargs))

        self._replace(owner, name, later)

    def flush(self) -> None:
        """Make the writes so far. This is a collective."""
        writes, self._writes = self._writes, []

        def write_all() -> None:
            if self._outage:
                raise self._outage
            while writes:
                writes.pop(0)()

        try:
            self._saves.run(write_all, self._folder)
        except NotSavedError as error:
            self._failure = error
            raise
        finally:
            writes.clear()  # A thread that wakes up later must not go on.

    def _replace(self, owner: object, name: str, other: Callable[..., Any]) -> None:
        real = getattr(owner, name)

        def either(*args: Any, **kwargs: Any) -> Any:
            is_mine = threading.current_thread() is self._thread
            return other(real, *args, **kwargs) if is_mine else real(*args, **kwargs)

        self._replaced.enter_context(shadowed(owner, **{name: either}))

    def _write_shards(self, real: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """torch calls this on all ranks, between two of its collectives."""
        results = []
        self._writes.append(lambda: results.append(real(*args, **kwargs)))
        self.flush()
        return results[0]

    def _mkdir(self, real: Callable[..., Any], path: Any, *args: Any, **kwargs: Any) -> None:
        """The caller does not hear that the folder is there, or that its parent is not."""
        if _is_inside(path, self._folder):
            self._writes.append(functools.partial(os.makedirs, path, exist_ok=True))
        else:
            real(path, *args, **kwargs)

    def _stat(self, real: Callable[..., Any], path: Any, *args: Any, **kwargs: Any) -> Any:
        """Storage that does not answer passes for empty, until the next `flush` tells all ranks."""
        look = functools.partial(real, path, *args, **kwargs)
        if not (_is_inside(path, self._folder) or _is_inside(self._folder, path)):
            return look()
        try:
            return self._saves.wait_for(look)
        except (FileNotFoundError, NotADirectoryError):
            raise
        except OSError as error:
            self._outage = error
            raise FileNotFoundError(errno.ENOENT, error.strerror) from None


def _is_inside(path: object, folder: object) -> bool:
    """Either may be an open file."""
    if not (isinstance(path, str | os.PathLike) and isinstance(folder, str | os.PathLike)):
        return False
    return Path(os.path.abspath(path)).is_relative_to(os.path.abspath(folder))
