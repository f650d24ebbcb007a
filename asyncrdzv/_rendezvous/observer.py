"""A job as seen from outside: its status, its events, and what holds it up."""

import contextlib
import itertools
import time
from collections import deque
from collections.abc import Iterable, Iterator

from asyncrdzv._etcd import KeyValue, Update, Watch, ops
from asyncrdzv._protocol.records import (
    Changes,
    DamagedError,
    Member,
    decode,
    decode_round,
)
from asyncrdzv._protocol.view import View
from asyncrdzv._rendezvous.reports import Event, EventKind, Node, Status, change_of, node_of, some
from asyncrdzv._rendezvous.site import Listed, Site
from asyncrdzv._runtime import log
from asyncrdzv._runtime.time import NEVER, Deadline, Signal


class _Picture:
    """What is known of a job, from a list and the updates since."""

    def __init__(self, site: Site, listed: Listed) -> None:
        self._site = site
        self._coordinator = listed.get(site.keys.coordinator)
        self._lingers = site.keys.linger in listed
        self._view = self._view_of(listed) if site.keys.run in listed else None
        self._gone: dict[int, Member] = {}

    def _view_of(self, listed: Listed) -> View:
        return View(
            self._site.keys, listed, lambda damage: log.warning("skipping a key: %s", damage)
        )

    def apply(self, kv: KeyValue, deleted: bool) -> Iterator[tuple[EventKind, Node | None]]:
        keys, view = self._site.keys, self._view
        if kv.key == keys.coordinator:
            self._coordinator = None if deleted else kv
        elif kv.key == keys.linger:
            self._lingers = not deleted
        elif kv.key == keys.run:
            if deleted or view is None:
                self._view = None if deleted else self._view_of({kv.key: kv})
                yield "ended" if deleted else "started", None
        elif view is None or (deleted and kv.key.startswith(keys.control)):
            return
        elif kv.key == keys.round:
            view.adopt(decode_round(kv.key, kv.value), kv.mod_revision)
            self._gone.clear()
            yield "round", None
        elif kv.key == keys.change:
            view.note_changes(decode(Changes.load, kv.key, kv.value))
            yield "changed", None
        elif kv.key == keys.finished:
            view.planner.finished = True
            yield "finished", None
        else:
            for kind, member in view.delete(kv.key) if deleted else view.put(kv):
                rank = view.planner.round.ranks.get(member.registration)
                if rank is not None:
                    self._gone[member.registration] = member
                yield kind, node_of(member, rank)

    def status(self) -> Status:
        run_id = self._site.run_id
        if self._view is None:
            return Status(run_id=run_id, state="finished" if self._lingers else "absent")
        planner = self._view.planner
        round, causes, settings = planner.round, planner.changes.causes, planner.settings
        known = {m.registration: m for cause in causes for m, _ in cause.nodes} | self._gone
        gone = [
            known.get(seat.registration) or Member(seat.node_id, seat.registration)
            for seat in round.seats
            if seat.registration not in planner.members
        ]

        def nodes(members: Iterable[Member]) -> tuple[Node, ...]:
            found = (node_of(member, round.ranks.get(member.registration)) for member in members)
            return tuple(sorted(found, key=lambda node: (node.rank or 0, node.host, node.node_id)))

        state = planner.changes.state
        assert state != "over"
        regrouping = not planner.finished and (state != "current" or planner.rejoined)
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
            world_size=len(round.seats),
            min_nodes=settings.min_nodes,
            max_nodes=settings.max_nodes,
            node_unit=settings.node_unit,
            nodes=nodes([*planner.running.values(), *planner.rejoined.values()]),
            gone=nodes(gone),
            spares=nodes(planner.newcomers.values()),
            waiting_for=nodes(planner.running.values()) if regrouping else (),
            coordinator=self._coordinator_id(),
            change=change_of(causes[0]) if causes else None,
        )  # fmt: skip

    def _coordinator_id(self) -> str | None:
        with contextlib.suppress(DamagedError):
            if key := self._coordinator:
                return decode(Member.load, key.key, key.value).node_id
        return None


async def read_status(site: Site, deadline: Deadline) -> Status:
    reply = await site.connection.read(ops.get(site.overview), deadline=deadline)
    return _Picture(site, reply.by_key()).status()


def holdup(status: Status, waited: float | None) -> str:
    """What keeps the next round from forming, and the remedy."""
    job = f"job {status.run_id!r}"
    after = "" if waited is None else f" after {waited:g} s"
    present = [node.node_id for node in status.nodes + status.spares]
    lacking = status.min_nodes - len(present)
    if lacking > 0:
        return (
            f"{job} has {len(present)} of {status.min_nodes} nodes{after} ({some(present)}); "
            f"start {lacking} more or lower min_nodes"
        )
    if status.waiting_for:
        names = some([node.node_id for node in status.waiting_for])
        return (
            f"{job} still waits for {names} to rejoin{after}; have them call join() when their "
            "membership changes, or evict them (`asyncrdzv evict`)"
        )
    return (
        f"{job} has {len(present)} of up to {status.max_nodes} nodes{after} ({some(present)}), and "
        "waits for more until last_call; lower last_call or raise join_timeout"
    )


class Observer:
    """Events, from a watch that replays what a reconnect would skip."""

    def __init__(self, site: Site, patience: float) -> None:
        self._site = site
        self._patience = patience
        self._signal = Signal()
        self._watch: Watch | None = None
        self._picture: _Picture | None = None
        self._pending: deque[tuple[float, list[Update]]] = deque()
        self._ready: deque[Event] = deque()
        self._must_list = False

    async def close(self) -> None:
        if self._watch:
            self._watch.close()

    async def next(self) -> Event:
        site = self._site
        if self._watch is None:
            self._watch = Watch(site.connection, site.overview, self._receive, replay=True)
            await site.connection.read(ops.get(site.keys.run), deadline=Deadline(self._patience))
        watch = self._watch
        while not self._ready:
            await self._signal.until(lambda: self._pending or self._must_list or watch.news)
            if self._pending:
                self._digest(*self._pending.popleft())
            elif self._must_list or watch.take() is None:
                self._must_list = True
                reply = await site.connection.read(ops.get(site.overview), deadline=NEVER)
                watch.listed(reply.revision)
                self._picture, self._must_list = _Picture(site, reply.by_key()), False
                self._emit([("snapshot", None)], reply.revision, time.time())
                self._receive()
        return self._ready.popleft()

    def _receive(self) -> None:
        """Stamps updates as they come, however late the reader gets to them."""
        if self._watch and not self._must_list and not self._watch.failed:
            updates = self._watch.take()
            self._must_list = updates is None
            for _, group in itertools.groupby(updates or (), lambda each: each.kv.mod_revision):
                self._pending.append((time.time(), list(group)))
        self._signal.notify()

    def _digest(self, received: float, updates: list[Update]) -> None:
        assert self._picture
        happenings = [each for update in updates for each in self._picture.apply(*update)]
        self._emit(happenings, updates[0].kv.mod_revision, received)

    def _emit(
        self, happenings: list[tuple[EventKind, Node | None]], revision: int, at: float
    ) -> None:
        if happenings and self._picture:
            status = self._picture.status()
            self._ready += (
                Event(kind=kind, node=node, status=status, revision=revision, time=at)
                for kind, node in happenings
            )
