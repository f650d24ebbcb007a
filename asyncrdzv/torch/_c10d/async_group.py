"""A gloo group beside the default one, whose collectives are coroutines.

gloo cannot be interrupted, and goes on writing after an error. So each call runs on a thread, on
a copy of the caller's tensors, and is abandoned if the round breaks or the caller is cancelled.
"""

import asyncio
import contextlib
import operator
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from concurrent.futures import Future
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
import xxhash

from asyncrdzv._rendezvous import BlockingMembership, Membership, handle_of
from asyncrdzv._rendezvous.reports import some
from asyncrdzv._runtime import bridge
from asyncrdzv._runtime.background import interruptible
from asyncrdzv._runtime.tasks import outlast_cancellation
from asyncrdzv._runtime.time import Deadline, Duration
from asyncrdzv.errors import ConfigError, StaleRoundError
from asyncrdzv.torch._c10d.failures import is_transport_error
from asyncrdzv.torch._c10d.gloo_thread import GlooThread, meet
from asyncrdzv.torch._c10d.group import group_timeout
from asyncrdzv.torch._c10d.interface import gloo_interface

T = TypeVar("T")

#: A rank that has joined again may only have been the first to finish the call that is under way.
_REJOIN_SECONDS = 0.25
_ALIGNMENT = 16


class AsyncGroup:
    """The ranks of one round. All must make the same calls in the same order.

    A call leaves its tensors either as they were or complete. After an error or a cancellation
    the group is closed, on the other ranks too, and further calls raise `StaleRoundError`.
    Tensors on a GPU go through host memory.
    """

    def __init__(self, membership: Membership | BlockingMembership) -> None:
        self._round = handle_of(membership)
        self._thread = GlooThread(membership)
        self._turn = asyncio.Lock()
        self._broken = asyncio.wrap_future(bridge.submit(self._round.broken()))
        self._closed = asyncio.get_running_loop().create_future()

    @classmethod
    @contextlib.asynccontextmanager
    async def _open(
        cls, membership: Membership | BlockingMembership, timeout: timedelta
    ) -> AsyncIterator["AsyncGroup"]:
        round, group = handle_of(membership), cls(membership)
        round.async_groups_made += 1
        name, users = f"asyncrdzv/async_group/{round.async_groups_made}", gloo_interface.users
        try:
            route = await bridge.call(round.connect(name, users, Deadline(timeout.total_seconds())))
            interface = None if users else route.interface
            await group._unless_broken(group._thread.connect(name, interface, timeout))
            yield group
        finally:
            group._close()

    @property
    def rank(self) -> int:
        """This node's rank, as in its membership."""
        return self._round.rank

    @property
    def world_size(self) -> int:
        """How many ranks the group has."""
        return len(self._round.roster)

    def __repr__(self) -> str:
        closed = ", closed" * self._closed.done()
        return f"<AsyncGroup rank {self.rank} of {self.world_size} in {self._round}{closed}>"

    async def all_reduce(self, tensor: torch.Tensor) -> None:
        """Replace `tensor` with its sum over all ranks."""

        def exchange(gloo: Any) -> list[torch.Tensor]:
            _, (total,) = _one_buffer([tensor])
            _copy([tensor], [total])
            gloo.allreduce([torch.view_as_real(total) if total.is_complex() else total]).wait()
            return [total]

        await self._call("all_reduce", [tensor], exchange, write_back=True)

    async def broadcast(self, tensors: torch.Tensor | Iterable[torch.Tensor], src: int) -> None:
        """Overwrite one tensor, or all of several at once, with those of rank `src`.

        When it returns on any rank, all ranks have received them.
        """
        targets = [tensors] if isinstance(tensors, torch.Tensor) else list(tensors)
        options = dist.BroadcastOptions()
        options.rootRank = source = operator.index(src)

        def exchange(gloo: Any) -> list[torch.Tensor]:
            if not 0 <= source < self.world_size:
                raise ConfigError(f"src must be a rank from 0 to {self.world_size - 1}, not {src}")
            buffer, parts = _one_buffer(targets)
            if source == self.rank:
                _copy(targets, parts)
            gloo.broadcast([buffer], options).wait()
            meet(gloo)
            return parts

        await self._call(
            f"broadcast from {source}", targets, exchange, write_back=source != self.rank
        )

    async def all_gather(self, tensor: torch.Tensor) -> list[torch.Tensor]:
        """Every rank's `tensor`, by rank. They must have one shape and type."""

        def exchange(gloo: Any) -> list[torch.Tensor]:
            own, parts = _one_buffer([tensor])
            _copy([tensor], parts)
            buffers = [_one_buffer([tensor]) for _ in range(self.world_size)]
            gloo.allgather([[buffer for buffer, _ in buffers]], [own]).wait()
            return [part.to(tensor.device) for _, (part,) in buffers]

        return await self._call("all_gather", [tensor], exchange)

    async def barrier(self) -> None:
        """Wait until every rank has called this."""
        await self._call("barrier", [], lambda gloo: [])

    async def _call(
        self,
        name: str,
        tensors: Sequence[torch.Tensor],
        exchange: Callable[[Any], list[torch.Tensor]],
        *,
        write_back: bool = False,
    ) -> list[torch.Tensor]:
        def run(gloo: Any) -> list[torch.Tensor]:
            _check_all_agree(gloo, name, tensors)
            self._check_open()  # A caller that has given up may be changing its tensors by now.
            return exchange(gloo)

        try:
            async with self._turn:
                self._check_usable()
                results = await self._unless_broken(self._thread.submit(run))
                if write_back:
                    writing = self._thread.submit(lambda _: _copy(results, tensors))
                    await outlast_cancellation(asyncio.wrap_future(writing))
                return results
        except BaseException:
            self._close()
            raise

    async def _unless_broken(self, job: Future[T]) -> T:
        work = interruptible(asyncio.wrap_future(job))
        try:
            any_of: list[asyncio.Future[Any]] = [work, self._broken, self._closed]
            await asyncio.wait(any_of, return_when="FIRST_COMPLETED")
            if (
                not (work.done() or self._closed.done())
                and self._broken.result().reason == "rejoined"
            ):
                await asyncio.wait([work], timeout=_REJOIN_SECONDS)
            if not work.done() or self._closed.done():
                self._check_usable()
            return work.result()
        except RuntimeError as error:
            if not is_transport_error(error):
                raise
            raise StaleRoundError(
                f"a collective of {self._round} failed, most likely because a member died, hung or "
                f"closed its group; call join() for the next round. torch said: {error}"
            ) from None
        finally:
            if not work.cancel():
                work.exception()  # Or asyncio would log an error that lost the race.

    def _check_open(self) -> None:
        if self._closed.done():
            raise StaleRoundError(
                f"this group of {self._round} is closed; call join() for the next round"
            )

    def _check_usable(self) -> None:
        self._check_open()
        if self._broken.done():
            raise StaleRoundError(
                f"{self._round} is broken: {self._broken.result()}; call join() for the next round"
            )

    def _close(self) -> None:
        if not self._closed.done():
            self._closed.set_result(None)
            self._broken.cancel()
            self._thread.close()


