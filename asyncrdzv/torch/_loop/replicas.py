"""Comparing the ranks' states, a little at each commit, and in full when those differ."""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from asyncrdzv._rendezvous import NodeHandle, RoundHandle
from asyncrdzv._rendezvous.progress import note_divergence
from asyncrdzv._runtime import log
from asyncrdzv._training.inventory import CommitId
from asyncrdzv._training.replicas import Checking, Difference, Digests, find_differences
from asyncrdzv.errors import StateMismatchError
from asyncrdzv.torch._c10d.collectives import Collectives
from asyncrdzv.torch._checksum import checksum
from asyncrdzv.torch._snapshot.capture import LiveState
from asyncrdzv.torch._snapshot.shards import Part
from asyncrdzv.torch._snapshot.store import SnapshotStore
from asyncrdzv.torch._state.comparison import Sums, name_of
from asyncrdzv.torch._state.registry import HEADER, StateRegistry
from asyncrdzv.torch._state.roles import Role, Roles
from asyncrdzv.torch._state.windows import as_number, fingerprint

_NO_MAJORITY = (
    "%s differs between the ranks at commit %d, and no majority says which is right. Training "
    "goes on, and after a regroup all take the lowest rank's. Unless that is by design, as in "
    "local SGD, check that the gradients are averaged (is the model in DDP, and called through "
    "it?), that all ranks take the same steps at the same rate, and that their hardware is "
    "alike and sound. check_replicas=False turns this check off."
)
_NOT_TRAINED = (
    "%s differs between the ranks at commit %d, such as on %s. After a regroup all take the lowest "
    "rank's, and the rest is lost. If one rank computes it, as in an evaluation, broadcast it "
    "before the commit; if it is each rank's own, keep it out of the state. If nothing should have "
    "changed it, replace that node, and check its hardware."
)


class _Made(NamedTuple):
    """What is to be compared of a commit that this rank has made itself."""

    roles: Roles
    #: Its part of the shards, if another rank has the same.
    part: int | None


