"""Reads a job's status, and follows its events."""

import itertools
import time
from collections import deque

from asyncrdzv._etcd import Update, Watch, ops
from asyncrdzv._job.picture import Picture
from asyncrdzv._job.status import Event, EventKind, Status
from asyncrdzv._rendezvous import JobHandle, Node
from asyncrdzv._runtime.time import NEVER, Deadline, Signal


async def read_status(job: JobHandle, deadline: Deadline) -> Status:
    reply = await job.connection.read(ops.get(job.overview), deadline=deadline)
    return Picture(job, reply.by_key()).status()


class Observer:
    """Events, from a watch that replays what a reconnect would skip."""

    def __init__(self, job: JobHandle, patience: float) -> None:
        self._job = job
        self._patience = patience
        self._signal = Signal()
        self._watch: Watch | None = None
        self._picture: Picture | None = None
        self._pending: deque[tuple[float, list[Update]]] = deque()
        self._ready: deque[Event] = deque()
        self._must_list = False

    async def close(self) -> None:
        if self._watch:
            self._watch.close()

    async def next(self) -> Event:
        job = self._job
        if self._watch is None:
            self._watch = Watch(job.connection, job.overview, self._receive, replay=True)
            await job.connection.read(ops.get(job.keys.run), deadline=Deadline(self._patience))
        watch = self._watch
        while not self._ready:
            await self._signal.until(lambda: self._pending or self._must_list or watch.news)
            if self._pending:
                self._digest(*self._pending.popleft())
            elif self._must_list or watch.take() is None:
                self._must_list = True
                reply = await job.connection.read(ops.get(job.overview), deadline=NEVER)
                watch.listed(reply.revision, reply.found[0].kvs)
                self._picture, self._must_list = Picture(job, reply.by_key()), False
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