def async_group(
    membership: Membership | BlockingMembership,
    backend: str = "gloo",
    timeout: Duration | None = None,
) -> contextlib.AbstractAsyncContextManager[AsyncGroup]:
    """Give an `AsyncGroup` of this round's ranks, for the length of an `async with` block.

    It is not torch's default group, so a process may have any number, of one job or of several.
    All ranks must enter a round's groups in the same order.

    Args:
        membership: What `join()` returned.
        backend: Only `"gloo"`.
        timeout: For the start, and for each call. By default 30 minutes.

    Raises:
        StaleRoundError: The round has broken, or a call has failed or timed out. Join again.
        ConfigError: The ranks have made different calls, or gave tensors of different shapes.
    """
    if not isinstance(membership, Membership | BlockingMembership):
        raise ConfigError(
            f"async_group takes what join() returns, not a {type(membership).__name__}"
        )
    if str(backend).strip().lower() != "gloo":
        raise ConfigError(
            f"async_group takes only the backend 'gloo', not {backend!r}; gloo carries a GPU's "
            "tensors too"
        )
    return AsyncGroup._open(membership, group_timeout(timeout))  # noqa: SLF001


def _check_all_agree(gloo: Any, name: str, tensors: Sequence[torch.Tensor]) -> None:
    """gloo ends the whole process if a message is larger than its rank expects."""
    for tensor in tensors:
        if not isinstance(tensor, torch.Tensor) or tensor.layout != torch.strided:
            raise ConfigError(
                f"{name} takes dense tensors, not this {type(tensor).__name__}; "
                "for a state_dict, give its values()"
            )
    digest = xxhash.xxh3_64_intdigest(
        repr([name, *((each.shape, each.dtype) for each in tensors)]).encode()
    )
    own = torch.tensor([digest >> 1], device="cpu")
    digests = [torch.empty_like(own) for _ in range(gloo.size())]
    gloo.allgather([digests], [own]).wait()
    if others := [str(rank) for rank, each in enumerate(digests) if each != own]:
        raise ConfigError(
            f"this rank has called {name}, and rank {some(others)} has made another call, or has "
            "tensors of other shapes or types; all ranks must make the same calls"
        )


def _one_buffer(like: Sequence[torch.Tensor]) -> tuple[torch.Tensor, list[torch.Tensor]]:
    """Bytes in host memory, and views of them with the shapes and types of these tensors."""
    sizes = [-(-each.nbytes // _ALIGNMENT) * _ALIGNMENT for each in like]
    buffer = torch.zeros(sum(sizes), dtype=torch.uint8, device="cpu")
    pieces = zip(buffer.split(sizes), like, strict=True) if like else ()
    return buffer, [
        piece[: each.nbytes].view(each.dtype).view(each.shape) for piece, each in pieces
    ]


def _copy(sources: Sequence[torch.Tensor], targets: Sequence[torch.Tensor]) -> None:
    with torch.inference_mode():  # It may write to parameters, and to tensors made in that mode.
        for source, target in zip(sources, targets, strict=True):
            target.copy_(source)
