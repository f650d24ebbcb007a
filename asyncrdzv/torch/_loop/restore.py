"""The start of a round: all ranks come to hold the state that `plan_recovery` chooses."""

import json
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from asyncrdzv._rendezvous import RoundHandle
from asyncrdzv._runtime import bridge, log
from asyncrdzv._runtime.time import Deadline
from asyncrdzv._training.inventory import Checkpoint, CommitId, RankInventory
from asyncrdzv._training.lifecycle import RoundEnd
from asyncrdzv._training.recovery import (
    Fail,
    FinishCheckpoint,
    Holder,
    LoadCheckpoint,
    RecoveryProgress,
    Restore,
    StandAside,
    WaitForHolders,
    WaitForStorage,
    plan_recovery,
)
from asyncrdzv._training.replicas import Checking
from asyncrdzv.errors import ConfigError, StateLostError, StateMismatchError
from asyncrdzv.torch._c10d.collectives import Collectives
from asyncrdzv.torch._checksum import Known, block_checksum, checksum
from asyncrdzv.torch._loop.context import RunContext
from asyncrdzv.torch._loop.loading import finish_checkpoint, together, wait_for_storage
from asyncrdzv.torch._loop.preemption import Preempted
from asyncrdzv.torch._randomness import RandomState, reseed
from asyncrdzv.torch._snapshot.early_sums import EarlySums
from asyncrdzv.torch._snapshot.shards import ShardSet
from asyncrdzv.torch._snapshot.transfer import Send, transfer
from asyncrdzv.torch._state.comparison import Sums, check_load, sums_of
from asyncrdzv.torch._state.registry import HEADER
from asyncrdzv.torch._tensors.packing import Layout, Packed

_LOOK_SECONDS = 0.5
#: How long ranks that may well have the state wait for an answer from the storage.
_STORAGE_SECONDS = 1.0


class NotRestored(NamedTuple):
    """The round does not train, and all ranks know. With an `error`, this rank must leave."""

    end: RoundEnd = RoundEnd.NOT_STARTED
    error: Exception | None = None


