"""Where a rank keeps its last commit."""

import contextlib
import threading
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from attrs import evolve, field, frozen

from asyncrdzv._runtime import log
from asyncrdzv._training.inventory import CommitId, RankInventory
from asyncrdzv.torch._c10d.collectives import Collectives
from asyncrdzv.torch._checksum import Known
from asyncrdzv.torch._snapshot.live_weights import LiveWeights, MutationGuard
from asyncrdzv.torch._snapshot.offload import Offload
from asyncrdzv.torch._snapshot.pool import BufferPool, kind_of, large_blocks
from asyncrdzv.torch._snapshot.shards import ShardSet, ShardStore
from asyncrdzv.torch._state.comparison import Sums, check_load, sums_of
from asyncrdzv.torch._state.details import Structure
from asyncrdzv.torch._state.randomness import RandomState
from asyncrdzv.torch._state.registry import HEADER, StateRegistry
from asyncrdzv.torch._tensors.packing import Layout, Packed

#: Less memory than this is found at once.
_SLOW_BYTES = 2**24
#: A state can change its form unseen, as when an optimizer takes on a frozen layer.
_FORM_COMMITS = 100


@frozen(eq=False)
class Snapshot:
    """All of one commit that is not sharded."""

    packed: Packed
    structure: Structure
    #: One for each checkpoint's writer that has been given it, and set once that is done.
    pins: list[threading.Event] = field(factory=list)

    @property
    def commits(self) -> int:
        return self.packed.layout.outline[HEADER]["commits"]  # type: ignore[no-any-return]

    @property
    def shard_commit(self) -> CommitId | None:
        shards = self.packed.layout.outline[HEADER].get("attached", {}).get("shards")
        return CommitId(*shards) if shards else None

    @property
    def is_pinned(self) -> bool:
        return not all(pin.is_set() for pin in self.pins)


class LiveState(NamedTuple):
    """What a commit has found in the live objects."""

    tree: dict[str, Any]
    #: The same by its blocks, which are live memory, and the sharded tensors by their keys.
    packed: Packed
    sharded: dict[str, Any]
    #: Whatever was worked out from the names and sizes of an earlier commit may be out of date.
    has_new_form: bool


class Pin(NamedTuple):
    """What one rank writes to a checkpoint. Its memory does not change until `released` is set."""

    packed: Packed
    commit: CommitId
    shards: ShardSet | None
    #: The random numbers by rank, as far as they are known.
    streams: Sequence[Any]
    #: Shows whether the user's loop has written to the memory all the same.
    guard: MutationGuard
    released: threading.Event


