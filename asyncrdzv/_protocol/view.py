"""Turns a job's keys, as listed and as watched, into the planner's inputs."""

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal, NamedTuple, Protocol

from asyncrdzv._protocol.backoff import Backoff
from asyncrdzv._protocol.history import MOST_ENDINGS, Ending, ExitReason
from asyncrdzv._protocol.keys import JobKeys, unescape
from asyncrdzv._protocol.planner import Planner
from asyncrdzv._protocol.records import (
    Changes,
    DamagedError,
    Departure,
    Member,
    RosterEntry,
    Round,
    Settings,
    decode,
    decode_round,
)

Kind = Literal["arrived", "rejoined", "left", "died", "evicted"]


class StoredKey(Protocol):
    """A key as etcd gives it."""

    key: bytes
    value: bytes
    lease: int
    create_revision: int
    mod_revision: int


class Move(NamedTuple):
    """What an update meant for one node."""

    kind: Kind
    member: Member


class MemberView:
    """The job as of one list, and the updates to `members/` and the marks since.

    A damaged member or mark goes to `on_damage` and is skipped, so that it need not stop a job.
    """

    def __init__(
        self,
        keys: JobKeys,
        listed: Mapping[bytes, StoredKey],
        on_damage: Callable[[DamagedError], None],
        known: Iterable[Member] = (),
        backoff: Backoff | None = None,
    ) -> None:
        """`known` describes nodes that may have gone before the list."""
        self._keys = keys
        self._on_damage = on_damage
        self._holders: dict[bytes, Member] = {}
        self._marks: dict[int, Departure] = {}
        self._exit_reasons: dict[int, ExitReason] = {}
        #: The ranks that have gone from this round, each with what its mark or its lease says.
        self._departed: list[tuple[Member, str]] = []
        #: The revision at which each member's key was last written.
        self.written: dict[bytes, int] = {}
        run = listed[keys.run]
        self.planner = planner = Planner(decode(Settings.load, run.key, run.value), backoff)
        planner.finished = keys.finished in listed
        if round := listed.get(keys.round):
            self.adopt(decode_round(round.key, round.value), round.mod_revision)
        if change := listed.get(keys.change):
            changes = decode(Changes.load, change.key, change.value)
            planner.changes = changes if changes.token == planner.token else planner.changes
        for entry in listed.values():
            self.put(entry)
        described = {member.registration: member for member in known}
        # A roster names no hosts, but nodes with the same address are on the same one.
        hosts = {_address(each): each.host for each in (*planner.members.values(), *known)}
        for line in planner.round.roster:
            if line.registration not in planner.members:
                host = hosts.get(_address(line), _address(line)) if line.lifeline else ""
                nameless = Member(line.node_id, line.registration, host)
                self._depart(described.get(line.registration, nameless))
        self._marks.clear()

    def adopt(self, round: Round, token: int) -> None:
        self.planner.adopt(round, Changes(token))
        self._exit_reasons.clear()
        self._departed.clear()

    def endings(self, changes: Changes) -> tuple[Ending, ...]:
        """Why the round ends, for the history: the first few reasons."""
        planner, found = self.planner, []
        for member, fate in self._departed:
            found.append(
                _ending(member, _explain(fate, self._exit_reasons.get(member.registration)))
            )
        for registration, exit_reason in self._exit_reasons.items():
            if registration in planner.rejoined and exit_reason.reason != "hung":
                found.append(_ending(planner.rejoined[registration], exit_reason))
        for cause in changes.causes:
            if cause.reason == "arrived":
                found += (_ending(member, ExitReason("arrived")) for member, _ in cause.nodes)
            elif cause.reason == "resized":
                found.append(Ending("resized"))
        if planner.finished:
            found = [Ending("finished"), *(each for each in found if each.reason != "left")]
        if not found and (first := next(iter(planner.rejoined.values()), None)):
            found.append(_ending(first, ExitReason("rejoined")))
        # One for each host comes first, so that a host with many nodes crowds out no other.
        firsts = {(each.host, each.reason): each for each in reversed(found)}
        found.sort(key=lambda each: firsts[each.host, each.reason] is not each)
        return tuple(found[:MOST_ENDINGS])

    def note_changes(self, changes: Changes) -> None:
        if changes.token == self.planner.token:
            self.planner.announced(changes)

    def put(self, entry: StoredKey) -> list[Move]:
        keys = self._keys
        try:
            if entry.key.startswith(keys.members):
                return self._put_member(entry)
            if entry.key.startswith((keys.leavers, keys.evictions)):
                mark = decode(Departure.load, entry.key, entry.value)
                self._marks[mark.registration] = mark
            elif entry.key.startswith(keys.exit_reasons):
                load = functools.partial(
                    _load_exit_reasons, entry.key.removeprefix(keys.exit_reasons)
                )
                self._exit_reasons.update(decode(load, entry.key, entry.value))
        except DamagedError as error:
            self._on_damage(error)
        return []

    def delete(self, key: bytes) -> list[Move]:
        self.written.pop(key, None)
        member = self._holders.pop(key, None)
        return [self._depart(member)] if member else []

    def _put_member(self, entry: StoredKey) -> list[Move]:
        try:
            member = decode(Member.load, entry.key, entry.value)
        except DamagedError as error:
            if entry.lease not in self.planner.round.ranks:
                raise
            # It may still be at work in the round, so it must not pass for gone.
            self._on_damage(error)
            member = Member(unescape(entry.key.removeprefix(self._keys.members)), entry.lease)
        self.written[entry.key] = entry.mod_revision
        holder, self._holders[entry.key] = self._holders.get(entry.key), member
        if holder and holder.registration != member.registration:
            self._marks.pop(holder.registration, None)
            if holder.registration in self.planner.round.ranks:
                self._departed.append((holder, "died"))  # Or it would not have been started again.
            self.planner.replace(holder, member)
            return [Move("evicted", holder), Move("arrived", member)]
        self.planner.put(member)
        return [Move("rejoined" if holder else "arrived", member)]

    def _depart(self, member: Member) -> Move:
        mark = self._marks.pop(member.registration, None)
        kind: Literal["died", "left", "evicted"]
        kind = "died" if mark is None else "left" if mark.how == "left" else "evicted"
        if member.registration in self.planner.round.ranks:
            self._departed.append((member, "hung" if mark and mark.how == "straggled" else kind))
        self.planner.gone(
            member, kind, in_good_order=bool(mark and mark.token == self.planner.token)
        )
        return Move(kind, member)


def _address(node: Member | RosterEntry) -> str:
    return node.lifeline.rpartition(":")[0]


def _load_exit_reasons(registration: bytes, fields: Any) -> dict[int, ExitReason]:
    return {int(registration, 16): ExitReason.load(fields)}


def _explain(fate: str, exit_reason: ExitReason | None) -> ExitReason:
    """Why a rank has gone, given what its mark or its lease says."""
    if exit_reason is None or fate == "evicted":
        return ExitReason(fate)
    if (exit_reason.reason == "hung") == (fate == "hung"):
        return exit_reason
    # It may have woken up and gone for another reason, or an operator may have killed it.
    if exit_reason.reason == "hung" and fate == "died":
        return ExitReason(fate, f"before that, it was found hung:\n{exit_reason.detail}")
    return ExitReason(fate)


def _ending(member: Member, exit_reason: ExitReason) -> Ending:
    return Ending(exit_reason.reason, member.node_id, member.host, exit_reason.detail)
