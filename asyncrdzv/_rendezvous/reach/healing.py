"""Waiting outside a job until the connections to it work again."""

from collections.abc import Sequence
from typing import NamedTuple

from asyncrdzv._etcd import Update, Watch, ops
from asyncrdzv._protocol.reach import PeerInfo
from asyncrdzv._protocol.records import RosterEntry
from asyncrdzv._rendezvous.job_handle import JobHandle
from asyncrdzv._rendezvous.reach.prober import Prober
from asyncrdzv._runtime.time import NEVER, Deadline, Signal

_BETWEEN_CALLS = 1.0
_LONGEST_BACKOFF = 300.0


class Blocker(NamedTuple):
    """A host of the job that this node could not connect with."""

    nodes: Sequence[tuple[RosterEntry, PeerInfo]]
    #: Those of its addresses that the rest of the job has reached.
    addresses: Sequence[str]


async def wait_until_healed(
    job: JobHandle, prober: Prober, blockers: Sequence[Blocker], failures: int
) -> None:
    """Return once each blocker connects both ways, or has gone. The job notices nothing of this.

    That may be wrong, for instance if the same hosts have new nodes. So the first call waits
    longer after each of the `failures` in a row. Raises `JobFinishedError` if the run finishes.
    """
    with _MemberList(job) as members:
        pause = min(2.0 ** min(failures - 1, 10), _LONGEST_BACKOFF)
        while True:
            await members.follow(Deadline(pause))
            for blocker in blockers:
                peers = [peer for entry, peer in blocker.nodes if members.has(entry)]
                if peers and not await _connects(prober, peers[0], blocker.addresses):
                    break
            else:
                return await members.follow(Deadline(0))
            pause = _BETWEEN_CALLS


async def raise_when_finished(job: JobHandle) -> None:
    """Raise `JobFinishedError` once the run has finished."""
    with _MemberList(job) as members:
        await members.follow(NEVER)


async def _connects(prober: Prober, peer: PeerInfo, addresses: Sequence[str]) -> bool:
    for address in addresses:
        if await prober.reaches_both_ways(peer, address):
            return True
    return False


class _MemberList:
    """Who is in a job, for a node that is not."""

    def __init__(self, job: JobHandle) -> None:
        self._job = job
        self._news = Signal()
        self._watch = Watch(job.connection, job.overview, self._news.notify)
        #: The lease of each key, once they have been listed.
        self._leases: dict[bytes, int] | None = None

    def __enter__(self) -> "_MemberList":
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._watch.close()

    def has(self, entry: RosterEntry) -> bool:
        return (self._leases or {}).get(self._job.keys.member(entry.node_id)) == entry.registration

    async def follow(self, deadline: Deadline) -> None:
        """Take in the news until `deadline`, and for as long as the keys have not been listed."""
        while await self._news.until(
            lambda: self._watch.news, NEVER if self._leases is None else deadline
        ):
            updates = self._watch.take()
            for kv, deleted in await self._list() if updates is None else updates:
                assert self._leases is not None
                if deleted:
                    self._leases.pop(kv.key, None)
                elif kv.key in (self._job.keys.finished, self._job.keys.linger):
                    raise self._job.finished_error()
                else:
                    self._leases[kv.key] = kv.lease

    async def _list(self) -> list[Update]:
        job = self._job
        reply = await job.outlast_full(
            lambda: job.connection.read(ops.get(job.overview), deadline=NEVER), NEVER
        )
        self._watch.listed(reply.revision)
        self._leases = {}
        return [Update(kv, False) for kv in reply.by_key().values()]
