"""Who sends which region of each tensor to whom, when the ranks shard it anew.

The ranks exchange no regions. Each says only which chunks it has, in a few numbers, and works out
its own pieces from those. So its work grows with the ranks plus the tensors, not their product.
"""

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Self

from asyncrdzv._training.shards import Box
from asyncrdzv.errors import StateLostError

#: How a tensor is divided: a dimension and a number of chunks, then the same for each chunk.
Cuts = tuple[tuple[int, int], ...]
#: A rank's chunk at each of those cuts, or `None` if it is outside the tensor's mesh.
Cell = tuple[int, ...] | None


class Sharding(NamedTuple):
    """How some tensors are divided. It is the same on every rank.

    Tensors with the same mesh and placements are of one kind, and a rank has one cell in each kind.
    """

    #: Each tensor's kind, by its key; and each kind's cuts.
    kinds: Mapping[str, int]
    cuts: Sequence[Cuts]

    @classmethod
    def load(cls, fields: Any) -> Self:
        return cls(fields[0], [tuple(map(tuple, cuts)) for cuts in fields[1]])


class Piece(NamedTuple):
    """A region of the tensor `key`, which `source` takes out of `part` for `target`."""

    key: str
    box: Box
    part: int
    source: int
    target: int


def load_cells(fields: Any) -> list[Cell]:
    return [None if cell is None else tuple(cell) for cell in fields]


def box_at(shape: Sequence[int], cuts: Cuts, cell: Cell) -> Box:
    """The region of one cell."""
    if cell is None:
        return Box((0,) * (len(shape) or 1), (0,) * (len(shape) or 1))
    box = Box.whole(shape)
    for (dim, count), index in zip(cuts, cell, strict=True):
        box = box.chunk(dim, count, index)
    return box


def plan_reshard(
    rank: int,
    shapes: Mapping[str, Sequence[int]],
    old: Sharding,
    offers: Sequence[Mapping[int, Sequence[Cell]]],
    new: Sharding,
    wants: Sequence[Sequence[Cell]],
) -> list[Piece]:
    """The pieces that `rank` sends or gets. The two ends of a route list theirs in one order.

    Args:
        rank: Whose plan this is.
        shapes: Of the tensors that are wanted, by key.
        old: How the parts divide them.
        offers: By rank: the parts that it holds, each with its cells.
        new: How the ranks divide them now.
        wants: By rank: its cells.
    """
    # By kind and cell: the ranks that hold it, each with its part; and those that want it.
    holders: dict[tuple[int, Cell], dict[int, int]] = {}
    for holder, parts in enumerate(offers):
        for part, cells in parts.items():
            for each in enumerate(cells):
                holders.setdefault(each, {}).setdefault(holder, part)
    takers: dict[tuple[int, Cell], list[int]] = {}
    for target, cells in enumerate(wants):
        for each in enumerate(cells):
            takers.setdefault(each, []).append(target)
    in_turn = {each: [*ranks] for each, ranks in holders.items()}

    def source_of(had: tuple[int, Cell], target: int) -> int:
        return target if target in holders[had] else in_turn[had][target % len(in_turn[had])]

    @functools.cache
    def own_targets(had: tuple[int, Cell], wanted: tuple[int, Cell]) -> list[int]:
        return [t for t in takers.get(wanted, ()) if t != rank and source_of(had, t) == rank]

    pieces = []
    for key, shape in sorted(shapes.items()):
        if key not in old.kinds:
            raise _incomplete(key)
        was, now = old.kinds[key], new.kinds[key]
        own = box_at(shape, new.cuts[now], wants[rank][now])
        for cell, box in _cells_in(own, shape, old.cuts[was]):
            if (was, cell) not in holders:
                raise _incomplete(key)
            source = source_of((was, cell), rank)
            pieces.append(Piece(key, box, holders[was, cell][source], source, rank))
        for held in sorted({c for cells in offers[rank].values() if (c := cells[was]) is not None}):
            part = holders[was, held][rank]
            for cell, box in _cells_in(box_at(shape, old.cuts[was], held), shape, new.cuts[now]):
                targets = own_targets((was, held), (now, cell))
                pieces += (Piece(key, box, part, rank, target) for target in targets)
    return pieces


def _cells_in(region: Box, shape: Sequence[int], cuts: Cuts) -> Iterator[tuple[Cell, Box]]:
    """Each cell that has some of `region`, in order, with that overlap."""
    found: list[tuple[tuple[int, ...], Box]] = [((), Box.whole(shape))] if region.volume else []
    for dim, count in cuts:
        found = [
            ((*cell, index), box.chunk(dim, count, index))
            for cell, box in found
            for index in box.chunks_in(region, dim, count)
        ]
    return ((cell, box.overlap(region)) for cell, box in found)


def _incomplete(key: str) -> StateLostError:
    return StateLostError(
        f"the ranks' shards of state.{key} do not add up to it; shard every tensor over a mesh "
        "that has all ranks"
    )