class Recovery:
    """The steps that all ranks take together before `train`.

    A rank's snapshot changes only once its live state has proved to be the source's. So a recovery
    that fails at any point can simply be made again.
    """

    def __init__(
        self, round: RoundHandle, group: Collectives, context: RunContext, sums: EarlySums
    ) -> None:
        self._round, self._group, self._context, self._sums = round, group, context, sums
        self._store, self._registry = context.store, context.registry
        self._folder = context.writer.folder if context.writer else None
        #: On rank 0: the checkpoint that it has read, and each rank's random numbers in it.
        self._loaded: tuple[str, list[Any]] = "", []
        #: On rank 0: the checkpoints once it has listed them, or else why it cannot use them.
        self._listed: list[Checkpoint] | None = None
        self._storage_error = ""

    def run(self) -> NotRestored | bool:
        """If the ranks are ready to train, it returns whether all of them vote before a step."""
        context, settings, size = self._context, self._round.settings, len(self._round.roster)
        # As of before this round, whose rank 0 may write the record while others still restore.
        recorded = CommitId(last.commits, last.token) if (last := context.progress.last) else None
        host = settings.nodes_per_host or 1
        is_full = settings.usable(size + host) == size
        progress = RecoveryProgress(recorded, None, host, is_full, may_finish=bool(self._folder))
        ranks = self._gather_inventories()
        refusal = self._check_folders(ranks)
        while not refusal:
            match plan := plan_recovery(ranks, progress):
                case Restore():
                    all_vote = all(each.votes_before_step for each in ranks)
                    return self._restore(plan, ranks) or all_vote
                case LoadCheckpoint(name, given_up):
                    progress = progress._replace(given_up=given_up)
                    refusal, ranks = self._load_checkpoint(name), self._gather_inventories()
                case WaitForHolders(commits):
                    holders = self._look_for_holders(commits, again=progress.holders is not None)
                    if holders is None:
                        return NotRestored()
                    progress = progress._replace(holders=holders)
                case FinishCheckpoint():
                    finish_checkpoint(self._group, context)
                    progress, self._listed = progress._replace(may_finish=False), None
                    ranks = self._gather_inventories()
                case WaitForStorage(reason):
                    refusal, ranks = self._wait_for_storage(reason), self._gather_inventories()
                case StandAside(leavers, nobody_has_state):
                    if nobody_has_state:
                        context.progress.note_empty(self._round)
                    leaves = self._round.rank in leavers
                    return NotRestored(RoundEnd.STAND_ASIDE) if leaves else NotRestored()
                case Fail(reason):
                    return _refused(StateLostError(reason))
        return refusal

    def _gather_inventories(self) -> list[RankInventory]:
        context, folder, store = self._context, self._folder, self._store
        record = context.progress.last
        own = store.inventory()._replace(
            behind=bool(record and record.token > store.token and record.commits > store.commits),
            loaded=self._loaded[0],
            saw_training=context.progress.saw_training(),
            failures=context.retries.counts,
            checking=context.replicas.wanted,
        )
        if folder:
            if self._listed is None and not (self._round.rank or self._storage_error):
                try:
                    self._listed = folder.look(min(_STORAGE_SECONDS, folder.patience))
                except OSError as error:
                    self._storage_error = error.strerror or str(error)
            own = own._replace(folder=folder.path, damaged=sorted(folder.damaged))
            own = own._replace(checkpoints=self._listed or [], storage_error=self._storage_error)
        ranks = [RankInventory.load(each) for each in self._group.gather(own)]
        if folder:
            folder.damaged.update(name for each in ranks for name in each.damaged)
        return ranks

    def _check_folders(self, ranks: Sequence[RankInventory]) -> NotRestored | None:
        """Refuse the ranks that do not see a mark in the folder. Equal paths prove nothing."""
        paths, tokens = [each.folder for each in ranks], [each.token for each in ranks]
        if not any(paths) or (all(paths) and all(tokens)):
            return None
        folder, me, marker = self._folder, self._round.rank, tokens.index(max(tokens))
        seconds = folder.patience / 2 if folder else 0
        seconds = min(seconds, _STORAGE_SECONDS) if any(tokens) else seconds
        if me == marker and folder:
            with folder.probe(seconds) as probe:
                self._group.gather(probe)
                seen = self._group.gather(True)
        else:
            probe = self._group.gather(None)[marker]
            same = bool(folder) == bool(paths[marker])
            # A rank that has trained must stay, even if its mount has gone since.
            lacks = bool(folder and probe and not tokens[me] and folder.lacks(probe, seconds))
            seen = self._group.gather(same and not lacks)
        if all(seen):
            return None
        if seen[me] and any(tokens):  # Before anybody has trained there is no telling who is right.
            return NotRestored()
        odd = seen.index(False) if seen[me] else me
        return _refused(
            ConfigError(
                f"checkpoint_dir is not the same folder on all ranks: {self._name(marker)} has "
                f"{paths[marker]}, and {self._name(odd)} has {paths[odd]}, which does not show the "
                "same files; give every node one folder on a shared file system"
            )
        )

    def _load_checkpoint(self, name: str) -> NotRestored | None:
        """Make a checkpoint rank 0's snapshot. One of another model is refused on all ranks."""
        failure = None
        with together(self._group, self._context) as pulse:
            try:
                if self._round.rank == 0:
                    self._read_checkpoint(name, pulse)
            except ConfigError as error:
                failure = error
        text, mismatch = self._group.gather(
            [str(failure or ""), type(failure) is StateMismatchError]
        )[0]
        kind = StateMismatchError if mismatch else ConfigError
        return _refused(failure or kind(text)) if text else None

    def _read_checkpoint(self, name: str, pulse: Callable[[], None]) -> None:
        assert self._folder
        store, listed, self._listed = self._store, self._listed, None
        try:
            if not (loaded := self._folder.read(name, pulse)):
                return
        except OSError as error:
            self._storage_error = error.strerror or str(error)
            return
        packed, streams = loaded
        saved = sums_of({k: v for k, v in packed.tree().items() if k != HEADER})
        pulse()
        with store.loading(packed.layout, dict(enumerate(packed.blocks)), own=False):
            del loaded, packed
        pulse()
        source = f"the checkpoint {name}"
        check_load(saved, store.live_sums(), self._registry.values, source, may_grow=True)
        pulse()
        store.keep()
        self._loaded, self._listed = (name, streams), listed
        self._note_shards(name)

    def _wait_for_storage(self, reason: str) -> NotRestored | None:
        context, round = self._context, self._round
        failure = "" if round.rank else wait_for_storage(context, reason)
        self._storage_error, preempted = "", context.preemption.requested
        answers = self._group.gather(None if preempted or round.state != "current" else failure)
        if preempted:
            raise Preempted
        if answers[0]:
            return _refused(StateLostError(answers[0]))
        return NotRestored() if None in answers else None

    def _look_for_holders(self, commits: int, *, again: bool) -> list[Holder] | None:
        """The live nodes outside the round, until `join_timeout`. `None` if it has changed."""
        context, round = self._context, self._round
        if again and not context.holders_due:
            context.holders_due = Deadline(context.config.join_timeout)
            log.warning(
                "%s lacks shards of commit %d that a node outside it may hold; waiting for that "
                "node, for up to join_timeout",
                round,
                commits,
            )
        if again:
            bridge.block(round.changed(Deadline(_LOOK_SECONDS)))
        looks = round.rank == 0 and not (context.holders_due and context.holders_due.passed)
        preempted = context.preemption.requested
        found = context.holders.outside(round) if looks else []
        answers = self._group.gather(None if preempted or round.state != "current" else found)
        if preempted:
            raise Preempted
        return None if None in answers else [Holder(*each) for each in answers[0]]

    def _restore(self, plan: Restore, ranks: Sequence[RankInventory]) -> NotRestored | None:
        context, store, me = self._context, self._store, self._round.rank
        context.retries.pool(plan.commits, [each.failures for each in ranks])
        replicas, checking = context.replicas, Checking(min(each.checking for each in ranks))
        known, present = self._sums.take()
        saved = store.sums(known) if me in plan.up_to_date else None
        replicas.begin_round(checking)
        compares = checking and len(plan.up_to_date) > 1
        if compares and replicas.compare(self._round, self._group, saved, in_recovery=True):
            return NotRestored()
        replicas.begin_round(checking)  # Whatever has differed is about to be equal.
        sums = store.roll_back(saved, known, present) if me in plan.up_to_date else None
        replaced = len(ranks) > 1 and self._make_equal(plan, sums, known)
        if isinstance(replaced, NotRestored):
            return replaced
        context.pitfalls.check_objects(self._registry.values, self._round, self._group)
        if replaced:  # After the collectives, so that the others need not wait for this copy.
            store.keep()
        self._note_shards(plan.shards_in)
        store.shards.keep_only(store.inventory().shard_commit)
        if ranks[plan.source].loaded:
            streams = self._group.gather(self._loaded[1])[plan.source]
            random = RandomState.load(streams[me]) if me < len(streams) and streams[me] else None
        else:
            random = store.random.get(plan.commits)
        # At the start of the run, the seeds are the user's.
        is_start = not any(each.token or each.loaded for each in ranks)
        if random:
            random.restore()
        elif not (is_start and ranks[me].commits == plan.commits):
            reseed(plan.commits, self._round.token, me)
        for warning in plan.warnings:
            log.warning("%s: %s", self._round.job, warning)
        log.info("training from commit %d, with the state of rank %d", plan.commits, plan.source)
        context.holders_due = context.storage_due = None
        return None

    def _make_equal(self, plan: Restore, sums: Sums | None, known: Known) -> NotRestored | bool:
        """Give the source's live state to each rank whose own differs, and check the results.

        If all are right, it returns whether this rank is one of those.
        """
        group, me, source = self._group, self._round.rank, plan.source
        live = None if sums is None else self._registry.pack(self._registry.capture()[0])
        digests = group.gather(checksum([sums, live.layout.outline[HEADER]]) if live else None)
        if not (stale := [r for r, digest in enumerate(digests) if digest != digests[source]]):
            return False
        self._transfer(plan, stale, live, known)
        data = bytearray(json.dumps([*_as_text(sums).items()]).encode()) if me == source else None
        data, failure = group.broadcast_bytes(data, source), None
        try:
            if me in stale:
                right = {tuple(path): each for path, each in json.loads(data)}
                own = _as_text(self._store.live_sums())
                check_load(right, own, self._registry.values, self._name(source))
        except StateMismatchError as error:
            failure = error
        for rank in (
            wrong := [r for r, (failed,) in enumerate(group.table(bool(failure))) if failed]
        ):
            log.warning("%s has diverged: its checksum differs, so it leaves", self._name(rank))
        if wrong:
            return _refused(failure) if failure else NotRestored()
        return me in stale

    def _transfer(self, plan: Restore, stale: list[int], live: Packed | None, known: Known) -> None:
        """Send the source's blocks to the `stale` ranks, except those that they have."""
        group, me, source = self._group, self._round.rank, plan.source
        data = group.broadcast_bytes(live.layout.dump() if live and me == source else None, source)
        layout = live.layout if live and me == source else Layout.load(data)
        own = self._store.frozen_blocks(layout) if me in stale else {}
        if me in stale and live and live.layout.views_by_path() == layout.views_by_path():
            own = dict(enumerate(live.blocks))
        offers = group.gather([[index, block_checksum(own[index], known)] for index in own])
        has: list[list[int]] = [[]] * group.world_size
        if any(offers):
            theirs = live.blocks if live and me == source else []
            equal = [
                [i for i, each in offer if theirs and each == block_checksum(theirs[i], known)]
                for offer in offers
            ]
            has = group.gather(equal if me == source else None)[source]
        sets = {rank: set(has[rank]) for rank in stale}
        targets = [tuple(r for r in stale if i not in sets[r]) for i in range(len(layout.sizes))]
        blocks = live.blocks if live else []
        if me not in stale:
            return transfer(group, map(Send, [source] * len(blocks), targets, blocks))
        same = {index: own[index] for index in has[me]}
        with self._store.loading(layout, same, own=live is not None) as blocks:
            return transfer(group, map(Send, [source] * len(blocks), targets, blocks))

    def _note_shards(self, checkpoint: str) -> None:
        """Have a set for the snapshot's shards, with the checkpoint to read them from, if any."""
        if commit := self._store.inventory().shard_commit:
            self._store.shards.sets.setdefault(commit, ShardSet(commit)).checkpoint = checkpoint

    def _name(self, rank: int) -> str:
        return f"rank {rank} ({self._round.roster[rank].node_id!r})"


def _refused(error: Exception) -> NotRestored:
    return NotRestored(RoundEnd.INTERRUPTED, error)


def _as_text(sums: Sums | None) -> Sums:
    return {tuple(map(str, path)): each for path, each in (sums or {}).items()}
