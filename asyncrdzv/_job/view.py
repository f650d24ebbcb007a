"""What an observer knows of a job, kept up to date one key at a time."""

import bisect
import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

from asyncrdzv._etcd import KeyValue
from asyncrdzv._job.reports import batch_in
from asyncrdzv._job.status import EventKind, Status
from asyncrdzv._protocol.history import load_ending
from asyncrdzv._protocol.records import (
    Changes,
    DamagedError,
    Member,
    Settings,
    decode,
    decode_round,
)
from asyncrdzv._protocol.stalls import Finding
from asyncrdzv._protocol.view import MemberView
from asyncrdzv._rendezvous.job_handle import JobHandle, Listed
from asyncrdzv._rendezvous.reports import Node, Stall, change_of, node_of, stall_of
from asyncrdzv._runtime import log

T = TypeVar("T")


class _NodeList:
    """One list of a `Status`, always in order. Successive statuses share it until it changes."""

    def __init__(self, nodes: Iterable[tuple[int, Node]] = ()) -> None:
        """`nodes` come with their registrations."""
        self._by_registration = dict(nodes)
        self._ordered = sorted(self._by_registration.values(), key=_order)
        self._frozen: tuple[Node, ...] | None = None

    @property
    def frozen(self) -> tuple[Node, ...]:
        if self._frozen is None:
            self._frozen = tuple(self._ordered)
        return self._frozen

    def update(self, registration: int, node: Node | None) -> None:
        """Add, replace or remove one node."""
        if (old := self._by_registration.get(registration)) == node:
            return
        self._frozen = None
        if old:
            del self._by_registration[registration]
            del self._ordered[bisect.bisect_left(self._ordered, _order(old), key=_order)]
        if node:
            self._by_registration[registration] = node
            bisect.insort(self._ordered, node, key=_order)


def _order(node: Node) -> tuple[int, str, str]:
    return node.rank or 0, node.host, node.node_id


