"""Keeps a `DataLoader`'s workers alive when a scheduler signals every process of the job.

torch lets a worker die of a SIGTERM that is not its parent's, and then raises in the parent. That
would cut short the step that a preempted rank wants to finish.
"""

import contextlib
import inspect
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Iterator
from multiprocessing import resource_tracker
from typing import Any

from attrs import frozen
from torch.utils.data import DataLoader

_shielding = threading.Event()


@contextlib.contextmanager
def shielded() -> Iterator[None]:
    """Workers that start in this block obey only a SIGTERM from this process."""
    if hasattr(signal, "sigwaitinfo"):  # macOS cannot tell who has sent a signal.
        _shielding.set()
    try:
        yield
    finally:
        _shielding.clear()


def start(loader: DataLoader[Any]) -> Iterator[Any]:
    """`iter(loader)`, which also shields workers that are spawned and not forked."""
    if not (_shielding.is_set() and loader.num_workers):
        return iter(loader)
    if (loader.multiprocessing_context or multiprocessing).get_start_method() != "spawn":
        return iter(loader)
    resource_tracker.ensure_running()  # Starting it would unblock the signal.
    # A worker inherits the mask, and so do the threads that its imports start.
    own, mask = loader.worker_init_fn, signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
    loader.worker_init_fn = _ShieldThen(os.getpid(), own)
    try:
        return iter(loader)
    finally:
        loader.worker_init_fn = own
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


@frozen
class _ShieldThen:
    """A `worker_init_fn` that can be pickled, and calls the user's own."""

    parent: int
    own: Callable[[int], None] | None

    def __call__(self, worker: int) -> None:
        _shield(self.parent)
        if self.own:
            self.own(worker)


def _shield(parent: int) -> None:
    def obey_the_parent() -> None:
        while signal.sigwaitinfo({signal.SIGTERM}).si_pid != parent:
            pass
        os._exit(0)  # As torch's own handler does.

    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
    threading.Thread(target=obey_the_parent, daemon=True).start()


def _after_fork() -> None:
    """Shield the workers of any loader, such as an evaluation's, but no other child."""
    if not _shielding.is_set():
        return
    _shielding.clear()
    frame = inspect.currentframe()
    while frame and frame.f_globals.get("__name__") != DataLoader.__module__:
        frame = frame.f_back
    if frame:
        _shield(os.getppid())


os.register_at_fork(after_in_child=_after_fork)
