"""Handing one rank's commit to the others."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from asyncrdzv.torch._checksum import block_checksum
from asyncrdzv.torch._state.collectives import Collectives
from asyncrdzv.torch._tensors.packing import Layout, Packed
from asyncrdzv.torch._tensors.tree import dumps, loads, map_tensors

# From this size on a tensor or a block travels by itself, which saves copying it.
_LARGE_BYTES = 2**18
# About so much is under way at once. It may need that much memory on the group's device.
_BATCH_BYTES = 2**26


class StateTransfer:
    """Moves the blocks of the source's commit to the ranks that lack them, and no others.

    Every rank makes the same calls: `layout`, `lacking`, and then `move`. `there` says which ranks
    have trained up to that commit, and `alike` that their states are known to be the same.
    """

    def __init__(
        self, collectives: Collectives, source: int, there: Sequence[bool], *, alike: bool
    ) -> None:
        self._collectives = collectives
        self._source = source
        self._holders = {source, *(rank for rank, has in enumerate(there) if has)}
        self._alike = alike or len(self._holders) == 1
        self.rank, self.is_source = collectives.rank, collectives.rank == source

    def layout(self, own: Packed | None) -> Layout:
        if self.is_source:
            assert own
            if self._collectives.world_size > 1:
                self._collectives.broadcast_bytes(own.layout.dump(), self._source)
            return own.layout
        return Layout.load(self._collectives.broadcast_bytes(None, self._source))

    def lacking(self, layout: Layout, own: Packed | None) -> list[set[int]]:
        """For each rank, the blocks that it needs. `own` is its commit, if that may be the same."""
        everything, ranks = set(range(len(layout.sizes))), range(self._collectives.world_size)
        if self._alike:
            return [set() if rank in self._holders else everything for rank in ranks]
        mine = [(len(block), block_checksum(block)) for block in own.blocks] if own else []
        wanted = torch.tensor(mine if self.is_source else [(0, 0)] * len(everything), device="cpu")
        theirs = self._collectives.broadcast(wanted, self._source).tolist() if everything else []
        same = {at for at, (a, b) in enumerate(zip(mine, theirs, strict=False)) if list(a) == b}
        answers = self._collectives.gather(sorted(everything - same) if same else None)
        return [everything if answer is None else set(answer) for answer in answers]

    def move(self, blocks: Sequence[torch.Tensor], lacking: Sequence[set[int]]) -> None:
        """The source sends from its `blocks`, and the others receive into theirs."""
        by_takers: dict[tuple[int, ...], list[torch.Tensor]] = {}
        for index, block in enumerate(blocks):
            if takers := tuple(rank for rank, needs in enumerate(lacking) if index in needs):
                by_takers.setdefault(takers, []).append(block)
        for takers, shared in by_takers.items():
            if self.is_source or self.rank in takers:
                for batch in _batches(shared):
                    self._move_batch(batch, takers)
        self._collectives.confirm()

    def _move_batch(self, batch: list[torch.Tensor], takers: tuple[int, ...]) -> None:
        collectives = self._collectives
        messages = [[block] for block in batch if len(block) >= _LARGE_BYTES]
        if small := [block for block in batch if len(block) < _LARGE_BYTES]:
            messages.append(small)
        wholes = [
            blocks[0] if len(blocks) == 1 else torch.cat([block.cpu() for block in blocks])
            for blocks in messages
        ]
        if len(takers) == collectives.world_size - 1:
            wholes = [collectives.broadcast(whole, self._source) for whole in wholes]
        elif self.is_source:
            collectives.send(wholes, takers)
        else:
            wholes = collectives.receive(wholes, self._source)
        for blocks, whole in () if self.is_source else zip(messages, wholes, strict=True):
            for block, part in zip(blocks, whole.split([*map(len, blocks)]), strict=True):
                if part.data_ptr() != block.data_ptr():
                    block.copy_(part)


def _batches(blocks: list[torch.Tensor]) -> Iterator[list[torch.Tensor]]:
    batch: list[torch.Tensor] = []
    size = 0
    for block in blocks:
        batch.append(block)
        if (size := size + len(block)) >= _BATCH_BYTES:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def send_whole(collectives: Collectives, tree: Mapping[str, Any]) -> None:
    """The first release's transfer, for a round that has one of its nodes."""
    large: list[torch.Tensor] = []
    homes: list[str | None] = []

    def set_aside(tensor: torch.Tensor) -> torch.Tensor:
        # What travels by itself arrives contiguous, so all else goes in the outline.
        plain = tensor.layout == torch.strided and tensor.is_contiguous()
        if not plain or tensor.nbytes < _LARGE_BYTES:
            homes.append(None)
            return tensor.detach().clone()
        homes.append(tensor.device.type)
        large.append(tensor)
        return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")

    collectives.broadcast_bytes(dumps((map_tensors(tree, set_aside), homes)), collectives.rank)
    for tensor in large:
        collectives.broadcast(tensor, collectives.rank)
    collectives.confirm()


def receive_whole(collectives: Collectives, source: int) -> dict[str, Any]:
    """What `send_whole` sends, in new memory."""
    outline, homes = loads(collectives.broadcast_bytes(None, source))
    home = iter(homes)

    def fill(tensor: torch.Tensor) -> torch.Tensor:
        if (device := next(home)) is None:
            return tensor
        return collectives.broadcast(torch.empty_like(tensor, device=device), source).to(device)

    tree: dict[str, Any] = map_tensors(outline, fill)
    collectives.confirm()
    return tree