class JobView:
    """A job as of a list and the updates since. An update for one node looks at no other."""

    def __init__(self, job: JobHandle, listed: Listed) -> None:
        self._job = job
        self._coordinator = _node_id(listed.get(job.keys.coordinator))
        self._finding = _record(Finding.load, listed.get(job.keys.stall_finding))
        self._diverged = _record(load_ending, listed.get(job.keys.diverged))
        self._lingers = job.keys.linger in listed
        self._reports = batch_in(listed.get(job.keys.reports))
        self._view = self._view_of(listed) if job.keys.run in listed else None
        #: Ranks of this round as they were last seen, to describe them once they have gone.
        self._last_seen: dict[int, Member] = {}
        self._sort_nodes()

    def apply(self, kv: KeyValue, deleted: bool) -> Iterator[tuple[EventKind, Node | None]]:
        keys, view = self._job.keys, self._view
        if kv.key == keys.coordinator:
            self._coordinator = None if deleted else _node_id(kv)
        elif kv.key == keys.stall_finding:
            shown, self._finding = self._stall(), None if deleted else _record(Finding.load, kv)
            if shown or self._stall():
                yield "stalled", None
        elif kv.key == keys.diverged:
            self._diverged = None if deleted else _record(load_ending, kv)
        elif kv.key == keys.linger:
            self._lingers = not deleted
        elif kv.key == keys.reports:
            self._reports = None if deleted else batch_in(kv)
        elif kv.key == keys.run:
            if deleted or view is None:
                self._view = None if deleted else self._view_of({kv.key: kv})
                self._sort_nodes()
                yield "ended" if deleted else "started", None
            elif (settings := decode(Settings.load, kv.key, kv.value)) != view.planner.settings:
                view.planner.settings = settings
                yield "resized", None
        elif view is None or (deleted and kv.key.startswith(keys.control)):
            return
        elif kv.key == keys.round:
            view.adopt(decode_round(kv.key, kv.value), kv.mod_revision)
            self._last_seen.clear()
            self._sort_nodes()
            yield "round", None
        elif kv.key == keys.change:
            before = view.planner.changes.state
            view.note_changes(decode(Changes.load, kv.key, kv.value))
            self._sort_nodes()
            if view.planner.changes.state != before:
                yield "changed", None
        elif kv.key == keys.finished:
            view.planner.finished = True
            yield "finished", None
        else:
            for kind, member in view.delete(kv.key) if deleted else view.put(kv):
                yield kind, self._move(view, member)

    def status(self) -> Status:
        run_id = self._job.run_id
        if self._view is None:
            return Status(run_id=run_id, state="finished" if self._lingers else "absent")
        planner = self._view.planner
        round, causes, settings = planner.round, planner.changes.causes, planner.settings
        state = planner.changes.state
        assert state != "over"
        regrouping = not planner.finished and (state != "current" or planner.rejoined)
        stranded = planner.hosts.stranded() if planner.hosts else []
        incomplete = (node_of(member, round.ranks.get(member.registration)) for member in stranded)
        return Status(
            run_id=run_id,
            state=(
                "finished" if planner.finished
                else "abandoned" if not planner.members
                else state if round.number
                else "forming"
            ),
            round=round.number,
            fencing_token=planner.token,
            world_size=len(round.roster),
            min_nodes=settings.min_nodes,
            max_nodes=settings.max_nodes,
            node_unit=settings.node_unit,
            nodes_per_host=settings.nodes_per_host,
            nodes=self._members.frozen,
            gone=self._gone.frozen,
            spares=self._spares.frozen,
            waiting_for=self._working.frozen if regrouping else (),
            incomplete=tuple(sorted(incomplete, key=_order)),
            coordinator=self._coordinator,
            change=change_of(causes[0]) if causes else None,
            stall=self._stall(),
            diverged=self._diverged,
            report=self._reports.reports[-1] if self._reports else None,
            round_began=round.origin.began if round.origin else None,
            last_change=round.origin.after if round.origin else None,
        )  # fmt: skip

    def _stall(self) -> Stall | None:
        """For as long as one of its nodes is still in the round."""
        finding, planner = self._finding, self._view and self._view.planner
        if not (finding and planner and finding.token == planner.token):
            return None
        roster = planner.round.roster
        there = {rank for rank, *_ in finding.ranks if rank < len(roster)}
        if not any(roster[rank].registration in planner.running for rank in there):
            return None
        return stall_of(finding, planner.round, planner.members)

    def _view_of(self, listed: Listed) -> MemberView:
        return MemberView(
            self._job.keys, listed, lambda damage: log.warning("skipping a key: %s", damage)
        )

    def _move(self, view: MemberView, member: Member) -> Node:
        """Put one node into the lists where it now belongs."""
        planner, registration = view.planner, member.registration
        node = node_of(member, planner.round.ranks.get(registration))
        present, ranked = registration in planner.members, node.rank is not None
        if ranked:
            self._last_seen[registration] = member
        self._members.update(registration, node if ranked and present else None)
        self._gone.update(registration, node if ranked and not present else None)
        self._spares.update(registration, node if present and not ranked else None)
        self._working.update(registration, node if registration in planner.running else None)
        return node

    def _sort_nodes(self) -> None:
        """Make the lists anew, for a change to the whole round."""
        self._members = self._gone = self._spares = self._working = _NodeList()
        if self._view is None:
            return
        planner = self._view.planner

        def listed(members: Iterable[Member]) -> _NodeList:
            ranks = planner.round.ranks
            return _NodeList(
                (each.registration, node_of(each, ranks.get(each.registration))) for each in members
            )

        causes = planner.changes.causes + planner.changes.lost
        known = {m.registration: m for cause in causes for m, _ in cause.nodes} | self._last_seen
        self._members = listed([*planner.running.values(), *planner.rejoined.values()])
        self._spares = listed(planner.newcomers.values())
        self._working = listed(planner.running.values())
        self._gone = listed(
            known.get(entry.registration) or Member(entry.node_id, entry.registration)
            for entry in planner.round.roster
            if entry.registration not in planner.members
        )


def _node_id(key: KeyValue | None) -> str | None:
    with contextlib.suppress(DamagedError):
        if key:
            return decode(Member.load, key.key, key.value).node_id
    return None


def _record(load: Callable[[Any], T], key: KeyValue | None) -> T | None:
    with contextlib.suppress(DamagedError):
        if key:
            return decode(load, key.key, key.value)
    return None
