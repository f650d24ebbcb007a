"""Turns a job's keys, as listed and as watched, into the planner's inputs."""

from collections.abc import Callable, Iterable, Mapping
from typing import Literal, NamedTuple, Protocol

from asyncrdzv._protocol.backoff import Backoff
from asyncrdzv._protocol.keys import JobKeys, unescape
from asyncrdzv._protocol.planner import Planner
from asyncrdzv._protocol.records import (
    Changes,
    DamagedError,
    Departure,
    Member,
    Round,
    Settings,
    decode,
    decode_round,
)

Kind = Literal["arrived", "rejoined", "left", "died", "evicted"]


class Entry(Protocol):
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


class View:
    """The job as of one list, and the updates to `members/` and the marks since.

    A damaged member or mark goes to `on_damage` and is skipped, so that it need not stop a job.
    """

    def __init__(
        self,
        keys: JobKeys,
        listed: Mapping[bytes, Entry],
        on_damage: Callable[[DamagedError], None],
        known: Iterable[Member] = (),
        backoff: Backoff | None = None,
    ) -> None:
        """`known` describes nodes that may have gone before the list."""
        self._keys = keys
        self._on_damage = on_damage
        self._holders: dict[bytes, Member] = {}
        self._marks: dict[int, Departure] = {}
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
        for node_id, registration, *_ in planner.round.roster:
            if registration not in planner.members:
                self._depart(described.get(registration, Member(node_id, registration)))
        self._marks.clear()

    def adopt(self, round: Round, token: int) -> None:
        self.planner.adopt(round, Changes(token))

    def note_changes(self, changes: Changes) -> None:
        if changes.token == self.planner.token:
            self.planner.announced(changes)

    def put(self, entry: Entry) -> list[Move]:
        keys = self._keys
        try:
            if entry.key.startswith(keys.members):
                return self._put_member(entry)
            if entry.key.startswith((keys.leavers, keys.evictions)):
                mark = decode(Departure.load, entry.key, entry.value)
                self._marks[mark.registration] = mark
        except DamagedError as error:
            self._on_damage(error)
        return []

    def delete(self, key: bytes) -> list[Move]:
        self.written.pop(key, None)
        member = self._holders.pop(key, None)
        return [self._depart(member)] if member else []

    def _put_member(self, entry: Entry) -> list[Move]:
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
            self.planner.replace(holder, member)
            return [Move("evicted", holder), Move("arrived", member)]
        self.planner.put(member)
        return [Move("rejoined" if holder else "arrived", member)]

    def _depart(self, member: Member) -> Move:
        mark = self._marks.pop(member.registration, None)
        kind: Literal["died", "left", "evicted"]
        kind = "died" if mark is None else "left" if mark.how == "left" else "evicted"
        self.planner.gone(
            member, kind, in_good_order=bool(mark and mark.token == self.planner.token)
        )
        return Move(kind, member)
