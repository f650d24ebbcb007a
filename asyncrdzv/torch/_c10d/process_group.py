"""`process_group`, for `with` and for `async with`."""

import asyncio
import contextlib
import threading
from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from asyncrdzv._rendezvous import BlockingMembership, Membership
from asyncrdzv._runtime import bridge
from asyncrdzv._runtime.background import ThreadSignal, interruptible
from asyncrdzv._runtime.tasks import outlast_cancellation
from asyncrdzv._runtime.time import Duration
from asyncrdzv.torch._c10d.group import default_group

T = TypeVar("T")


class _Cancelled(BaseException):
    """Ends the start of a group on its thread."""


class _DefaultGroup(contextlib.ContextDecorator):
    """The block of `default_group`. For `async with`, other threads enter and leave it."""

    def __init__(
        self,
        membership: Membership | BlockingMembership,
        backend: str | None,
        timeout: Duration | None,
    ) -> None:
        self._arguments = membership, backend, timeout

    def _make(self) -> contextlib.AbstractContextManager[dist.ProcessGroup]:
        return default_group(*self._arguments, threading.current_thread())

    def __enter__(self) -> dist.ProcessGroup:
        self._block = self._make()
        return self._block.__enter__()

    def __exit__(self, *exc_info: Any) -> None:
        self._block.__exit__(*exc_info)

    async def __aenter__(self) -> dist.ProcessGroup:
        self._block, cancel = self._make(), ThreadSignal(_raise_cancelled)

        def enter() -> dist.ProcessGroup:
            with bridge.receiving(cancel):
                return self._block.__enter__()

        entering = _in_thread(enter)
        try:
            await asyncio.wait([entering])
        except asyncio.CancelledError as cancellation:
            cancel.send()
            with contextlib.suppress(_Cancelled, Exception):
                await outlast_cancellation(entering)
                await self.__aexit__(type(cancellation), cancellation, None)
            raise
        return entering.result()

    async def __aexit__(self, *exc_info: Any) -> None:
        await outlast_cancellation(_in_thread(lambda: self._block.__exit__(*exc_info)))


def process_group(
    membership: Membership | BlockingMembership,
    backend: str | None = None,
    timeout: Duration | None = None,
) -> _DefaultGroup:
    """Make torch's default process group for this round, and destroy it at the end.

    Every rank must enter it. If a member dies, the collectives of this group and of those made
    from it end at once on every rank. With `async with`, the start and the end do not block the
    event loop, and the start can be cancelled. The collectives are torch's own, which do block.

    Args:
        membership: What `join()` returned.
        backend: As for `init_process_group`. By default gloo, with NCCL beside it if there
            is a GPU.
        timeout: For the start, and for each collective. By default 30 minutes.

    Raises:
        StaleRoundError: A rank has gone, or a collective failed. Join again.
    """
    return _DefaultGroup(membership, backend, timeout)


def _raise_cancelled() -> None:
    raise _Cancelled


def _in_thread(work: Callable[[], T]) -> asyncio.Future[T]:
    """Run `work` with this thread's GPU, since each thread has a current one of its own."""
    device = torch.cuda.current_device() if torch.cuda.is_initialized() else None

    def run() -> T:
        if device is not None:
            torch.cuda.set_device(device)
        return work()

    return interruptible(asyncio.get_running_loop().run_in_executor(None, run))
