"""Lets a trainer go on without a checkpoint when its storage is full, hangs or fails.

The frameworks save between two steps, and all ranks take part. So each write that has no
collective in it runs in a thread, while the ranks tell each other how it goes.
"""

import contextlib
import errno
import logging
import os
import re
import threading
from collections.abc import Callable, Iterator
from concurrent import futures
from pathlib import Path
from typing import Any, TypeVar

import torch

from asyncrdzv import ConfigError
from asyncrdzv._adapters.ranks import gather
from asyncrdzv.torch import ElasticState
from asyncrdzv.torch._checkpoint.calls import (
    NotSavedError,
    OutageError,
    Tick,
    in_background,
    reason_of,
)
from asyncrdzv.torch._checkpoint.location import looks_like_a_url
from asyncrdzv.torch._checkpoint.storage import FULL, Storage, open_storage
from asyncrdzv.torch._loop.state import note_own_checkpoint

__all__ = ["NotSavedError", "Saves", "looks_like_a_url", "shadowed"]

T = TypeVar("T")
log = logging.getLogger("asyncrdzv")

#: `torch.save` and safetensors report a failed write with errors of their own.
_WRITE_FAILED = re.compile("inline_container|PytorchStreamWriter|cannot be opened|os error")
_PULSE_SECONDS = 1.0


class Saves:
    """One trainer's checkpoints. `check`, `run` and `share` are collectives.

    Each of those raises `NotSavedError` on all ranks if the storage has failed any. A write is
    given up after half of `timeout` without progress.
    """

    def __init__(self, root: str, timeout: float, state: Callable[[], ElasticState | None]) -> None:
        self._root, self._patience, self._state = root, timeout / 2, state
        self._storages: dict[str, Storage] = {}
        self._has_worked = False
        #: What failed saves have left, by the function that removes it.
        self._leftovers: dict[str, Callable[[], object]] = {}
        #: Why the last attempt has failed, if it has.
        self.failure = ""

    @contextlib.contextmanager
    def attempt(self, step: int, *, resumable: bool = True) -> Iterator[None]:
        """A block that saves, and that ends with a warning if it cannot."""
        try:
            yield
            self.failure = ""
        except NotSavedError as error:
            self.failure = str(error)
            log.warning("step %d was not saved, so a checkpoint is overdue: %s", step, error)
            with contextlib.suppress(NotSavedError):
                self.run(self._remove_leftovers)
        if (state := self._state()) and (resumable or self.failure):
            note_own_checkpoint(state, saved=not self.failure)

    def on_request(self, save: Callable[[], str | None]) -> str | None:
        """For `on_checkpoint`, which must not answer with an earlier checkpoint."""
        self.failure = ""
        path = save()
        if self.failure:
            raise NotSavedError(self.failure)
        return path

    def check(self, folder: str, *, writes: bool) -> None:
        """Find out that `folder` answers, before the framework touches it where none can leave."""
        failure: Exception | None = None
        try:
            if writes:
                self._storage(folder).prepare(again=True)
            self._has_worked = True
        except OSError as error:
            if not (self._has_worked or isinstance(error, OutageError) or error.errno in FULL):
                where = self._storage(folder).location
                raise ConfigError(f"{where} cannot be written: {error.strerror}") from None
            failure = error
        self.share(failure)
        if any(gather(bool(self._leftovers))):
            self.run(self._remove_leftovers)

    @contextlib.contextmanager
    def removing_on_failure(self, path: str, remove: Callable[[], object] | None) -> Iterator[None]:
        """If the storage does not answer either, `remove` is called before a later save."""
        try:
            yield
        except NotSavedError:
            self._leftovers |= {path: remove} if remove else {}
            raise

    def run(self, write: Callable[[], object] | None, folder: str = "") -> None:
        """`wait_for` on all ranks, which stay in touch however long it takes."""
        device = torch.cuda.current_device() if torch.cuda.is_initialized() else -1

        def on_the_device() -> None:
            with torch.cuda.device(device):
                if write:
                    write()

        writing = in_background(lambda: self.wait_for(on_the_device, folder) if write else None)
        while any(gather(not futures.wait([writing], self._pulse_seconds).done)):
            pass
        self.share(writing.exception())

    def wait_for(self, call: Callable[[], T], folder: str = "") -> T:
        """Make a call in a thread, and give it up if it makes no progress under `folder`."""

        def work(tick: Tick) -> T:
            done = threading.Event()
            in_background(lambda: self._watch(folder or self._root, tick, done))
            try:
                return call()
            finally:
                done.set()

        return self._storage(self._root).calls.run(work, lambda error: error)

    def share(self, error: BaseException | None) -> None:
        """Tell the other ranks how this one's write has ended. A bug is raised as it is."""
        if error and not is_storage_fault(error):
            raise error
        location = self._storage(self._root).location
        if failure := max(gather(location.without_secrets(reason_of(error)) if error else "")):
            raise NotSavedError(failure)

    @property
    def _pulse_seconds(self) -> float:
        return min(_PULSE_SECONDS, self._patience / 4)

    def _storage(self, folder: str) -> Storage:
        if folder not in self._storages:
            self._storages[folder] = open_storage(folder, self._patience)
        return self._storages[folder]

    def _watch(self, folder: str, tick: Tick, done: threading.Event) -> None:
        """Progress is files that grow. An upload shows none, so there it is that others succeed."""
        seen, is_url = None, "://" in folder
        while not done.wait(self._patience / 4 if is_url else self._pulse_seconds):
            with contextlib.suppress(OSError):
                if is_url:
                    self._storage(folder).prepare(again=True)
                elif seen == (seen := _sizes(folder)):
                    continue
                tick()

    def _remove_leftovers(self) -> None:
        for path, remove in list(self._leftovers.items()):
            with contextlib.suppress(FileNotFoundError):
                remove()
            self._leftovers.pop(path, None)


def is_storage_fault(error: BaseException) -> bool:
    if isinstance(error, OSError):
        return error.errno != errno.EISDIR
    return type(error).__module__.endswith("botocore.exceptions") or bool(
        _WRITE_FAILED.search(str(error))
    )


@contextlib.contextmanager
def shadowed(owner: object, **functions: Callable[..., Any]) -> Iterator[None]:
    """A block in which an object, a class or a module has other functions."""
    earlier = {name: vars(owner)[name] for name in functions if name in vars(owner)}
    for name, function in functions.items():
        setattr(owner, name, function)
    try:
        yield
    finally:
        for name in functions:
            setattr(owner, name, earlier[name]) if name in earlier else delattr(owner, name)


def _sizes(folder: str) -> list[tuple[int, int, int]]:
    found = (os.lstat(path) for path in Path(folder).rglob("*"))
    return [(each.st_size, each.st_blocks, each.st_mtime_ns) for each in found]
