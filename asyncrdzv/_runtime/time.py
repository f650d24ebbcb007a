"""Durations as users give them, and deadlines on this process's own clock."""

import asyncio
import math
import random
import time
from collections.abc import Callable
from datetime import timedelta
from enum import Enum
from numbers import Real

from asyncrdzv.errors import ConfigError

Duration = float | timedelta

#: For pauses of a random length. The global generator is the user's, and part of their training.
jitter = random.SystemRandom()

#: Any longer duration counts as this long, which etcd, torch and `timedelta` can all express.
_CENTURY = 100 * 365 * 86_400


class Default(Enum):
    """Stands for the store's own timeout where `None` already means no timeout."""

    TIMEOUT = "the store's timeout"

    def __repr__(self) -> str:
        return "..."


def seconds(name: str, value: Duration) -> float:
    """Check the duration that a user gave for the argument `name`."""
    if isinstance(value, timedelta):
        value = value.total_seconds()
    given: object = value
    if isinstance(given, bool) or not isinstance(given, Real) or not 0 <= value < math.inf:
        raise ConfigError(f"{name} must be 0 or more seconds, or a timedelta, not {value!r}")
    return float(min(value, _CENTURY))


def timeout_seconds(name: str, value: Duration | None) -> float:
    """Like `seconds`, with `None` for infinity."""
    return math.inf if value is None or value == math.inf else seconds(name, value)


class Deadline:
    """The moment, `seconds` from now, at which to give up."""

    def __init__(self, seconds: float = math.inf) -> None:
        self.seconds = seconds
        self.end = time.monotonic() + seconds

    @property
    def remaining(self) -> float:
        return max(0.0, self.end - time.monotonic())

    @property
    def passed(self) -> bool:
        return time.monotonic() >= self.end


NEVER = Deadline()


def earliest(*deadlines: Deadline) -> Deadline:
    return min(deadlines, key=lambda each: each.end, default=NEVER)


class Signal:
    """Wakes the tasks that wait for some state to change."""

    def __init__(self) -> None:
        #: How many notices there have been.
        self.count = 0
        self.waiters: set[asyncio.Future[None]] = set()

    def notify(self) -> None:
        self.count += 1
        for waiter in self.waiters:
            _wake(waiter)

    async def next(self, deadline: Deadline) -> None:
        """Wait for the next notice, or for the deadline."""
        seen = self.count
        await self.until(lambda: self.count != seen, deadline)

    async def until(
        self,
        holds: Callable[[], object],
        deadline: Deadline = NEVER,
        *,
        also: "Signal | None" = None,
    ) -> bool:
        """Wait for `holds`, asking it after each notice. False if the deadline came first."""
        loop = asyncio.get_running_loop()
        signals = [self] if also is None else [self, also]
        while not holds():
            if deadline.passed:
                return False
            waiter = loop.create_future()
            wait = deadline.remaining
            timer = None if wait == math.inf else loop.call_later(wait, _wake, waiter)
            for signal in signals:
                signal.waiters.add(waiter)
            try:
                await waiter
            finally:
                for signal in signals:
                    signal.waiters.remove(waiter)
                if timer:
                    timer.cancel()
        return True


def _wake(waiter: asyncio.Future[None]) -> None:
    if not waiter.done():
        waiter.set_result(None)
