"""The shards that a rank holds: its own, and replicas of other ranks'."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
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
from asyncrdzv.torch._snapshot.transfer import (
    Peers,
    Send,
    leave_out_equal,
    transfer,
    transfer_checked,
)
from asyncrdzv.torch._state.sharded import dtype_name, dtype_named, sharding_of, targets_of


@frozen(eq=False)
class Part:
    """One rank's shards at one commit, in host memory. It is constant while kept."""

    #: By key: the region of the whole tensor and its dtype, and its bytes. A frozen tensor has the
    #: same block in each commit.
    index: dict[str, tuple[Box, torch.dtype]]
    blocks: dict[str, torch.Tensor]
    #: The regions again, in the short form from which a new layout is planned.
    sharding: Sharding = field(factory=lambda: Sharding({}, []))
    cells: Sequence[Cell] = ()

    @classmethod
    def of(cls, tensors: Mapping[str, Any], blocks: Sequence[torch.Tensor]) -> Self:
        """With the `blocks` that this rank's shards of `tensors` are copied into."""
        index, (sharding, cells) = {}, sharding_of(tensors)
        for key, tensor in tensors.items():
            box = box_at(tensor.shape, sharding.cuts[kind := sharding.kinds[key]], cells[kind])
            index[key] = box, tensor.dtype
        return cls(index, dict(zip(tensors, blocks, strict=True)), sharding, cells)

    def shard(self, key: str) -> torch.Tensor:
        box, dtype = self.index[key]
        return self.blocks[key].view(dtype).view(box.sizes)

    def changed_since(self, earlier: "Part | None") -> list[str]:
        before = earlier.blocks if earlier else {}
        return [key for key, block in self.blocks.items() if block is not before.get(key)]

    def dump_index(self, changed: Sequence[str]) -> bytearray:
        rows = {key: [box, dtype_name(dtype)] for key, (box, dtype) in self.index.items()}
        return bytearray(json.dumps([rows, self.sharding, self.cells, changed]).encode())

    @classmethod
    def load(cls, data: bytearray, earlier: "Part | None", pool: BufferPool) -> Self:
        """With empty blocks for the shards that have changed, and otherwise those of `earlier`."""
        rows, sharding, cells, changed = json.loads(data)
        index = {key: (Box.load(box), dtype_named(dtype)) for key, (box, dtype) in rows.items()}
        new = pool.take((index[key][0].volume * index[key][1].itemsize, False) for key in changed)
        found = (earlier.blocks if earlier else {}) | dict(zip(changed, new, strict=True))
        blocks = {key: found[key] for key in index}
        return cls(index, blocks, Sharding.load(sharding), load_cells(cells))


@define(eq=False)
class ShardSet:
    """What this rank holds of the shards of one commit."""

    #: The commit at which the shards last changed.
    commit: CommitId
    parts: Sequence[int] = ()
    held: dict[int, Part] = field(factory=dict)
    #: A checkpoint that has all parts.
    checkpoint: str = ""

    def blocks(self) -> Iterator[torch.Tensor]:
        return (block for part in self.held.values() for block in part.blocks.values())


class ShardStore:
    """The shard sets of one rank. The methods that take a `group` are collectives.

    A set is dropped only after a barrier that followed the copying of the next. So whichever commit
    the ranks go on from, every rank that made or was given a part of it still has that part.
    """

    def __init__(self, sets: dict[CommitId, ShardSet]) -> None:
        self.sets = sets
        #: In this round, once shards are attached: each rank's part, and the copies of a commit.
        self.parts: list[int] = []
        self.copies: list[Copy] = []

    def inventory(self) -> list[HeldShards]:
        return [HeldShards(s.commit, s.parts, [*s.held], s.checkpoint) for s in self.sets.values()]

    def holders(self) -> list[set[int]]:
        """For each part of this round's commits, the ranks that have it."""
        holders = plans.holders_of([[part] for part in self.parts])
        for part, _, target in self.copies:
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
        self.copies = plans.plan_replicas(plans.holders_of([[p] for p in self.parts]), hosts)

    def add(self, commit: CommitId, own: Part, rank: int) -> ShardSet:
        self.sets[commit] = ShardSet(commit, sorted(set(self.parts)), {self.parts[rank]: own})
        return self.sets[commit]

    def keep_only(self, commit: CommitId | None) -> list[ShardSet]:
        """Drop all other sets, and return them."""
        return [self.sets.pop(each) for each in [*self.sets] if each != commit]

    def replicate(self, commit: CommitId, hosts: Sequence[str], group: Collectives) -> None:
        """Give a second holder to each part of `commit` that a regroup has left without one."""
        shards, holders = self._survey(commit, group)
        copy_parts(shards, plans.plan_replicas(holders, hosts), group, BufferPool())

    def hand_on(self, commit: CommitId, staying: Sequence[int], group: Collectives) -> None:
        """Let no part of `commit` leave together with its replica."""
        shards, holders = self._survey(commit, group)
        copy_parts(shards, plans.plan_hand_on(holders, staying), group, BufferPool())

    def fill(
        self,
        commit: CommitId,
        tensors: Mapping[str, Any],
        frozen: Iterable[str],
        group: Collectives,
    ) -> None:
        """Give each rank its regions of `tensors`, each straight from a rank that holds it.

        Those with `frozen` keys are not sent to a rank that has built the same.
        """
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
        transfer_checked(group, leave_out_equal(group, sends, {f"state.{key}" for key in frozen}))

    def _survey(self, commit: CommitId, group: Collectives) -> tuple[ShardSet, plans.Holders]:
        shards = self.sets[commit]
        answers = group.gather([shards.parts, [*shards.held]])
        shards.parts = max((parts for parts, _ in answers), key=len)
        return shards, plans.holders_of([held for _, held in answers])


def copy_parts(
    shards: ShardSet,
    copies: Sequence[Copy],
    peers: Peers,
    pool: BufferPool,
    earlier: ShardSet | None = None,
) -> None:
    """Send the size of each part's index, the index, and then the shards.

    `earlier` is a set that has had the same copies. What has not changed since stays at home.
    """
    me, before = peers.rank, earlier.held if earlier else {}
    mine = [copy for copy in copies if me in (copy.source, copy.target)]
    name = f"a replica of the shards of commit {shards.commit.number}"
    parts = {copy: shards.held[copy.part] for copy in mine if copy.source == me}
    indices = {
        copy: tensor_of(part.dump_index(part.changed_since(before.get(copy.part))))
        for copy, part in parts.items()
    }
    sizes = {copy: torch.tensor(len(indices.get(copy, ())), device="cpu") for copy in mine}
    transfer(peers, [Send(c.source, (c.target,), sizes[c]) for c in mine], over_gloo=True)
    coming = [copy for copy in mine if copy.target == me]
    indices |= {copy: tensor_of(bytearray(int(sizes[copy]))) for copy in coming}
    transfer_checked(peers, [Send(c.source, (c.target,), indices[c], name) for c in mine])
    parts |= {c: Part.load(bytes_of(indices[c]), before.get(c.part), pool) for c in coming}
    sends = [
        Send(copy.source, (copy.target,), parts[copy].blocks[key], name)
        for copy in mine
        for key in parts[copy].changed_since(before.get(copy.part))
    ]
    transfer_checked(peers, sends)
    # A new dict, since another thread may be going through the old one.
    shards.held = shards.held | {copy.part: parts[copy] for copy in coming}
