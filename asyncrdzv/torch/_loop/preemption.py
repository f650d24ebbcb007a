"""SIGTERM as a request to leave at the next safe point."""

import contextlib
import os
import signal
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from asyncrdzv._rendezvous.node.exit_intent import ExitIntent
from asyncrdzv._runtime import bridge
from asyncrdzv._runtime.background import ThreadSignal
from asyncrdzv.torch._data import workers


class Preempted(BaseException):
    """Unwinds to `PreemptionHandler.listening`, which ends the process."""


class PreemptionHandler:
    """Whether SIGTERM has come. A thread other than the main one hears only of a drain.

    The signal interrupts nothing but an `interruptible` block. All else goes on to the next commit.
    """

    def __init__(self) -> None:
        self.requested = False
        self.earlier: Any = signal.SIG_DFL
        #: In an `interruptible` block, how long that may still last after the signal.
        self._grace: Callable[[], float] | None = None
        self._reminder: threading.Timer | None = None

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if not self.requested:
            self.requested = True
            if self._exit_intent:
                self._exit_intent.say("preempted")
            _ignore_dying_workers()
        self._interrupt()

    @contextlib.contextmanager
    def listening(self, exit_intent: ExitIntent | None = None) -> Iterator[None]:
        """Put off SIGTERM to the end of the block: then call the earlier handler, and exit.

        A drain of the node is a SIGTERM that it sends to itself.
        """
        earlier = signal.getsignal(signal.SIGTERM)
        if threading.current_thread() is not threading.main_thread() or earlier is None:
            with self._listening_for_a_drain(exit_intent):
                yield
            return

        self.earlier, self._exit_intent = earlier, exit_intent
        main = threading.get_ident()
        self._send: Callable[[], None] = lambda: signal.pthread_kill(main, signal.SIGTERM)
        if exit_intent:
            exit_intent.on_drain = self._send
        signal.signal(signal.SIGTERM, self)
        try:
            with contextlib.suppress(Preempted), workers.shielded():
                yield
        finally:
            if exit_intent:
                exit_intent.on_drain = None
            signal.signal(signal.SIGTERM, earlier)
        if self.requested:
            if callable(earlier):
                earlier(signal.SIGTERM, None)
            raise SystemExit(128 + signal.SIGTERM)

    @contextlib.contextmanager
    def interruptible(self, grace: Callable[[], float] = lambda: 0) -> Iterator[None]:
        """A block with nothing to finish, which SIGTERM ends after `grace()` seconds."""
        try:
            self._grace = grace
            if self.requested:
                self._interrupt()
            yield
        finally:
            self._grace = None
            if self._reminder:
                self._reminder.cancel()

    @contextlib.contextmanager
    def _listening_for_a_drain(self, exit_intent: ExitIntent | None) -> Iterator[None]:
        """`listening`, where no handler can be set. It ends this thread, and not the process."""
        stand_in = ThreadSignal(self._interrupt)
        self._send = stand_in.send

        def drain() -> None:
            self.requested = True
            stand_in.send()

        exit_intent = exit_intent or ExitIntent()
        exit_intent.on_drain = drain
        try:
            with contextlib.suppress(Preempted), bridge.receiving(stand_in):
                yield
        finally:
            exit_intent.on_drain = None
        if self.requested:
            raise SystemExit(128 + signal.SIGTERM)

    def _interrupt(self) -> None:
        grace = self._grace() if self._grace else None
        if grace:
            self._grace = lambda: 0
            self._reminder = threading.Timer(grace, self._send)
            self._reminder.start()
        elif grace is not None:
            self._grace = None
            raise Preempted


def _ignore_dying_workers() -> None:
    """torch raises wherever the program is when a loader's worker dies, as one may of this signal.

    The step that is under way has its batch, and can do without.
    """
    earlier = signal.getsignal(signal.SIGCHLD)

    def handler(number: int, frame: FrameType | None) -> None:
        assert callable(earlier)
        with contextlib.suppress(RuntimeError):
            earlier(number, frame)

    if callable(earlier):
        signal.signal(signal.SIGCHLD, handler)


def _after_fork() -> None:
    """A forked child has no safe point to wait for."""
    if isinstance(handler := signal.getsignal(signal.SIGTERM), PreemptionHandler):
        signal.signal(signal.SIGTERM, handler.earlier)


os.register_at_fork(after_in_child=_after_fork)
