"""Follows the numbers that a job's training reports."""

import contextlib

from asyncrdzv._etcd import KeyValue, Span, Watch, ops
from asyncrdzv._protocol.records import DamagedError, decode
from asyncrdzv._protocol.steering import Report, ReportBatch
from asyncrdzv._rendezvous import JobHandle
from asyncrdzv._runtime.time import NEVER, Deadline, Signal


def batch_in(kv: KeyValue | None) -> ReportBatch | None:
    with contextlib.suppress(DamagedError):
        if kv:
            return decode(ReportBatch.load, kv.key, kv.value)
    return None


class ReportReader:
    """Reports, from one watch that also shows the end of the run, so that none is cut off."""

    def __init__(self, job: JobHandle, patience: float, *, across_runs: bool) -> None:
        """With `across_runs`, it ends only when it sees a run finish."""
        self._job = job
        self._patience = patience
        self._across_runs = across_runs
        self._span = Span(job.keys.finished, job.keys.reports + b"\0")
        self._news = Signal()
        self._watch: Watch | None = None
        self._last: ReportBatch | None = None
        #: The create revision of the run that it follows, once there is one.
        self._run = 0
        self._has_listed = self._ended = False

    async def close(self) -> None:
        if self._watch:
            self._watch.close()

    async def next(self) -> list[Report]:
        """The next reports, or none if the run has ended."""
        job, reports = self._job, list[Report]()
        if self._watch is None:
            self._watch = Watch(job.connection, self._span, self._news.notify, replay=True)
            await job.connection.read(ops.get(job.keys.run), deadline=Deadline(self._patience))
        watch = self._watch
        while not (reports or self._ended):
            await self._news.until(lambda: watch.news)
            if (updates := watch.take()) is None:
                reports += await self._list(watch)
            for kv, deleted in updates or ():
                if kv.key == job.keys.run:
                    self._note_run(0 if deleted else kv.create_revision)
                elif not (deleted or self._ended):
                    self._ended = kv.key == job.keys.finished
                    reports += self._fresh(kv) if kv.key == job.keys.reports else ()
        return reports

    async def _list(self, watch: Watch) -> tuple[Report, ...]:
        keys = self._job.keys
        reads = ops.get(self._span), ops.get(keys.linger)
        reply = await self._job.connection.read(*reads, deadline=NEVER)
        watch.listed(reply.revision, reply.found[0].kvs)
        listed, is_first, self._has_listed = reply.by_key(), not self._has_listed, True
        self._note_run(listed[keys.run].create_revision if keys.run in listed else 0)
        fresh = () if self._ended else self._fresh(listed.get(keys.reports))
        if not self._across_runs and (keys.finished in listed or keys.linger in listed):
            self._ended = True
        return fresh[-1:] if is_first else fresh

    def _note_run(self, run: int) -> None:
        self._ended |= self._run not in (0, run) and not self._across_runs
        self._run = run

    def _fresh(self, kv: KeyValue | None) -> tuple[Report, ...]:
        if not (batch := batch_in(kv)):
            return ()
        fresh, self._last = batch.after(self._last), batch
        return fresh
