"""The collectives of `run_elastic` itself, which Ctrl-C and a broken round always end."""

import json
import threading
from collections.abc import Callable, Sequence
from concurrent import futures
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from asyncrdzv._training.commit import Vote, check_in_step
from asyncrdzv.errors import StaleRoundError
from asyncrdzv.torch._c10d import nccl
from asyncrdzv.torch._c10d.abort import abort_collectives
from asyncrdzv.torch._c10d.hangs import hang_detector

T = TypeVar("T")

_ABORT_SECONDS = 0.1
#: What each rank's message may have for `gather` to need only one collective.
_USUAL_BYTES = 512
#: Tags that no program's own `send` will have, and that an abort does not use.
_MEETING_TAG, _BLOCK_TAG = 2**31 - 1000, 2**31 - 1001
_FOR_EVER = timedelta(days=3650)

#: Tensors, each with the rank at its other end.
Messages = Sequence[tuple[int, torch.Tensor]]


class Collectives:
    """The default group of one round. `aborted` is done once its collectives are being aborted.

    Whatever a method returns is sound: if the round broke on the way, it raises.
    """

    def __init__(self, aborted: futures.Future[None], timeout: timedelta) -> None:
        self.rank, self.world_size = dist.get_rank(), dist.get_world_size()
        self.has_gloo = "cpu:gloo" in dist.get_backend_config()
        self._aborted = aborted
        #: gloo's sends and receives must be told it, or they get only as long as it had to connect.
        self._timeout = timeout
        self._nccl = "nccl" in dist.get_backend_config()
        self._is_gloo = self.has_gloo and not self._nccl
        self.device = "cuda" if self._nccl else "cpu"

    def vote(self, own: Vote) -> list[Vote]:
        """Every rank's vote. If it returns, the earlier collectives were sound."""
        votes = [Vote(*row) for row in self.table(*own)]
        check_in_step(votes)
        return votes

    @hang_detector.scope("collective")
    def table(self, *numbers: int) -> list[list[int]]:
        """Every rank's numbers, by rank, in one collective. Without any, it is a barrier."""
        self.check_sound()  # The peers would take this rank's row for a sign that all is well.
        own = torch.tensor([1, *numbers], dtype=torch.int64, device=self.device)
        if self._is_gloo:
            table = self._tell_all(own)
        else:
            table = own.new_zeros(self.world_size, len(own))
            table[self.rank] = own
            self._wait(dist.all_reduce(table, async_op=True))
        rows = table.tolist()
        if any(row[0] != 1 for row in rows):
            raise StaleRoundError("the collectives were aborted; join again")
        self.check_sound()
        return [row[1:] for row in rows]

    def check_sound(self) -> None:
        """Raise if a result that this rank has got may be NCCL's garbage. No peer takes part."""
        if nccl.in_use() and (nccl.has_failed() or self._aborted.done()):
            raise StaleRoundError("NCCL was aborted or timed out; join again")

    def gather(self, message: Any) -> list[Any]:
        """Every rank's message, by rank. They travel as JSON."""
        data, room = json.dumps(message).encode(), _USUAL_BYTES
        while self.world_size > 1:
            mine = bytearray(len(data).to_bytes(8) + data[:room].ljust(room))
            rows = [bytes_of(row) for row in self._all_gather(tensor_of(mine))]
            if (longest := max(int.from_bytes(row[:8]) for row in rows)) <= room:
                return [json.loads(row[8:]) for row in rows]
            room = longest
        return [json.loads(data)]

    def broadcast_bytes(self, data: bytearray | None, source: int) -> bytearray:
        size = self.table(len(data or b""))[source][0]
        data = data or bytearray(size)
        wire = tensor_of(data).to(self.device)
        self.broadcast(wire, source)
        tensor_of(data).copy_(wire)
        self.confirm()
        return data

    @hang_detector.scope("collective")
    def broadcast(self, block: torch.Tensor, source: int) -> None:
        self._wait(dist.broadcast(block, source, async_op=True))

    @hang_detector.scope("collective")
    def exchange(self, outgoing: Messages, incoming: Messages) -> None:
        """Send and receive, all at once. Each pair of ranks keeps its order."""
        ops = [dist.P2POp(dist.irecv, each, rank, tag=_BLOCK_TAG) for rank, each in incoming]
        ops += [dist.P2POp(dist.isend, each, rank, tag=_BLOCK_TAG) for rank, each in outgoing]
        if any(each.tensor.is_cuda for each in ops):
            # A batch uses the group's communicator. Single calls would connect one for each pair.
            for work in dist.batch_isend_irecv(ops):
                work.wait()
        elif ops:
            works: list[Any] = [each.op(each.tensor, each.peer, tag=_BLOCK_TAG) for each in ops]
            self._wait_aside(lambda: [work.wait(self._timeout) for work in works])

    @hang_detector.scope("collective")
    def meet(self, timeout: timedelta | None) -> None:
        """A barrier over gloo, with a timeout of its own.

        It is made of tagged messages, so it cannot be taken for a collective that another rank's
        `train` is still in.
        """

        def note() -> torch.Tensor:
            return torch.zeros(1, device="cpu")

        def wait(works: list[Any]) -> None:
            self._wait_aside(lambda: [work.wait(timeout or _FOR_EVER) for work in works])

        if self.rank:
            wait([dist.isend(note(), 0, tag=_MEETING_TAG), dist.irecv(note(), 0, tag=_MEETING_TAG)])
        elif others := range(1, self.world_size):
            wait([dist.irecv(note(), rank, tag=_MEETING_TAG) for rank in others])
            wait([dist.isend(note(), rank, tag=_MEETING_TAG) for rank in others])

    @hang_detector.scope("collective")
    def wait_for(self, done: futures.Future[T]) -> T:
        """The result of another thread's exchange with the peers, unless the round breaks first."""
        if not self._until(done, lambda: None):
            raise StaleRoundError("the round broke during a collective; join again")
        return done.result()

    def confirm(self) -> None:
        """An aborted NCCL collective raises nothing, so ask before trusting what it brought."""
        if self._nccl:
            self.table()

    @hang_detector.scope("collective")
    def _all_gather(self, mine: torch.Tensor) -> list[torch.Tensor]:
        if self._is_gloo:
            return [*self._tell_all(mine)]
        mine = mine.to(self.device)
        rows = [torch.zeros_like(mine) for _ in range(self.world_size)]
        self._wait(dist.all_gather(rows, mine, async_op=True))
        self.confirm()
        return rows

    def _tell_all(self, mine: torch.Tensor) -> torch.Tensor:
        """An all-gather in one hop. gloo's own goes round a ring of the ranks, and so is slower."""
        copies = mine.repeat(self.world_size, 1)
        rows = torch.zeros_like(copies)
        self._wait(dist.all_to_all_single(rows, copies, async_op=True))
        return rows

    def _wait(self, work: Any) -> None:
        """`work.wait()`, but Ctrl-C ends it, and so does an abort that gloo fails to pass on."""
        if not self._nccl:
            done: futures.Future[None] = futures.Future()
            work.get_future().add_done_callback(lambda _: done.set_result(None))
            if not self._until(done, lambda: _outlast(work.wait)):
                raise StaleRoundError("the round broke during a collective; join again")
        work.wait()

    def _wait_aside(self, wait: Callable[[], object]) -> None:
        """`_wait` for gloo's sends and receives, which have no future."""
        self.wait_for(_outlast(wait))

    def _until(self, done: futures.Future[Any], if_stuck: Callable[[], object]) -> bool:
        try:
            futures.wait([done, self._aborted], return_when=futures.FIRST_COMPLETED)
        finally:
            if not done.done():
                abort_collectives()
                if not futures.wait([done], _ABORT_SECONDS).done:
                    if_stuck()
        return done.done()


def _outlast(wait: Callable[[], object]) -> futures.Future[None]:
    """Wait in a thread that holds the group.

    gloo forgets to fail a message that is half sent. Such work lasts until its timeout, and
    whoever drops the last reference to its group has to wait for it.
    """
    done: futures.Future[None] = futures.Future()

    def run(group: object) -> None:
        try:
            wait()
        except RuntimeError as error:
            done.set_exception(error)
        else:
            done.set_result(None)

    threading.Thread(target=run, args=[dist.group.WORLD], daemon=True).start()
    return done


def tensor_of(data: bytearray) -> torch.Tensor:
    return torch.frombuffer(data, dtype=torch.uint8)


def bytes_of(tensor: torch.Tensor) -> bytearray:
    data = bytearray(len(tensor))
    tensor_of(data).copy_(tensor)
    return data
