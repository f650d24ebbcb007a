"""Reads a job's status, and follows its events."""

import asyncio
import contextlib
import itertools
import time
from collections import deque

from attrs import evolve

from asyncrdzv._etcd import KeyValue, Span, Update, Watch, ops
from asyncrdzv._job.left_out import left_out
from asyncrdzv._job.status import Event, EventKind, Status
from asyncrdzv._job.view import JobView
from asyncrdzv._protocol.records import DamagedError, decode
from asyncrdzv._protocol.steering import LastCheckpoint
from asyncrdzv._rendezvous import JobHandle, Node
from asyncrdzv._runtime.time import NEVER, Deadline, Signal
from asyncrdzv.errors import RendezvousError

#: How long `read_status` waits for a rank to say how far training has come.
_ANSWER_SECONDS = 0.5


async def read_status(job: JobHandle, deadline: Deadline) -> Status:
    reads = ops.get(job.overview), ops.get(job.keys.training_record)
    listed = (await job.connection.read(*reads, deadline=deadline)).by_key()
    status = evolve(JobView(job, listed).status(), left_out=await left_out(job, listed, deadline))
    if not (record := listed.get(job.keys.training_record)):
        return status
    if status.state in ("current", "outdated"):
        with contextlib.suppress(RendezvousError, TimeoutError):  # The role may only read, say.
            async with asyncio.timeout(min(_ANSWER_SECONDS, deadline.remaining)):
                record = await _fresh_record(job, record, deadline)
    with contextlib.suppress(DamagedError):
        commits = decode(lambda fields: int(fields["commits"]), record.key, record.value)
        last = decode(LastCheckpoint.load, record.key, record.value)
        return evolve(
            status, commits=commits, checkpoint_time=last.time, checkpoint_overdue=last.overdue
        )
    return status


async def _fresh_record(job: JobHandle, record: KeyValue, deadline: Deadline) -> KeyValue:
    """A commit costs etcd nothing, so `run_elastic` writes its count only when it is asked to."""
    news = Signal()
    with Watch(job.connection, Span(record.key), news.notify) as watch:
        await news.until(lambda: watch.news)
        watch.take()
        question = ops.put(job.keys.training_question, b"{}", record.lease)
        await job.connection.txn(
            [ops.held_by(record.key, record.lease)], [question], deadline=deadline
        )
        await news.until(lambda: watch.news)
        return next((each.kv for each in watch.take() or () if not each.deleted), record)


class Observer:
    """Events, from a watch that replays what a reconnect would skip."""

    def __init__(self, job: JobHandle, patience: float) -> None:
        self._job = job
        self._patience = patience
        self._signal = Signal()
        self._watch: Watch | None = None
        self._view: JobView | None = None
        self._pending: deque[tuple[float, list[Update]]] = deque()
        self._ready: deque[Event] = deque()
        self._must_list = False

    @property
    def status(self) -> Status | None:
        """The job as of the updates that `next` has taken in, once it has listed them."""
        return self._view.status() if self._view and not self._must_list else None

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
                self._view, self._must_list = JobView(job, reply.by_key()), False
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
        assert self._view
        happenings = [each for update in updates for each in self._view.apply(*update)]
        self._emit(happenings, updates[0].kv.mod_revision, received)

    def _emit(
        self, happenings: list[tuple[EventKind, Node | None]], revision: int, at: float
    ) -> None:
        if happenings and self._view:
            status = self._view.status()
            self._ready += (
                Event(kind=kind, node=node, status=status, revision=revision, time=at)
                for kind, node in happenings
            )