class ReplicaChecker:
    """One rank's side of the comparisons, through all rounds."""

    def __init__(
        self, node: NodeHandle, registry: StateRegistry, store: SnapshotStore, *, enabled: bool
    ) -> None:
        self._node, self._registry, self._store = node, registry, store
        #: What this rank asks for, and what its round has agreed on.
        self.wanted = self._checking = Checking.ALL if enabled else Checking.NOTHING
        #: Some rank has discarded its state, and has yet to get the majority's.
        self.repairing = False
        #: This rank has diverged twice, and must leave.
        self.failure: StateMismatchError | None = None
        self._made: dict[CommitId, _Made] = {}
        self._roles: Roles | None = None
        #: The values that are known to differ in this round, and all that a warning has named.
        self._differing: set[str] = set()
        self._warned: set[str] = set()
        self._has_diverged = False

    def begin_round(self, agreed: Checking) -> None:
        if agreed is Checking.OTHER_ONLY:  # Newcomers remember it too.
            self.wanted = agreed
        self._checking, self._differing, self.repairing = min(agreed, self.wanted), set(), False

    def fingerprints(self, live: LiveState, rank: int) -> Digests:
        """Those of the commit that is being made, from its live tensors."""
        if not self._checking:
            return Digests()
        packed, sharded, parts = live.snapshot.packed, live.sharded, self._store.shards.parts
        commit, tree = live.snapshot.commits, {k: v for k, v in live.tree.items() if k != HEADER}
        since = range(self._store.commits, commit)
        self._made = {each: made for each, made in self._made.items() if each.number in since}
        if live.has_new_form or not self._roles:
            self._roles = Roles(self._registry.everything, tree, packed)
        part = parts[rank] if sharded and parts.count(parts[rank]) > 1 else None
        self._made[CommitId(commit, self._store.token)] = _Made(self._roles, part)
        found: dict[Role, list[Any]] = {"trained": [], "other": []}
        for name, role, leaf in self._roles.parts(tree, packed):
            if self._counts(name, role):
                found[role].append(leaf)
        trained, other = found.values()
        compares_shards = part is not None and self._checking is Checking.ALL
        by_key = dict(zip(sharded, live.shards, strict=True)) if compares_shards else {}
        shards = [by_key[key] for key in sorted(by_key)]
        sums = (fingerprint(leaves, commit) for leaves in (trained, shards, other))
        return Digests(*sums, part=-1 if part is None else part)  # type: ignore[misc]

    def compare(
        self,
        round: RoundHandle,
        group: Collectives,
        saved: Sums | None,
        *,
        expected: bool = False,
        in_recovery: bool = False,
    ) -> bool:
        """Compare all of the last commit. True if a rank is outvoted, so that all must regroup.

        Args:
            round: The present round.
            group: Its ranks, which all make this call.
            saved: The checksums of this rank's snapshot, if that takes part.
            expected: The fingerprints have differed.
            in_recovery: All ranks are about to take one rank's state, majority or not.
        """
        commit = CommitId(self._store.commits, self._store.token)
        # A snapshot that the rank has not made itself was found equal when it arrived.
        made = self._made.get(commit) if saved is not None else None
        sums = self._sums_by_kind(saved, made) if saved and made else {}
        part = made.part if made and made.part is not None else -1
        own = Digests(**{kind: as_number(each) for kind, each in sums.items()}, part=part)
        answers = group.gather([commit, own] if sums else None)
        newest = max((answer[0] for answer in answers if answer), default=None)
        voters = {
            r: Digests(*each[1]) for r, each in enumerate(answers) if each and each[0] == newest
        }
        differences = find_differences(voters)
        if expected and not differences:  # Other kinds of device give other fingerprints.
            self._checking = Checking.NOTHING
        self.repairing = any(each.outvoted for each in differences)
        for difference in differences:
            names = self._name_values(difference, sums.get(difference.kind, {}), group)
            if difference.kind == "shards" and (difference.outvoted or in_recovery):
                self._drop_other_copies(voters[difference.reference])
            self._report(difference, names, round, newest[0] if newest else 0, len(voters))
        return self.repairing

    @property
    def is_on(self) -> bool:
        return bool(self._checking)

    def _counts(self, name: str, role: Role) -> bool:
        return name not in self._differing if role == "other" else self._checking is Checking.ALL

    def _sums_by_kind(self, saved: Sums, made: _Made) -> dict[str, dict[str, str]]:
        """By kind, and then by the JSON of a path."""
        sums: dict[str, dict[str, str]] = {"trained": {}, "shards": {}, "other": {}}
        for path, each in saved.items():
            if (role := made.roles.of(path)) and self._counts(path[0], role):
                sums[role][json.dumps([*map(str, path)])] = each
        held = self._held_parts()
        if made.part in held and self._checking is Checking.ALL:
            sums["shards"] = _shard_sums(held[made.part])
        return sums

    def _held_parts(self) -> dict[int, Part]:
        commit = self._store.inventory().shard_commit
        return self._store.shards.sets[commit].held if commit in self._store.shards.sets else {}

    def _drop_other_copies(self, right: Digests) -> None:
        """Keep no copy of a part that differs from the right one."""
        for shards in self._store.shards.sets.values():
            part = shards.held.get(right.part)
            if part and as_number(_shard_sums(part)) != right.shards:
                del shards.held[right.part]

    def _name_values(
        self, difference: Difference, own: Mapping[str, str], group: Collectives
    ) -> dict[int, tuple[str, list[list[str]]]]:
        """For each rank that differs: its host, and the first such path in each value."""
        data = bytearray(json.dumps(own).encode()) if group.rank == difference.reference else None
        right = json.loads(group.broadcast_bytes(data, difference.reference))
        wrong = [json.loads(key) for key in {**right, **own} if own.get(key) != right.get(key)]
        firsts = [*{path[0]: path for path in reversed(wrong)}.values()][::-1]
        differs = group.rank in difference.ranks
        answers = group.gather([self._node.config.host, firsts] if differs else None)
        return {rank: answers[rank] for rank in difference.ranks}

    def _report(
        self,
        difference: Difference,
        names: Mapping[int, tuple[str, list[list[str]]]],
        round: RoundHandle,
        commit: int,
        voters: int,
    ) -> None:
        if difference.outvoted:
            for rank, (host, (first, *_)) in names.items():
                detail = f"{name_of(tuple(first))} differs from the majority's at commit {commit}"
                node = round.roster[rank].node_id
                log.warning("rank %d (%r) on %s has diverged: %s", rank, node, host, detail)
                if rank == round.rank:
                    self._give_way(round, detail)
        elif difference.kind == "other":
            for rank, (host, paths) in names.items():
                for path in paths:
                    self._differing.add(path[0])
                    where = f"rank {rank} ({host})"
                    self._warn_once(path[0], _NOT_TRAINED, name_of(tuple(path)), commit, where)
        else:
            _, (first, *_) = names[difference.ranks[0]]
            self._warn_once("", _NO_MAJORITY, name_of(tuple(first)), commit)
            self._checking = min(self._checking, Checking.OTHER_ONLY)
            if difference.kind == "trained" and voters > 2:  # No accident: never outvote a rank.
                self.wanted = self._checking

    def _give_way(self, round: RoundHandle, detail: str) -> None:
        """Hold no commit, so that the next recovery sends the majority's."""
        if self._store.snapshot is None:  # It differs in two kinds at once.
            return
        self._store.discard()
        note_divergence(self._node, round, detail)
        if self._has_diverged:
            self.failure = StateMismatchError(
                f"this rank has diverged for the second time, so it leaves: {detail}. Check this "
                "host's hardware, and that its GPUs and libraries are like the others'. If only "
                "this rank is meant to differ, pass check_replicas=False"
            )
        self._has_diverged = True

    def _warn_once(self, key: str, *message: Any) -> None:
        if key not in self._warned:
            self._warned.add(key)
            log.warning(*message)


def _shard_sums(part: Part) -> dict[str, str]:
    return {json.dumps(key.split(".")): checksum(part.shard(key)) for key in part.index}
