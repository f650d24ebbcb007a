"""Where a rank keeps its last commit."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from attrs import evolve

from asyncrdzv._runtime import log
from asyncrdzv._training.commit import KeepPlan
from asyncrdzv._training.inventory import CommitId, RankInventory
from asyncrdzv.torch._c10d.collectives import Collectives
from asyncrdzv.torch._checksum import Known, span_of
from asyncrdzv.torch._randomness import RandomState
from asyncrdzv.torch._snapshot.background import BackgroundGroup
from asyncrdzv.torch._snapshot.capture import Capturer, LiveState, Snapshot
from asyncrdzv.torch._snapshot.copier import Copier
from asyncrdzv.torch._snapshot.frozen import frozen_blocks
from asyncrdzv.torch._snapshot.guard import MutationGuard
from asyncrdzv.torch._snapshot.live_weights import LiveWeights, with_step
from asyncrdzv.torch._snapshot.pool import kind_of, large_blocks
from asyncrdzv.torch._snapshot.shards import ShardSet, ShardStore
from asyncrdzv.torch._snapshot.staging import Staging
from asyncrdzv.torch._state.comparison import Sums, check_load, sums_of
from asyncrdzv.torch._state.details import drop_half_step
from asyncrdzv.torch._state.loader import loads_plainly
from asyncrdzv.torch._state.registry import HEADER, StateRegistry
from asyncrdzv.torch._tensors.packing import Layout, Packed
from asyncrdzv.torch._tensors.tree import leaves

#: Less memory than this is found at once.
_SLOW_BYTES = 2**24
_AT_ONCE = KeepPlan()


class Pin(NamedTuple):
    """What one rank writes to a checkpoint. Its memory does not change until `released` is set."""

    packed: Packed
    commit: CommitId
    shards: ShardSet | None
    #: The random numbers by rank, as far as they are known.
    streams: Sequence[Any]
    #: Raises if the memory has been written to all the same.
    check: Callable[[], None]
    released: threading.Event


class SnapshotStore:
    """One rank's last commit: a snapshot, shards, and the rank's own random numbers.

    The snapshot is a copy in host memory, which only `publish` changes. Without `copy_weights`, the
    live parameters and optimizer state are part of it. A peer's state goes straight into the live
    objects, so there is never a third copy, except while a checkpoint is written.

    A commit with shards goes through `Staging`. Commits that come meanwhile may be passed over, and
    then leave no trace here.
    """

    def __init__(
        self, registry: StateRegistry, sets: dict[CommitId, ShardSet], *, copy_weights: bool = True
    ) -> None:
        self._registry, self._weights = registry, LiveWeights(registry, shared=not copy_weights)
        self._copier = copier = Copier(registry, self._weights)
        self._pool, self._offload, self._frozen = copier.pool, copier.offload, copier.frozen
        self.shards = ShardStore(sets)
        self._snapshot: Snapshot | None = None
        self._capturer, self._staging = Capturer(registry), Staging(copier, self.shards)
        self._prepared: LiveState | None = None
        #: The latest commit, if it was passed over, and what shows that it is still the live state.
        self._passed: tuple[LiveState, MutationGuard] | None = None
        #: The last round that this state was trained in, and this rank's place there.
        self.token = self._rank = 0
        #: By commit: the last one, a staged one, and the latest whose vote has begun.
        self.random: dict[int, RandomState] = {}
        self._streams: tuple[int, Sequence[Any]] = -1, []
        #: The number of the last commit that was copied, whether or not it has been kept.
        self._copied = -1
        if behind := registry.behind:  # Or the plain values would be ahead of the shards.
            made = registry.commits
            with self.loading(behind.layout, dict(enumerate(behind.blocks))):
                log.warning(
                    "commit %d was not kept, so the state goes back to the last that was", made
                )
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

    @property
    def is_behind(self) -> bool:
        """Whether the replicas of a commit are still on their way."""
        return self._staging.snapshot is not None

    @contextlib.contextmanager
    def training(self, group: Collectives, token: int, *, all_vote: bool) -> Iterator[None]:
        """The block in which `train` runs, from the snapshot, which equals the live state.

        `all_vote` says that every rank's inventory has `votes_before_step`. `end_round` follows.
        """
        self._group, self.token, self._rank = group, token, group.rank
        self.random = {self.commits: RandomState.capture()}
        self._frozen.let_go()
        try:
            with self._weights.guarded(group, all_vote=all_vote):
                yield
        finally:
            self._prepared, self._capturer = None, Capturer(self._registry)
            self._drop_if_spoilt()
            if stale := self._frozen.mend():
                log.warning(
                    "state.%s is frozen, and has changed in so few places that commits have missed "
                    "it; the last one takes its present value, and later ones copy it",
                    stale[0],
                )

    def keep_if_arrived(self) -> None:
        """Keep a staged commit whose replicas have all arrived by now."""
        if self._staging.has_arrived:
            self._settle()

    def end_round(self) -> None:
        """Keep a staged commit if it has arrived, and let go of the round's tensors.

        Otherwise its shards stay, since its barrier may have ended for another rank.
        """
        self.keep_if_arrived()
        self._staging, self._passed = Staging(self._copier, self.shards), None
        self.shards.parts = []
        self._frozen.let_go()
        if self.snapshot and self.commits < self._registry.commits:
            self._registry.behind = self.snapshot.packed

    def prepare(self) -> LiveState:
        """Do all of a commit that can fail for the user's reasons. The last commit stays whole."""
        commit = CommitId(self._registry.commits + 1, self.token)
        if self._staging.has_ended:
            self._settle()
        self._weights.check()
        held = self._snapshot.packed.blocks if self._snapshot and self._weights.shared else ()
        self._prepared = live = self._capturer.capture(commit, [*held, *self._frozen.live_blocks])
        wanted = self.commits, (staged := self._staging.snapshot) and staged.commits
        self.random = {number: each for number, each in self.random.items() if number in wanted}
        self.random[commit.number] = RandomState.capture()
        if self._weights.have_moved_on:  # There is no way back, whatever the vote brings.
            self.publish()
        return live

    def bytes_to_send(self) -> int:
        """What the prepared commit has for a replica."""
        shards = self._prepared.shards if self._prepared and self.shards.copies else []
        return sum(shard.nbytes for shard in shards if span_of(shard) not in self._frozen.by_span)

    def publish(self, plan: KeepPlan = _AT_ONCE, background: BackgroundGroup | None = None) -> None:
        """Do with the prepared commit what the vote has decided. With shards, a collective."""
        earlier = self._passed[1] if self._passed and plan.pass_over else None
        prepared, self._prepared, self._passed = self._prepared, None, None
        if not prepared:
            if plan.thorough:
                self._frozen.mend()
            return
        if plan.pass_over:
            found = leaves([_without_header(prepared.tree), prepared.shards])
            tensors = {str(n): x for n, (_, x) in enumerate(found) if torch.is_tensor(x)}
            guard = MutationGuard(tensors, counted=prepared.sharded, earlier=earlier)
            self._passed = prepared, guard
        elif prepared.sharded:
            self._stage(prepared, plan, background)
        else:
            self._overwrite(prepared.snapshot, thorough=plan.thorough)
            self.shards.keep_only(prepared.snapshot.shard_commit)
        self._registry.note_commit()

    def finish(self, background: BackgroundGroup) -> None:
        """Once `train` has returned on all ranks, keep its last commit if that still can be."""
        self._settle()
        if self._passed:
            (prepared, guard), self._passed = self._passed, None
            is_there = not guard.changed()
            if self._group.wait_for(background.submit(lambda peers: peers.all_agree(is_there))):
                self._stage(prepared, KeepPlan(in_background=True, thorough=True), background)
            else:
                log.warning(
                    "commit %d was passed over, and train has changed the state since, so the last "
                    "commit that is kept is %d; call state.commit() as the last thing in train",
                    prepared.snapshot.commits,
                    self.commits,
                )

    def keep_step(self, flag: str) -> None:
        """Make the live weights, which have just been stepped, part of the last commit.

        It then has the number of the next, so that a recovery prefers it to the one without them.
        """
        assert self._snapshot
        old, number = self._snapshot, self._registry.commits + 1
        tree = old.packed.tree()
        if not tree[flag]:
            tree[flag], tree[HEADER]["commits"] = True, number
            self.random = {number: self.random[old.commits]}
        packed = with_step(tree, old.packed, self._registry, self._weights.choose())
        self._hold(evolve(old, packed=packed))

    def note_attached(self) -> None:
        self._weights.note_attached()

    def shares(self, block: torch.Tensor) -> bool:
        """Whether this block of the snapshot is no copy, but the memory of the live weights."""
        return self._weights.has(block)

    def frozen_blocks(self, layout: Layout) -> dict[int, torch.Tensor]:
        """By the blocks of a peer's state: this rank's frozen tensors, which may well be equal."""
        return frozen_blocks(layout, self._registry, self._frozen.copies.values())

    def keep(self) -> None:
        """Make the live state the snapshot, as it is, once a load has proved right."""
        self._overwrite(Capturer(self._registry).capture(None).snapshot, thorough=True)
        self._frozen.let_go()
        self._offload.wait()

    def discard(self) -> None:
        self._snapshot = None

    def sums(self, known: Known | None = None) -> Sums | None:
        """The checksums of the snapshot, if there is one."""
        if not (self.snapshot and self._is_whole()):
            return None
        return sums_of(_without_header(self.snapshot.packed.tree()), known)

    def live_sums(self, known: Known | None = None) -> Sums:
        return sums_of(_without_header(self._registry.capture()[0]), known)

    def roll_back(
        self, saved: Sums | None = None, known: Known | None = None, present: Known | None = None
    ) -> Sums:
        """Make the live state the snapshot's again, check that, and return its checksums.

        `saved` and `known` spare it work, if the caller has asked for `sums` already. So
        does `present`, which has checksums of live tensors that have not been written to since.
        """
        if not (snapshot := self.snapshot):
            return {}
        known, present = {} if known is None else known, present or {}
        saved = saved or self.sums(known) or {}
        drop_half_step(self._registry.values)  # The gradients make room for what the load needs.
        self._registry.restore_structure(snapshot.structure)
        sources = dict(enumerate(snapshot.packed.blocks))
        sums = {i: known[span_of(each)] for i, each in sources.items() if span_of(each) in known}

        def is_there(index: int, block: torch.Tensor) -> bool:
            return index in sums and present.get(span_of(block)) == sums[index]

        with self.loading(snapshot.packed.layout, sources, is_there=is_there) as blocks:
            pass
        self._registry.set_pending(snapshot.packed)
        if all(map(loads_plainly, self._registry.values.values())):
            known.update({span_of(blocks[index]): each for index, each in sums.items()})
        elif self._weights.shared:  # The load may have written to that memory.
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
        self,
        layout: Layout,
        known: Mapping[int, torch.Tensor],
        *,
        own: bool = True,
        is_there: Callable[[int, torch.Tensor], bool] = lambda *_: False,
    ) -> Iterator[list[torch.Tensor]]:
        """Load a state into the live objects. The block fills the memory that is not `known`.

        `own` says that this process has been at that commit, and so has its structure.
        `is_there` says that some live memory has the values of the block with that index already.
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
            if not (index in live and is_there(index, live[index])):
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
        kinds = [*map(kind_of, self._copier.writable(blocks))]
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
        if not (writes and self._is_whole()):
            return None
        self._pool.collect()
        shards, released = shards and evolve(shards, held=share), threading.Event()
        self._copier.pin([*snapshot.packed.blocks, *(shards.blocks() if shards else ())], released)
        commit, guard = CommitId(snapshot.commits, self.token), self._weights.pin(released)
        mends = self._frozen.mends

        def check() -> None:
            if guard.changed() or self._frozen.mends != mends:
                raise ValueError("the weights changed while they were being written")

        return Pin(snapshot.packed, commit, shards, self._streams[1], check, released)

    def _overwrite(self, live: Snapshot, *, thorough: bool) -> None:
        """Copy a commit that has no shards into the memory of the last one."""
        reusable = self._snapshot and not self._registry.pending
        old = self._snapshot.packed.blocks if self._snapshot and reusable else []
        blocks = self._copier.allocate(live.packed.blocks, old, thorough=thorough)
        self._snapshot = None
        del old
        self._copier.copy(live.packed.blocks, blocks)
        self._copied = live.commits
        self._hold(evolve(live, packed=evolve(live.packed, blocks=blocks)))

    def _stage(self, live: LiveState, plan: KeepPlan, background: BackgroundGroup | None) -> None:
        self._settle()
        self._drop_if_spoilt()
        self._copied = live.snapshot.commits
        self._staging.begin(live, plan, self._group, background)
        if not plan.goes_on:
            self._settle()

    def _settle(self) -> None:
        """Wait for the replicas of a staged commit, and then keep it, unless a copy was spoilt."""
        if self._staging.snapshot and (kept := self._staging.finish(self._snapshot, self._group)):
            self._hold(kept)

    def _hold(self, snapshot: Snapshot) -> None:
        self._snapshot = snapshot
        self._weights.note_commit(snapshot.commits)
        if self._registry.pending:
            self._registry.set_pending(snapshot.packed)

    def _is_whole(self) -> bool:
        """Wait for the copy from the GPU. That of a staged commit is checked before it is kept."""
        return self._offload.wait() or self._copied != self.commits

    def _drop_if_spoilt(self) -> None:
        if not self._is_whole() and self._snapshot:
            log.warning(
                "an optimizer's state was changed outside its step while commit %d was being "
                "copied from the GPU, so this rank cannot save it or go back to it",
                self.commits,
            )
            if shards := self._snapshot.shard_commit:
                self.shards.sets.pop(shards, None)
            self._snapshot = None


def _without_header(tree: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in tree.items() if name != HEADER}


def _same(one: torch.Tensor, other: torch.Tensor) -> bool:
    return one.data_ptr() == other.data_ptr()
