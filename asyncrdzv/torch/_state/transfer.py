"""The collectives of `run_elastic` itself: the vote at a commit, and handing over the state."""

import contextlib
import threading
from concurrent import futures
from typing import Any

import torch
import torch.distributed as dist

from asyncrdzv.errors import StaleRoundError
from asyncrdzv.torch._c10d.abort import abort_collectives, uses_nccl
from asyncrdzv.torch._state.tree import dumps, loads, map_tensors

# Tensors from this size on travel by themselves, which saves serializing them.
_LARGE_BYTES = 2**18
_ABORT_SECONDS = 0.1


class Peers:
    """The ranks of the default group. `aborted` is done once its collectives are being aborted."""

    def __init__(self, aborted: futures.Future[None]) -> None:
        self._aborted = aborted
        self._nccl = uses_nccl()
        self._device = "cuda" if self._nccl else "cpu"
        self._rank, self._world_size = dist.get_rank(), dist.get_world_size()

    def any(self, vote: bool) -> bool:
        """Whether any rank votes yes. If it returns, this rank's earlier collectives were sound."""
        votes = torch.tensor([1, vote], device=self._device)
        self._wait(dist.all_reduce(votes, async_op=True))
        present, ayes = votes.tolist()
        if present != self._world_size or (self._nccl and self._aborted.done()):
            raise StaleRoundError("the collectives were aborted; join again")
        return bool(ayes)

    def best(self, *score: int) -> int:
        """The rank with the highest score; of equals, the lowest."""
        mine = torch.tensor(score, device=self._device)
        scores = [torch.zeros_like(mine) for _ in range(self._world_size)]
        self._wait(dist.all_gather(scores, mine, async_op=True))
        self._confirm()
        table = torch.stack(scores).tolist()
        return table.index(max(table))

    def send(self, tree: Any) -> None:
        """Give `tree` to all the others, which call `receive`."""
        large: list[torch.Tensor] = []
        homes: list[str | None] = []

        def set_aside(tensor: torch.Tensor) -> torch.Tensor:
            if tensor.layout != torch.strided or tensor.nbytes < _LARGE_BYTES:
                homes.append(None)
                return tensor
            homes.append(tensor.device.type)
            large.append(tensor)
            return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")

        if self._world_size == 1:
            return
        outline = dumps((map_tensors(tree, set_aside), homes))
        self._broadcast(torch.tensor([len(outline)], device="cpu"), self._rank)
        self._broadcast(torch.frombuffer(outline, dtype=torch.uint8), self._rank)
        self._confirm()
        for tensor in large:
            self._broadcast(tensor, self._rank)
        self._confirm()

    def receive(self, source: int) -> Any:
        """What `source` sends, in new memory, so that a transfer cut short spoils nothing."""
        size = self._broadcast(torch.tensor([1], device="cpu"), source)
        outline = bytearray(int(size))
        view = torch.frombuffer(outline, dtype=torch.uint8)
        view.copy_(self._broadcast(view, source))
        self._confirm()
        tree, homes = loads(outline)
        home = iter(homes)

        def fill(tensor: torch.Tensor) -> torch.Tensor:
            if (device := next(home)) is None:
                return tensor
            return self._broadcast(torch.empty_like(tensor, device=self._device), source).to(device)

        tree = map_tensors(tree, fill)
        self._confirm()
        return tree

    def _broadcast(self, tensor: torch.Tensor, source: int) -> torch.Tensor:
        tensor = tensor.to(self._device).contiguous()
        as_bytes = tensor.view(-1).view(torch.uint8)  # No backend knows every dtype.
        self._wait(dist.broadcast(as_bytes, source, async_op=True))
        return tensor

    def _confirm(self) -> None:
        """An aborted NCCL collective raises nothing, so ask before trusting what it brought."""
        if self._nccl:
            self.any(False)

    def _wait(self, work: Any) -> None:
        """`work.wait()`, but Ctrl-C ends it, and so does an abort that gloo fails to pass on."""
        if not self._nccl:
            done: futures.Future[None] = futures.Future()
            work.get_future().add_done_callback(lambda _: done.set_result(None))
            try:
                futures.wait([done, self._aborted], return_when=futures.FIRST_COMPLETED)
            finally:
                if not done.done():
                    _abandon(work, done)
            if not done.done():
                raise StaleRoundError("the round broke during a collective; join again")
        work.wait()


def _abandon(work: Any, done: futures.Future[None]) -> None:
    # gloo forgets to fail a message that is half sent. Such work lasts until its timeout, and
    # whoever drops the last reference to its group has to wait for it.
    def outlast(group: object) -> None:
        with contextlib.suppress(RuntimeError):
            work.wait()

    abort_collectives()
    if not futures.wait([done], _ABORT_SECONDS).done:
        threading.Thread(target=outlast, args=[dist.group.WORLD], daemon=True).start()