class SnapshotStore:
    """One rank's last commit: a snapshot, shards, and the rank's own random numbers.

    The snapshot is a copy in host memory, which only `publish` changes. Without `copy_weights`, the
    live parameters and optimizer state are part of it. A peer's state goes straight into the live
    objects, so there is never a third copy, except while a checkpoint is written.
    """

    def __init__(
        self, registry: StateRegistry, sets: dict[CommitId, ShardSet], *, copy_weights: bool = True
    ) -> None:
        self._registry, self._pool, self._offload = registry, BufferPool(), Offload()
        self._weights = LiveWeights(registry, shared=not copy_weights)
        self.shards = ShardStore(sets, self._pool)
        self._snapshot: Snapshot | None = None
        #: The next snapshot, and the live blocks to copy into it.
        self._prepared: tuple[Snapshot, Packed] | None = None
        #: The last round that this state was trained in, and this rank's place there.
        self.token = self._rank = 0
        #: By commit: the last one, and the next if its vote has begun.
        self.random: dict[int, RandomState] = {}
        self._streams: tuple[int, Sequence[Any]] = -1, []
        self._form: object = None
        self.keep()

    @property
    def snapshot(self) -> Snapshot | None:
        return None if self._weights.spoilt else self._snapshot

    @property
    def commits(self) -> int:
        """The number of the commit that this rank holds, or -1 if it holds none."""
        return self.snapshot.commits if self.snapshot else -1

    @property
    def newest_random(self) -> RandomState:
        return next(reversed(self.random.values()))

    def inventory(self) -> RankInventory:
        own = RankInventory(None, self.token, None, self.shards.inventory())
        if snapshot := self.snapshot:
            own = own._replace(commits=snapshot.commits, shard_commit=snapshot.shard_commit)
        return own._replace(votes_before_step=self._weights.shared)

    @contextlib.contextmanager
    def training(self, group: Collectives, token: int, *, all_vote: bool) -> Iterator[None]:
        """The block in which `train` runs, from the snapshot, which equals the live state.

        `all_vote` says that every rank's inventory has `votes_before_step`.
        """
        self.token, self._rank = token, group.rank
        self.random = {self.commits: RandomState.capture()}
        try:
            with self._weights.guarded(group, all_vote=all_vote):
                yield
        finally:
            self._prepared, self.shards.parts = None, []
            if not self._offload.wait():
                log.warning(
                    "an optimizer's state was changed outside its step while commit %d was being "
                    "copied from the GPU, so this rank cannot save it or go back to it",
                    self.commits,
                )
                self._snapshot = None

    def prepare(self, group: Collectives) -> LiveState:
        """Do all of a commit that can fail, and send the replicas. The last commit stays whole."""
        commit = CommitId(self._registry.commits + 1, self.token)
        self._weights.check()
        tree, sharded = self._registry.capture_checked(commit)
        self._prepared = _, packed = self._allocate(tree)
        form = commit.token, commit.number // _FORM_COMMITS, [*tree], [*self._registry.attached]
        has_new_form, self._form = (
            self._form != (form, packed.layout.sizes),
            (form, packed.layout.sizes),
        )
        self.random[commit.number] = RandomState.capture()
        if sharded:
            self.shards.stage(commit, sharded, group)
        if self._weights.have_moved_on:  # There is no way back, whatever the vote brings.
            self.publish()
        return LiveState(tree, packed, sharded, has_new_form)

    def publish(self) -> None:
        """Make the prepared commit the one that this rank holds, and drop the one before."""
        if self._prepared:
            prepared, self._prepared = self._prepared, None
            self._copy(*prepared)
            self.shards.keep_only(prepared[0].shard_commit)
            self._registry.note_commit()
            self.random = {self.commits: self.random[self.commits]}

    def keep(self) -> None:
        """Make the live state the snapshot, as it is, once a load has proved right."""
        self._copy(*self._allocate(self._registry.capture_checked()[0]))
        self._offload.wait()

    def discard(self) -> None:
        self._snapshot = None

    def sums(self, known: Known | None = None) -> Sums | None:
        """The checksums of the snapshot, if there is one."""
        if not (self.snapshot and self._offload.wait()):
            return None
        return sums_of(_without_header(self.snapshot.packed.tree()), known)

    def live_sums(self, known: Known | None = None) -> Sums:
        return sums_of(_without_header(self._registry.capture()[0]), known)

    def roll_back(self, saved: Sums | None = None, known: Known | None = None) -> Sums:
        """Make the live state the snapshot's again, check that, and return its checksums.

        `saved` and `known` spare it work, if the caller has asked for `sums` already.
        """
        if not (snapshot := self.snapshot):
            return {}
        known = {} if known is None else known
        saved = saved or self.sums(known) or {}
        self._registry.restore_structure(snapshot.structure)
        with self.loading(snapshot.packed.layout, dict(enumerate(snapshot.packed.blocks))):
            pass
        self._registry.set_pending(snapshot.packed)
        if self._weights.shared:  # The load may have written to that memory.
            known.clear()
        live = self.live_sums(known)
        # On the way out, a round's objects are still attached, and are not loaded.
        loaded = [
            {p: s for p, s in sums.items() if p[0] not in self._registry.attached}
            for sums in (saved, live)
        ]
        check_load(loaded[0], loaded[1], self._registry.values, f"commit {snapshot.commits}")
        return live

    @contextlib.contextmanager
    def loading(
        self, layout: Layout, known: Mapping[int, torch.Tensor], *, own: bool = True
    ) -> Iterator[list[torch.Tensor]]:
        """Load a state into the live objects. The block fills the memory that is not `known`.

        `own` says that this process has been at that commit, and so has its structure.
        """
        live, pending = self._registry.destinations(layout)
        is_own_copy = self._snapshot is not None and layout is self._snapshot.packed.layout
        blocks = []
        for index, (size, device) in enumerate(zip(layout.sizes, layout.devices, strict=True)):
            block, on_host = live.get(index), device == "cpu" or index in pending
            if block is None and index in known and (index in pending or not is_own_copy):
                block = known[index] if on_host or known[index].device.type == device else None
            if block is None:
                block = self._pool.take([(size, False)])[0] if on_host else layout.new_block(index)
            blocks.append(block)
        stale = [i for i, b in enumerate(blocks) if i not in known or not _same(b, known[i])]
        if any(self._weights.has(blocks[index]) for index in stale):
            self._weights.wait_for_pins()
            self._snapshot = None
        for index in known.keys() & stale:
            blocks[index].copy_(known[index])
        yield blocks
        self._registry.adopt(Packed(layout, blocks), own=own)

    def reserve(self, wanted: Mapping[int, int]) -> None:
        """Get the memory ready for a state with these `large_blocks`, until the next commit.

        A newcomer mostly lacks its optimizer's state, which torch makes only in the first step.
        Sizes that it has none of are left out, since they may be another model's.
        """
        own, copies = self.large_blocks(), 1 if self._weights.shared else 2
        lacking = {size: wanted[size] - own[size] for size in wanted.keys() & own.keys()}
        self._pool.prefetch(
            [(size, False) for size, n in lacking.items() for _ in range(copies * n)]
        )
        self._pool.collect()

    def large_blocks(self) -> dict[int, int]:
        return large_blocks(self._snapshot.packed.layout) if self._snapshot else {}

    def ready_to_pin(self) -> bool:
        """Find memory for the next commit beside training, for use while this one is pinned."""
        blocks = self.snapshot.packed.blocks if self.snapshot else []
        kinds = [kind_of(block) for block in blocks if not self._weights.has(block)]
        return sum(size for size, _ in kinds) < _SLOW_BYTES or self._pool.prefetch(kinds)

    def pin(self, group: Collectives | None = None) -> Pin | None:
        """What this rank is to write of its last commit, if anything.

        Alone, that is all that it holds. With a `group` this is a collective, and the ranks share
        the work: each writes its own shards, or rank 0 writes a state that has none.
        """
        own = self.random[self.commits].dump() if self.commits in self.random else None
        if group:
            self._streams = self.commits, group.gather(own)
        elif self._streams[0] != self.commits:
            self._streams = self.commits, [None] * self._rank + [own]
        if not ((snapshot := self.snapshot) and self.token and snapshot.commits > 0):
            return None
        shards = self.shards.sets.get(snapshot.shard_commit) if snapshot.shard_commit else None
        share = dict(shards.held) if shards else {}
        if group and shards and shards.commit.token == self.token:
            share = {number: part for number, part in share.items() if number == group.rank}
        writes = bool(share) if snapshot.shard_commit else not (group and group.rank)
        if not (writes and self._offload.wait()):
            return None
        if shards:
            shards.pinned = True
        self._pool.collect()
        snapshot.pins.append(released := threading.Event())
        commit, guard = CommitId(snapshot.commits, self.token), self._weights.pin(released)
        shards = shards and evolve(shards, held=share)
        return Pin(snapshot.packed, commit, shards, self._streams[1], guard, released)

    def _allocate(self, tree: Mapping[str, Any]) -> tuple[Snapshot, Packed]:
        """Choose the memory for a snapshot of `tree`, which may be that of the present one."""
        live, old = self._registry.pack(tree), self._snapshot
        shared = self._weights.addresses()
        reusable = (
            old.packed.blocks if old and not (old.is_pinned or self._registry.pending) else []
        )
        reusable = [block for block in reusable if not self._weights.has(block)]
        kinds = (kind_of(block) for block in live.blocks if block.data_ptr() not in shared)
        copies = iter(self._pool.take(kinds, reusable))
        blocks = [block if block.data_ptr() in shared else next(copies) for block in live.blocks]
        return Snapshot(evolve(live, blocks=blocks), Structure(self._registry.values)), live

    def _copy(self, snapshot: Snapshot, live: Packed) -> None:
        self._offload.wait()
        self._snapshot = None  # It is being overwritten.
        pairs = zip(snapshot.packed.blocks, live.blocks, strict=True)
        self._offload.copy([pair for pair in pairs if not _same(*pair)], self._registry.values)
        self._snapshot = snapshot
        self._weights.note_commit(snapshot.commits)
        self._pool.clear()
        if self._registry.pending:
            self._registry.set_pending(snapshot.packed)


def _without_header(tree: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in tree.items() if name != HEADER}


def _same(one: torch.Tensor, other: torch.Tensor) -> bool:
    return one.data_ptr() == other.data_ptr()
