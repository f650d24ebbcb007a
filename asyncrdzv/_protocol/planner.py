"""The coordinator's decisions. Events and expired timers go in, one action at a time comes out.

Nothing here is remembered that a new coordinator could not list from etcd, timers apart. Each
event costs O(1); only building an action looks at all members. With `nodes_per_host`, an event
looks at its host, and a decision at all newcomers for as long as some are held back.
"""

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Literal

from attrs import evolve, frozen

from asyncrdzv._protocol import ranks
from asyncrdzv._protocol.backoff import Backoff, HostTimer
from asyncrdzv._protocol.hosts import Hosts
from asyncrdzv._protocol.records import (
    LOSSES,
    Cause,
    Changes,
    Member,
    Reason,
    Round,
    Settings,
    State,
    advances,
)

Timer = Literal["last_call", "straggler"] | HostTimer

#: Every member receives a cause, so it names only the first few nodes.
_NAMED = 8


@frozen
class Commit:
    """Write the next round."""

    round: Round


@frozen
class Announce:
    """Tell the members what has happened to their round."""

    changes: Changes


@frozen
class LeaveOut:
    """Go on without members that have not rejoined in time."""

    stragglers: tuple[Member, ...]


Action = Commit | Announce | LeaveOut


class Planner:
    """What the coordinator knows of a run. `decide` changes nothing, so it can be asked again."""

    def __init__(self, settings: Settings, backoff: Backoff | None = None) -> None:
        self.settings = settings
        self._backoff = backoff or Backoff()
        self.round = Round(0, ())
        self.changes = Changes(0)
        self.finished = False
        #: Every live registration. Each is also in exactly one of the three groups below.
        self.members: dict[int, Member] = {}
        #: On the roster, and still at work in the round.
        self.running: dict[int, Member] = {}
        #: On the roster, and waiting for the next round.
        self.rejoined: dict[int, Member] = {}
        #: Not on the roster.
        self.newcomers: dict[int, Member] = {}
        self._newcomers_by_host: Counter[str] = Counter()
        #: All members again, if only whole hosts take part.
        self.hosts = Hosts(settings.nodes_per_host) if settings.nodes_per_host else None
        self._unannounced: dict[State, tuple[Reason, list[Member]]] = {}
        #: The first few ranks of this round that died or were evicted.
        self._lost: list[Cause] = []
        self._rises = 0
        self._straggler_waits = 0
        self._expired: dict[Timer, int] = {}

    @property
    def token(self) -> int:
        return self.changes.token

    @property
    def least(self) -> int:
        """How many nodes the next round needs."""
        first_round = 0 if self.round.number else self.settings.first_round
        return max(self.settings.min_nodes, self.settings.usable(first_round))

    # Inputs

    def adopt(self, round: Round, changes: Changes) -> None:
        """Take `round` as the present one: a commit has succeeded, or a list has shown it."""
        if self.round.number:
            entered = (each for each in self.newcomers.values() if each.registration in round.ranks)
            self._backoff.put_on_trial(entered if self.rejoined else ())
        self.round, self.changes = round, changes
        self._unannounced.clear()
        self._lost.clear()
        self.running, self.rejoined, self.newcomers = {}, {}, {}
        self._newcomers_by_host.clear()
        for member in self.members.values():
            self._add_to_group(member)
        self._straggler_waits += 1

    def announced(self, changes: Changes) -> None:
        if not self.changes.causes and changes.causes and changes.causes[0].reason == "arrived":
            self._backoff.put_on_trial(self._eligible(self._backoff.held))
        self.changes = changes

    def put(self, member: Member) -> None:
        """A node has registered, or has given up its round."""
        count, waiting = len(self.members), self._half_waits()
        self._remove(member.registration)
        self.members[member.registration] = member
        if self.hosts:
            self.hosts.add(member)
        self._add_to_group(member)
        if len(self.members) > count:
            self._rises += 1
        if member.registration in self.rejoined:
            self._note("broken", "rejoined", member)
        self._straggler_waits += self._half_waits() and not waiting

    def replace(self, old: Member, new: Member) -> None:
        """One registration has taken another's id, so the count has not risen."""
        rises = self._rises
        self.gone(old, "evicted")
        self.put(new)
        self._rises = rises

    def gone(self, member: Member, reason: Reason, *, in_good_order: bool = False) -> None:
        waiting = self._half_waits()
        self._remove(member.registration)
        if reason in LOSSES:
            self._backoff.lose(member.registration)
        if member.registration in self.round.ranks:
            self._note("outdated" if in_good_order else "broken", reason, member)
            if reason in LOSSES and len(self._lost) < _NAMED:
                self._lost.append(self._cause("broken", reason, [member]))
        self._straggler_waits += self._half_waits() and not waiting

    def expire(self, timer: Timer, generation: int) -> None:
        if isinstance(timer, HostTimer):
            self._backoff.expire(timer)
        else:
            self._expired[timer] = generation

    # Outputs

    def timers(self) -> dict[Timer, int]:
        """The timers that should be running. One starts over when its generation changes."""
        wanted: dict[Timer, int] = {"last_call": self._rises}
        if self._half_waits():
            wanted["straggler"] = self._straggler_waits
        wanted.update(self._backoff.timers.items())
        return {name: each for name, each in wanted.items() if self._expired.get(name) != each}

    def decide(self) -> Action | None:
        held = self._held_back()
        size = self._size_without(held)
        gathered = size == self.settings.max_nodes or "last_call" not in self.timers()
        open_ = not self.finished
        ready = not self.running and size >= self.least
        if open_ and ready and (self.rejoined or gathered):
            return Commit(self._next_round(size, held))
        if causes := self._new_causes():
            return Announce(evolve(self.changes, causes=self.changes.causes + causes))
        # While a member still works, this can wait for the next round's record, and costs no write.
        if not self.running and (lost := self._unnamed_losses()):
            return Announce(evolve(self.changes, lost=self.changes.lost + lost))
        undisturbed = open_ and self.running and self.changes.state == "current"
        if undisturbed and (surplus := self.round.roster[self.settings.max_nodes :]):
            members = (self.members[entry.registration] for entry in surplus)
            return Announce(Changes(self.token, (self._cause("outdated", "resized", members),)))
        # A round goes on below a minimum that was raised, until one of that size can form.
        if undisturbed and gathered and size > len(self.round.roster) and size >= self.least:
            cause = self._cause("outdated", "arrived", self._eligible(held))
            return Announce(Changes(self.token, (cause,)))
        if open_ and self._half_waits() and "straggler" not in self.timers():
            return LeaveOut(tuple(self.running.values()))
        return None

    def _held_back(self) -> set[str]:
        """The hosts whose newcomers must wait: none, if the job cannot go on without them."""
        held = self._backoff.held
        return held if self._size_without(held) >= self.settings.min_nodes else set()

    def _size_without(self, held: set[str]) -> int:
        """The largest world that can form without the newcomers of these hosts."""
        settings = self.settings
        if self._must_keep_size():
            settings = evolve(settings, max_nodes=len(self.round.roster))
        if self.hosts:
            return settings.usable(self.hosts.count(self._barred(held)) * self.hosts.size)
        barred = sum(self._newcomers_by_host[host] for host in held)
        return settings.usable(len(self.members) - barred)

    def _must_keep_size(self) -> bool:
        """Whether a lowered maximum must wait for a commit, at which shards are handed on."""
        if self.running or len(self.rejoined) <= self.settings.max_nodes:
            return False
        surplus = sorted(self.rejoined, key=self.round.ranks.__getitem__)[self.settings.max_nodes :]
        return any(self.rejoined[each].keeps_place for each in surplus)

    def _barred(self, held: set[str]) -> list[Member]:
        return [member for member in self.newcomers.values() if member.host in held] if held else []

    def _eligible(self, held: set[str]) -> Iterator[Member]:
        for member in self.newcomers.values():
            fits = not self.hosts or member.host_identity in self.hosts.whole
            if fits and member.host not in held:
                yield member

    def _add_to_group(self, member: Member) -> None:
        if member.registration not in self.round.ranks:
            self.newcomers[member.registration] = member
            self._newcomers_by_host[member.host] += 1
        elif member.gave_up >= self.token:
            self.rejoined[member.registration] = member
        else:
            self.running[member.registration] = member

    def _remove(self, registration: int) -> None:
        if self.hosts and registration in self.members:
            self.hosts.remove(self.members[registration])
        if newcomer := self.newcomers.get(registration):
            self._newcomers_by_host[newcomer.host] -= 1
        for group in (self.members, self.running, self.rejoined, self.newcomers):
            group.pop(registration, None)

    def _half_waits(self) -> bool:
        """Whether at least half of the roster's live members wait for the rest."""
        return 0 < len(self.running) <= len(self.rejoined)

    def _note(self, state: State, reason: Reason, member: Member) -> None:
        first, members = self._unannounced.setdefault(state, (reason, []))
        if first == "rejoined" and reason != first:
            # A survivor can notice a death, and rejoin, before etcd does. The death is the cause.
            self._unannounced[state] = (reason, [member])
        elif first == reason and len(members) < _NAMED:
            members.append(member)

    def _new_causes(self) -> tuple[Cause, ...]:
        causes, reached = [], self.changes.state
        for state, (reason, members) in self._unannounced.items():
            if advances(reached, state):
                causes.append(self._cause(state, reason, members))
                reached = state
        return tuple(causes)

    def _unnamed_losses(self) -> tuple[Cause, ...]:
        told = (each for each in self.changes.causes + self.changes.lost if each.reason in LOSSES)
        named = {rank for cause in told for _, rank in cause.nodes}
        return tuple(each for each in self._lost if each.nodes[0][1] not in named)

    def _cause(self, state: State, reason: Reason, members: Iterable[Member]) -> Cause:
        named = itertools.islice(members, _NAMED)
        return Cause(state, reason, tuple((m, self.round.ranks.get(m.registration)) for m in named))

    def _next_round(self, size: int, held: set[str]) -> Round:
        if self.hosts:
            roster = self.hosts.roster(self.round, self._barred(held), size)
        else:
            survivors = {self.round.ranks[each]: member for each, member in self.rejoined.items()}
            roster = ranks.assign(survivors, self._eligible(held), size)
        roster = ranks.by_node_rank(roster, self.settings.nodes_per_host or 1)
        entries = tuple(member.roster_entry for member in roster)
        lost, small_leases = self._unnamed_losses(), all(each.small_leases for each in roster)
        settings, number = self.settings, self.round.number + 1
        range = (settings.min_nodes, settings.max_nodes) if settings.resized else None
        return Round(number, entries, roster[0].master, lost, small_leases, range=range)
