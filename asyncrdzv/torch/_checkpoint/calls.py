"""Calls to storage that may hang. Each runs in a thread, so that its caller can give it up."""

import errno
import threading
from collections.abc import Callable
from concurrent import futures
from typing import TypeVar

from asyncrdzv._runtime.time import Deadline

T = TypeVar("T")

#: Says that a call has made progress. It raises if the call has been given up.
Tick = Callable[[], None]

_MOST_STUCK = 6
#: The patience with storage that has not answered since a call was given up.
_DOUBTED_SECONDS = 2.0
#: Patience is counted in waits and not by the clock, which runs on while the process is stopped.
_WAITS = 10


class OutageError(OSError):
    """The storage does not answer, which says nothing of what it holds."""


class NotSavedError(OSError):
    """The storage has failed a trainer's checkpoint. All ranks know, and training can go on."""


class Calls:
    """Waits for each call while it makes progress, and for `patience` seconds without any.

    No thread can be ended in a system call, so one that is given up stays until it returns. While
    there are such threads, ever longer pauses follow in which calls fail at once.
    """

    def __init__(self, patience: float) -> None:
        self.patience = min(patience, threading.TIMEOUT_MAX)
        self._stuck: set[threading.Thread] = set()
        self._pause, self._doubted = Deadline(0), False

    def run(self, work: Callable[[Tick], T], explain: Callable[[Exception], Exception]) -> T:
        """Return what `work` does. Its error is replaced by what `explain` makes of it."""
        stuck = self._count_stuck()
        if stuck >= _MOST_STUCK or (stuck and not self._pause.passed):
            raise OutageError(errno.ETIMEDOUT, "the storage has not answered an earlier call")
        patience = self.patience
        if stuck and self._doubted:
            patience = min(patience, _DOUBTED_SECONDS)
        results: list[T] = []
        errors: list[Exception] = []
        idle, given_up = 0, False

        def tick() -> None:
            nonlocal idle
            if given_up:
                raise OutageError(errno.ETIMEDOUT, "the call was given up")
            idle = 0

        def call() -> None:
            try:
                results.append(work(tick))
            except Exception as error:
                errors.append(explain(error))

        thread = threading.Thread(target=call, name="asyncrdzv-storage", daemon=True)
        thread.start()
        try:
            while thread.is_alive() and (idle := idle + 1) <= _WAITS:
                thread.join(patience / _WAITS)
        finally:
            given_up = thread.is_alive()
        self._doubted = given_up
        if given_up:
            self._pause = Deadline(4 ** self._count_stuck())
            self._stuck.add(thread)
            raise OutageError(
                errno.ETIMEDOUT, f"the storage has made no progress for {patience:g} s"
            )
        if errors:
            raise errors.pop()  # In a variable it would make a cycle with its callers' frames.
        return results[0]

    def _count_stuck(self) -> int:
        self._stuck -= {thread for thread in self._stuck.copy() if not thread.is_alive()}
        return len(self._stuck)


def reason_of(error: BaseException) -> str:
    """Never empty, as the text of a `TimeoutError` or a `MemoryError` often is."""
    return getattr(error, "strerror", None) or str(error) or type(error).__name__


def in_background(work: Callable[[], T]) -> futures.Future[T]:
    """Start `work` in a thread that does not keep the process from ending."""
    outcome: futures.Future[T] = futures.Future()

    def run() -> None:
        try:
            outcome.set_result(work())
        except Exception as error:
            outcome.set_exception(error)

    threading.Thread(target=run, name="asyncrdzv-storage", daemon=True).start()
    return outcome
