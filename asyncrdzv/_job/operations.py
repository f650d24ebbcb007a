"""What an operator does to a job from outside, and the search for jobs."""

import contextlib

from asyncrdzv._etcd import KeyValue, LeaseGoneError, Span, Url, connect, laps, ops, revoke
from asyncrdzv._protocol.keys import jobs_root, unescape
from asyncrdzv._protocol.records import Member, Ousted, decode
from asyncrdzv._rendezvous.job_handle import JobHandle, Listed, put
from asyncrdzv._rendezvous.reports import some
from asyncrdzv._runtime.time import Deadline
from asyncrdzv.errors import RendezvousError


async def evict(job: JobHandle, node_id: str, deadline: Deadline) -> None:
    for _ in laps(deadline, f"evicting {node_id!r} from {job}"):
        listed = await _live_run(job, deadline)
        holder = _holder(job, listed, node_id)
        with contextlib.suppress(LeaseGoneError):
            if await job.evict("evicted", holder, listed[job.keys.run], deadline):
                return


async def drain(job: JobHandle, node_id: str, deadline: Deadline) -> None:
    key = job.keys.member(node_id)
    for _ in laps(deadline, f"draining {node_id!r} of {job}"):
        holder = _holder(job, await _live_run(job, deadline), node_id)
        if not decode(Member.load, holder.key, holder.value).drains:
            raise RendezvousError(
                f"node {node_id!r} of {job} cannot be drained, since only run_elastic, torchrun "
                "and `asyncrdzv run` listen for that, from this release on; signal its process, or "
                "evict it"
            )
        request = ops.put(job.keys.drain(holder.lease), b"{}", holder.lease)
        with contextlib.suppress(LeaseGoneError):
            there = ops.held_by(key, holder.lease)
            if (await job.connection.txn([there], [request], deadline=deadline)).succeeded:
                return


async def finish(job: JobHandle, linger: float, deadline: Deadline) -> None:
    for _ in laps(deadline, f"finishing {job}"):
        run = (await _live_run(job, deadline))[job.keys.run]
        with contextlib.suppress(LeaseGoneError):
            if await job.finish(run, [ops.held_by(run.key, run.lease)], linger, deadline):
                return


async def reset(job: JobHandle, force: bool, deadline: Deadline) -> None:
    for _ in laps(deadline, f"resetting {job}"):
        listed = await _list(job, deadline)
        if (names := _node_ids(job, listed)) and not force:
            raise RendezvousError(
                f"{job} is live ({some(names)}); stop its nodes first, or force the reset"
            )
        if names and (run := listed.get(job.keys.run)):
            notice = put(job.keys.ousted, Ousted("reset"), run.lease)
            with contextlib.suppress(LeaseGoneError):
                await job.connection.txn([job.same(run.key, listed)], [notice], deadline=deadline)
        if await job.wipe(listed, [] if force else [ops.absent(job.members)], deadline):
            break
    linger = job.keys.linger
    await job.connection.txn([job.same(linger, listed)], [ops.delete(linger)], deadline=deadline)
    await revoke(job.connection, job.history_lease.id, deadline)  # Its history goes with that.


async def run_ids(url: Url, deadline: Deadline) -> set[str]:
    """The names under the URL's prefix that may be jobs'."""
    connection, root = connect(url.cluster), jobs_root(url.prefix)
    start, end = Span.under(root)
    found: set[str] = set()
    while True:  # One key from each job, so that no job's store is listed.
        get = ops.get(Span(start, end), limit=1, keys_only=True)
        if not (first := (await connection.read(get, deadline=deadline)).found[0].kvs):
            return found
        segment, slash, _ = first[0].key.removeprefix(root).partition(b"/")
        start = Span.under(root + segment + slash).end if slash else first[0].key + b"\0"
        if slash:
            found.add(unescape(segment))


async def _list(job: JobHandle, deadline: Deadline) -> Listed:
    """With the values, since the leases are needed."""
    return (await job.connection.read(ops.get(job.overview), deadline=deadline)).by_key()


async def _live_run(job: JobHandle, deadline: Deadline) -> Listed:
    listed = await _list(job, deadline)
    if job.keys.run not in listed or not _node_ids(job, listed):
        raise RendezvousError(f"{job} has no nodes at {job.url}; check the run_id and the prefix")
    return listed


def _holder(job: JobHandle, listed: Listed, node_id: str) -> KeyValue:
    if holder := listed.get(job.keys.member(node_id)):
        return holder
    raise RendezvousError(
        f"{job} has no node {node_id!r}; its nodes are {some(_node_ids(job, listed))}"
    )


def _node_ids(job: JobHandle, listed: Listed) -> list[str]:
    members = job.keys.members
    return [unescape(key.removeprefix(members)) for key in listed if key.startswith(members)]
