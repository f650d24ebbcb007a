"""SIGTERM as a notice to leave at the next safe point."""

import contextlib
import os
import signal
import threading
from collections.abc import Iterator
from types import FrameType
from typing import Any


class Preempted(BaseException):
    """Unwinds to `Notice.listening`, which ends the process."""


class Notice:
    """Whether SIGTERM has come. Python lets only the main thread listen."""

    def __init__(self) -> None:
        self.given = False
        self.earlier: Any = signal.SIG_DFL
        self._idle = False

    def __call__(self, number: int, frame: FrameType | None) -> None:
        self.given = True
        if self._idle:
            self._idle = False
            raise Preempted

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        """Put off SIGTERM to the end of the block: then call the earlier handler, and exit."""
        earlier = signal.getsignal(signal.SIGTERM)
        if threading.current_thread() is not threading.main_thread() or earlier is None:
            yield
            return

        self.earlier = earlier
        signal.signal(signal.SIGTERM, self)
        try:
            with contextlib.suppress(Preempted):
                yield
        finally:
            signal.signal(signal.SIGTERM, earlier)
        if self.given:
            if callable(earlier):
                earlier(signal.SIGTERM, None)
            raise SystemExit(128 + signal.SIGTERM)

    @contextlib.contextmanager
    def idle(self) -> Iterator[None]:
        """A block with nothing to finish, which SIGTERM ends at once."""
        try:
            self._idle = True
            if self.given:
                raise Preempted
            yield
        finally:
            self._idle = False


def _after_fork() -> None:
    """A forked child has no safe point to wait for."""
    if isinstance(notice := signal.getsignal(signal.SIGTERM), Notice):
        signal.signal(signal.SIGTERM, notice.earlier)


os.register_at_fork(after_in_child=_after_fork)
