"""Rank 0's link to observers and operators: it writes its reports, and reads their requests.

The training thread only appends to these objects and reads them. Their tasks do all the I/O.
"""

import asyncio
import contextlib
import secrets
import threading
from collections import deque
from collections.abc import Mapping
from concurrent import futures

from asyncrdzv._etcd import KeyValue, LeaseGoneError, Span, Watch, ops
from asyncrdzv._protocol.records import DamagedError, decode
from asyncrdzv._protocol.steering import Answer, Report, ReportBatch, Request
from asyncrdzv._rendezvous.handles import RoundHandle
from asyncrdzv._rendezvous.job_handle import JobHandle, put
from asyncrdzv._runtime import bridge, log
from asyncrdzv._runtime.time import NEVER, Deadline, Signal
from asyncrdzv.errors import RendezvousError

#: From the end of one write of reports to the start of the next.
_REPORT_SECONDS = 0.5
_MOST_UNWRITTEN = 1000
_RETRY_SECONDS = 1.0


class ReportWriter:
    """Writes one node's reports in batches. While etcd is away it keeps only the newest."""

    def __init__(self, job: JobHandle) -> None:
        self._job = job
        self._id = secrets.token_hex(8)
        #: Each with the count of reports up to it.
        self._recent: deque[tuple[int, Report]] = deque(maxlen=_MOST_UNWRITTEN)
        self._made = self._written = 0
        self._adding = threading.Lock()
        self._news = Signal()
        #: The writer sleeps until it is woken.
        self._idle = False
        self._pause = Deadline(0)

    def add(self, report: Report) -> None:
        """From any thread. It never waits for etcd."""
        with self._adding:
            self._recent.append((self._made + 1, report))
            self._made += 1
        if self._idle:
            self._idle = False
            bridge.soon(self._wake)

    def discard(self) -> None:
        """Drop what is unwritten, since another rank 0 has later reports."""
        self._written = self._made

    def flush(self, seconds: float) -> None:
        """Block until all is written, or for at most `seconds`."""
        if self._written < self._made:
            bridge.block(self._news.until(lambda: self._written == self._made, Deadline(seconds)))

    async def write_during(self, round: RoundHandle) -> None:
        """Run until cancelled."""
        job, revision = self._job, round.token
        while True:
            self._idle = True
            await self._news.until(lambda: self._written < self._made)
            self._idle = False
            await asyncio.sleep(self._pause.remaining)
            with self._adding:
                count, reports = self._made, [r for n, r in self._recent if n > self._written]
            batch = put(job.keys.reports, ReportBatch.of(self._id, count, reports), round.run_lease)
            # Neither a repeat nor an earlier rank 0 may overwrite later reports.
            fence = [
                ops.written_at(job.keys.round, round.token),
                ops.unwritten_since(Span(job.keys.reports), revision),
            ]
            try:
                reply = await job.connection.txn(fence, [batch], deadline=NEVER)
                revision, self._written = (
                    reply.revision,
                    count if reply.succeeded else self._written,
                )
            except RendezvousError as error:
                log.debug("%s: cannot write reports: %s", job, error)
            finally:
                self._pause = Deadline(_REPORT_SECONDS)
            self._news.notify()

    async def _wake(self) -> None:
        self._news.notify()


class RequestInbox:
    """The requests that have no answer in etcd yet, and the answers on their way there."""

    def __init__(self, job: JobHandle) -> None:
        self._job = job
        #: By id, oldest first. Any thread may read it, since it is replaced and never changed.
        self.unanswered: Mapping[str, Request] = {}
        self._writes: set[futures.Future[None]] = set()

    async def follow(self) -> None:
        """Keep `unanswered` up to date, until cancelled."""
        job, news = self._job, Signal()
        span = Span.under(job.keys.requests)
        self.unanswered = {}
        while True:
            try:
                with Watch(job.connection, span, news.notify) as watch:
                    while True:
                        await news.until(lambda: watch.news)
                        if (updates := watch.take()) is None:
                            get = ops.get(span, oldest_first=True)
                            reply = await job.connection.read(get, deadline=NEVER)
                            watch.listed(reply.revision)
                            self._take({}, list(reply.found[0].kvs))
                        else:
                            self._take(dict(self.unanswered), [each.kv for each in updates])
            except RendezvousError as error:
                log.debug("%s: cannot follow requests: %s", job, error)
                await asyncio.sleep(_RETRY_SECONDS)

    def answer(self, id: str, answer: Answer) -> None:
        """From any thread. It never waits for etcd. The first answer to a request stands."""
        write = bridge.submit(self._write(self._job.keys.requests + id.encode(), answer))
        self._writes.add(write)
        write.add_done_callback(self._writes.discard)

    def flush(self, seconds: float) -> None:
        """Block until all answers are written, and give up those that take over `seconds`."""
        for write in futures.wait(self._writes.copy(), seconds).not_done:
            write.cancel()

    def _take(self, known: dict[str, Request], kvs: list[KeyValue]) -> None:
        for kv in kvs:
            id = kv.key.removeprefix(self._job.keys.requests).decode(errors="replace")
            known.pop(id, None)
            if kv.version == 1:  # It is 0 for a deletion.
                with contextlib.suppress(DamagedError):
                    known[id] = decode(Request.load, kv.key, kv.value)
        self.unanswered = known

    async def _write(self, key: bytes, answer: Answer) -> None:
        while True:
            try:
                return await write_answer(self._job, key, answer, NEVER)
            except RendezvousError as error:
                log.debug("%s: cannot answer a request: %s", self._job, error)
                await asyncio.sleep(_RETRY_SECONDS)


async def write_answer(job: JobHandle, key: bytes, answer: Answer, deadline: Deadline) -> None:
    """Overwrite a request, unless it has an answer or has gone."""
    for request in (await job.connection.read(ops.get(key), deadline=deadline)).found[0].kvs:
        with contextlib.suppress(LeaseGoneError):
            await job.connection.txn(
                [ops.written_times(key, 1)], [put(key, answer, request.lease)], deadline=deadline
            )
