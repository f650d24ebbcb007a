"""How launchers find out that the script fails on every host, and end the job together.

Each writes the cause of its workers' failure under the round in which they were. One that has no
restart left reads those, and may declare that the job has failed. All watch for that, spares too.
"""

import asyncio
import contextlib
from collections.abc import Callable, Collection, Iterable
from typing import NamedTuple, NoReturn

import anyio

from asyncrdzv._etcd import Lease, Span, Watch, ops
from asyncrdzv._etcd.ops import Op
from asyncrdzv._launcher.failure import OWN, PEER, Failure, JobFailedError
from asyncrdzv._protocol.keys import escape_id
from asyncrdzv._protocol.records import decode, encode
from asyncrdzv._rendezvous import JobHandle
from asyncrdzv._runtime import bridge
from asyncrdzv._runtime.time import NEVER, Deadline, Signal
from asyncrdzv.errors import RendezvousError

_TTL = 60.0
_REQUEST_SECONDS = 2.0
_POLL_SECONDS = 0.1
#: How long a launcher that gives up waits for the others to fail. Workers that have run for a while
#: are in step, and those that start are not.
_PATIENCE_AT_START, _PATIENCE_LATER, _START_SECONDS = 8.0, 2.0, 60.0


class HostInRound(NamedTuple):
    """A host's place in one round."""

    token: int
    host: int
    hosts: int


def all_by_themselves(causes: Collection[str], hosts: int) -> bool | None:
    """Whether all hosts have failed by themselves, or `None` while some have yet to fail.

    An exit code without a traceback counts only if all have the same.
    """
    if PEER in causes or len(set(causes)) > 1:
        return False
    return len(causes) >= hosts or None


class JobFailure:
    """One launcher's part. If etcd does not answer, each host goes on or gives up alone."""

    def __init__(self, job: JobHandle) -> None:
        self._job = job
        # It is outside the job's own keys, which go with its last node.
        self._root = f"{job.url.prefix}/v1/failures/".encode() + escape_id(job.run_id) + b"/"
        self._declaration = self._root + b"job"

    async def note(self, rounds: Iterable[HostInRound], cause: str) -> None:
        """Write that this host has failed since those rounds began. `OWN` outweighs the rest."""
        lease, parts = Lease(_TTL), []
        for round in (each for each in rounds if each.hosts > 1):
            key = self._causes_key(round) + b"%d" % round.host
            put = ops.put(key, cause.encode(), lease.id)
            parts.append(put if cause == OWN else ops.when([ops.absent(key)], [put]))
        if parts:
            await bridge.call(self._write(lease, parts))

    async def is_everywhere(self, round: HostInRound) -> bool | None:
        """`all_by_themselves`, for the causes that have been written by now."""
        if round.hosts < 2:  # A lone host may be a bad one, and a spare a good one.
            return False
        get, deadline = ops.get(Span.under(self._causes_key(round))), Deadline(_REQUEST_SECONDS)
        try:
            reply = await bridge.call(self._job.connection.read(get, deadline=deadline))
        except RendezvousError:
            return False
        causes = [kv.value.decode(errors="replace") for kv in reply.found[0].kvs]
        return all_by_themselves(causes, round.hosts)

    async def end_job_if_everywhere(
        self,
        round: HostInRound,
        own: Failure,
        report: str,
        others_run: Callable[[], bool] = lambda: True,
    ) -> None:
        """For a launcher that gives up. Raises `JobFailedError` unless it is to leave alone."""
        patience = Deadline(_PATIENCE_AT_START if own.ran_for < _START_SECONDS else _PATIENCE_LATER)
        while (everywhere := await self.is_everywhere(round)) is None:
            if patience.passed or not others_run():
                break
            await anyio.sleep(_POLL_SECONDS)
        if not everywhere:
            return
        if password := self._job.url.cluster.password:
            report = report.replace(password, "***")
        lease, report = Lease(_TTL), report.encode(errors="replace").decode()
        put = ops.put(self._declaration, encode({"hosts": round.hosts, "report": report}), lease.id)
        # Only once, or a launcher that has been started again in the meantime would end too.
        is_first = ops.unwritten_since(Span(self._declaration), round.token)
        await bridge.call(self._write(lease, [ops.when([is_first], [put])]))
        raise self._error(round.hosts, report)

    async def raise_when_declared(self) -> NoReturn:
        """A declaration from before this launcher began is of an earlier run, and is ignored."""
        try:
            hosts, report = await bridge.call(self._next_declaration())
        except RendezvousError:
            await anyio.sleep_forever()
        raise self._error(hosts, report)

    async def _next_declaration(self) -> tuple[int, str]:
        connection, key, news, began = self._job.connection, self._declaration, Signal(), 0
        with Watch(connection, Span(key), news.notify) as watch:
            while True:
                await news.until(lambda: watch.news)
                if (updates := watch.take()) is not None:
                    written = [each.kv for each in updates if not each.deleted]
                else:
                    reply = await connection.read(ops.get(key), deadline=NEVER)
                    watch.listed(reply.revision)
                    # Revisions start anew in the etcd of another launcher.
                    began = min(began or reply.revision, reply.revision)
                    written = [kv for kv in reply.found[0].kvs if kv.mod_revision > began]
                for kv in written:
                    return decode(
                        lambda said: (int(said["hosts"]), str(said["report"])), key, kv.value
                    )

    async def _write(self, lease: Lease, parts: list[Op]) -> None:
        with contextlib.suppress(RendezvousError, TimeoutError):
            async with asyncio.timeout(_REQUEST_SECONDS):
                await lease.grant(self._job.connection, Deadline(_REQUEST_SECONDS))
                await self._job.connection.txn((), parts, deadline=Deadline(_REQUEST_SECONDS))

    def _causes_key(self, round: HostInRound) -> bytes:
        return self._root + b"rounds/%d/" % round.token

    def _error(self, hosts: int, report: str) -> JobFailedError:
        return JobFailedError(
            f"a worker has failed on each of {hosts} hosts, and no restart is left, so "
            f"{self._job} ends on all hosts",
            report,
        )
