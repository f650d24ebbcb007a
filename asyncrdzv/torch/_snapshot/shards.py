"""The shards that a rank holds: its own, and replicas of other ranks'."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, Self

import torch
from attrs import define, field, frozen

from asyncrdzv._training import shards as plans
from asyncrdzv._training.inventory import CommitId, HeldShards
from asyncrdzv._training.resharding import Cell, Sharding, box_at, load_cells, plan_reshard
from asyncrdzv._training.shards import Box, Copy
from asyncrdzv.errors import ConfigError
from asyncrdzv.torch._c10d.collectives import Collectives, bytes_of, tensor_of
from asyncrdzv.torch._checksum import checksum
from asyncrdzv.torch._snapshot.pool import BufferPool
from asyncrdzv.torch._snapshot.transfer import Send, transfer, transfer_checked
from asyncrdzv.torch._state.sharded import dtype_name, dtype_named, sharding_of, targets_of
from asyncrdzv.torch._tensors.tree import local_of

_ALIGNMENT = 16


@frozen(eq=False)
class Part:
    """One rank's shards at one commit, in one block of host memory. It is constant while kept."""

    #: By key: the region of the whole tensor, its dtype, and where it starts in `data`.
    index: dict[str, tuple[Box, torch.dtype, int]]
    data: torch.Tensor
    #: The regions again, in the short form from which a new layout is planned.
    sharding: Sharding = field(factory=lambda: Sharding({}, []))
    cells: Sequence[Cell] = ()

    @classmethod
    def copy_of(cls, tensors: Mapping[str, Any], pool: BufferPool) -> Self:
        index, size = {}, 0
        sharding, cells = sharding_of(tensors)
        for key, tensor in tensors.items():
            box = box_at(tensor.shape, sharding.cuts[kind := sharding.kinds[key]], cells[kind])
            index[key] = box, tensor.dtype, size
            size += -(-box.volume * tensor.dtype.itemsize // _ALIGNMENT) * _ALIGNMENT
        part = cls(index, pool.take([(size, False)])[0], sharding, cells)
        for key, tensor in tensors.items():
            if index[key][0].volume:
                part.shard(key).copy_(local_of(tensor))
        return part

    def shard(self, key: str) -> torch.Tensor:
        box, dtype, start = self.index[key]
        return self.data[start : start + box.volume * dtype.itemsize].view(dtype).view(box.sizes)

    def dump_index(self) -> bytearray:
        rows = {key: [box, dtype_name(dtype), at] for key, (box, dtype, at) in self.index.items()}
        return bytearray(json.dumps([rows, self.sharding, self.cells]).encode())

    @classmethod
    def load(cls, index: bytearray, data: torch.Tensor) -> Self:
        rows, sharding, cells = json.loads(index)
        boxes = {key: (Box.load(box), dtype_named(dt), at) for key, (box, dt, at) in rows.items()}
        return cls(boxes, data, Sharding.load(sharding), load_cells(cells))


@define(eq=False)
class ShardSet:
    """What this rank holds of the shards of one commit."""

    #: The commit at which the shards last changed.
    commit: CommitId
    parts: Sequence[int] = ()
    held: dict[int, Part] = field(factory=dict)
    #: A checkpoint that has all parts.
    checkpoint: str = ""
    #: A checkpoint's writer may be reading it, so its memory must not be used again.
    pinned: bool = False


class ShardStore:
    """The shard sets of one rank. The methods that take `collectives` are collectives.

    A set is dropped only after a vote that followed the copying of the next. So whichever commit
    the ranks go on from, every rank that made or was given a part of it still has that part.
    """

    def __init__(self, sets: dict[CommitId, ShardSet], pool: BufferPool) -> None:
        self.sets, self._pool = sets, pool
        #: In this round, once shards are attached: each rank's part, and the copies of a commit.
        self.parts: list[int] = []
        self._copies: list[Copy] = []

    def inventory(self) -> list[HeldShards]:
        return [HeldShards(s.commit, s.parts, [*s.held], s.checkpoint) for s in self.sets.values()]

    def holders(self) -> list[set[int]]:
        """For each part of this round's commits, the ranks that have it."""
        holders = plans.holders_of([[part] for part in self.parts])
        for part, _, target in self._copies:
            holders[part].append(target)
        return [set(ranks) for ranks in holders.values()]

    def place(self, tensors: Mapping[str, Any], hosts: Sequence[str], group: Collectives) -> None:
        """Find out which ranks have the same shards of these tensors, and choose their replicas."""
        sharding, cells = sharding_of(tensors)
        whole = checksum([{key: [t.shape, t.dtype] for key, t in tensors.items()}, sharding])
        answers = group.gather([whole, checksum(cells)])
        if any(answer[0] != whole for answer in answers):
            raise ConfigError(
                "the ranks have attached different sharded tensors, as the stages of a pipeline "
                "do; every rank must attach the same model"
            )
        firsts: dict[str, int] = {}
        self.parts = [firsts.setdefault(own, rank) for rank, (_, own) in enumerate(answers)]
        self._copies = plans.plan_replicas(plans.holders_of([[p] for p in self.parts]), hosts)

    def stage(self, commit: CommitId, tensors: Mapping[str, Any], group: Collectives) -> None:
        """Add a set with this rank's part of the live `tensors`, and exchange replicas."""
        own = {self.parts[group.rank]: Part.copy_of(tensors, self._pool)}
        self.sets[commit] = ShardSet(commit, sorted(set(self.parts)), own)
        self._copy(self.sets[commit], self._copies, group)

    def keep_only(self, commit: CommitId | None) -> None:
        """Drop all other sets. The memory of this round's will serve its next commit."""
        for dropped in [self.sets.pop(each) for each in [*self.sets] if each != commit]:
            if commit and dropped.commit.token == commit.token and not dropped.pinned:
                self._pool.give(part.data for part in dropped.held.values())

    def replicate(self, commit: CommitId, hosts: Sequence[str], group: Collectives) -> None:
        """Give a second holder to each part of `commit` that a regroup has left without one."""
        shards, holders = self._survey(commit, group)
        self._copy(shards, plans.plan_replicas(holders, hosts), group)

    def hand_on(self, commit: CommitId, staying: Sequence[int], group: Collectives) -> None:
        """Let no part of `commit` leave together with its replica."""
        shards, holders = self._survey(commit, group)
        self._copy(shards, plans.plan_hand_on(holders, staying), group)

    def fill(self, commit: CommitId, tensors: Mapping[str, Any], group: Collectives) -> None:
        """Give each rank its regions of `tensors`, each straight from a rank that holds it."""
        held, me, targets = self.sets[commit].held, group.rank, targets_of(tensors)
        new, cells = sharding_of(tensors)
        messages = group.gather([cells, {number: part.cells for number, part in held.items()}])
        wants = [load_cells(each) for each, _ in messages]
        offers = [{int(n): load_cells(each) for n, each in parts.items()} for _, parts in messages]
        teller = next(rank for rank, parts in enumerate(offers) if parts)
        told = bytearray(json.dumps(held[min(held)].sharding).encode()) if me == teller else None
        old = Sharding.load(json.loads(group.broadcast_bytes(told, teller)))
        shapes = {key: tensor.shape for key, tensor in tensors.items()}
        pieces = plan_reshard(me, shapes, old, offers, new, wants)
        sends = []
        for key, box, number, source, target in pieces:
            if source == me:
                piece = held[number].shard(key)[box.within(held[number].index[key][0])]
            if target == me:
                place = targets[key][1][box.within(targets[key][0])]
            if source == target:
                place.copy_(piece)
            else:
                sends.append(
                    Send(source, (target,), piece if source == me else place, f"state.{key}")
                )
        transfer_checked(group, sends)

    def _survey(self, commit: CommitId, group: Collectives) -> tuple[ShardSet, plans.Holders]:
        shards = self.sets[commit]
        answers = group.gather([shards.parts, [*shards.held]])
        shards.parts = max((parts for parts, _ in answers), key=len)
        return shards, plans.holders_of([held for _, held in answers])

    def _copy(self, shards: ShardSet, copies: Sequence[Copy], group: Collectives) -> None:
        """Send the sizes of each part's index and data, and then both."""
        me, held = group.rank, shards.held
        mine = [copy for copy in copies if me in (copy.source, copy.target)]
        blocks = {
            copy: [tensor_of(held[copy.part].dump_index()), held[copy.part].data]
            for copy in mine
            if copy.source == me
        }
        sizes = {c: torch.tensor([*map(len, blocks.get(c, ("", "")))], device="cpu") for c in mine}
        transfer(group, [Send(c.source, (c.target,), sizes[c]) for c in mine], over_gloo=True)
        coming = [copy for copy in mine if copy.target == me]
        blocks |= {
            copy: self._pool.take((n, False) for n in sizes[copy].tolist()) for copy in coming
        }
        name = f"a replica of the shards of commit {shards.commit.number}"
        transfer_checked(
            group, [Send(c.source, (c.target,), b, name) for c in mine for b in blocks[c]]
        )
        for copy in coming:
            held[copy.part] = Part.load(bytes_of(blocks[copy][0]), blocks[copy][1])
