"""Ways to wait that both modes need."""

import signal
from collections.abc import Awaitable, Callable
from typing import TypeVar

import anyio

T = TypeVar("T")

_LONGEST_PAUSE = 30.0
_STOP_SIGNALS = signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2


async def first_of(*waits: Callable[[], Awaitable[T]]) -> T:
    """The result or the error of the one that ends first. The others are cancelled."""
    results: list[T] = []

    async def run(wait: Callable[[], Awaitable[T]]) -> None:
        results.append(await wait())
        tasks.cancel_scope.cancel()

    try:
        async with anyio.create_task_group() as tasks:
            for wait in waits:
                tasks.start_soon(run, wait)
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from errors.exceptions[0].__cause__
    return results[0]


def back_off(failures: int) -> float:
    """The seconds to wait after so many failures in a row: 0, 1, 2, 4 and so on, up to 30."""
    return 0 if failures <= 1 else min(_LONGEST_PAUSE, 2.0 ** min(failures - 2, 5))


async def wait_for_own_signal(status: int | None, seconds: float = 0.25) -> None:
    """Pause if a child with this exit code was told to stop, so that it is not taken for failed.

    Slurm signals all of a job's processes. The launcher's own signal then cancels the caller.
    """
    if status and (-status in _STOP_SIGNALS or status - 128 in _STOP_SIGNALS):
        await anyio.sleep(seconds)
