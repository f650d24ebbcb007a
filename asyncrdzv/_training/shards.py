"""Regions of tensors, and where the replicas of shards go.

A part is all the shards of one rank. Ranks with the same shards, as under HSDP, have the same part,
which is numbered after the lowest of them.
"""

import itertools
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

#: By part: the ranks that have it in memory.
Holders = Mapping[int, Sequence[int]]


class Box(NamedTuple):
    """A rectangular region of a tensor."""

    offsets: tuple[int, ...]
    sizes: tuple[int, ...]

    @classmethod
    def load(cls, fields: Any) -> Self:
        return cls(tuple(fields[0]), tuple(fields[1]))

    @classmethod
    def whole(cls, shape: Sequence[int]) -> Self:
        return cls((0,) * len(shape), tuple(shape))

    @property
    def volume(self) -> int:
        return math.prod(self.sizes)

    def overlap(self, other: "Box") -> "Box":
        starts = tuple(map(max, self.offsets, other.offsets))
        ends = map(min, self.ends, other.ends)
        return Box(starts, tuple(max(0, b - a) for a, b in zip(starts, ends, strict=True)))

    def chunk(self, dim: int, count: int, index: int) -> "Box":
        """One of `count` chunks along `dim`. As in `torch.chunk`, the last are short or empty."""
        offsets, sizes = [*self.offsets], [*self.sizes]
        step = -(-sizes[dim] // count)
        start = min(index * step, sizes[dim])
        offsets[dim], sizes[dim] = offsets[dim] + start, min(step, sizes[dim] - start)
        return Box(tuple(offsets), tuple(sizes))

    def chunks_in(self, region: "Box", dim: int, count: int) -> range:
        """The indices of those chunks that have some of `region`, which overlaps this one."""
        step, start = -(-self.sizes[dim] // count), region.offsets[dim] - self.offsets[dim]
        end = min(start + region.sizes[dim], self.sizes[dim])
        return range(max(start, 0) // step, -(-end // step))

    def within(self, outer: "Box") -> tuple[slice, ...]:
        """Where this region lies in a tensor that holds `outer`."""
        spans = zip(self.offsets, self.sizes, outer.offsets, strict=True)
        return tuple(slice(start - base, start - base + size) for start, size, base in spans)

    @property
    def ends(self) -> list[int]:
        return [start + size for start, size in zip(self.offsets, self.sizes, strict=True)]


class Copy(NamedTuple):
    """A part that goes from one rank to another."""

    part: int
    source: int
    target: int


def holders_of(parts_by_rank: Sequence[Sequence[int]]) -> dict[int, list[int]]:
    holders: dict[int, list[int]] = {}
    for rank, parts in enumerate(parts_by_rank):
        for part in parts:
            holders.setdefault(part, []).append(rank)
    return holders


def plan_replicas(holders: Holders, hosts: Sequence[str]) -> list[Copy]:
    """The copies that put each part on two hosts, or on two ranks if there is only one host."""
    replicas = replica_ranks(hosts)
    places = hosts if len(set(hosts)) > 1 else range(len(hosts))
    return [
        Copy(part, ranks[0], replicas[ranks[0]])
        for part, ranks in holders.items()
        if len({places[rank] for rank in ranks}) == 1 and replicas[ranks[0]] not in ranks
    ]


def plan_hand_on(holders: Holders, staying: Sequence[int]) -> list[Copy]:
    """The copies that give each part to one of the ranks that stay."""
    stay, targets = set(staying), itertools.cycle(staying)
    leaving = ((part, ranks) for part, ranks in holders.items() if stay.isdisjoint(ranks))
    return [Copy(part, ranks[0], next(targets)) for part, ranks in leaving]


def replica_ranks(hosts: Sequence[str]) -> list[int]:
    """For each rank, the one that keeps a copy of its shards: on another host, if there is one."""
    order = sorted(range(len(hosts)), key=hosts.__getitem__)
    ((largest, size),) = Counter(hosts).most_common(1)
    step = size if size < len(hosts) else 1
    replicas = {rank: order[(place + step) % len(order)] for place, rank in enumerate(order)}
    # A host with more than half of the ranks meets itself again.
    elsewhere = itertools.cycle([rank for rank in order if hosts[rank] != largest])
    for rank in order:
        if size < len(hosts) and hosts[replicas[rank]] == hosts[rank]:
            replicas[rank] = next(elsewhere)
    return [replicas[rank] for rank in range(len(hosts))]
