"""What an operator does to a job from outside, and the search for jobs."""

import asyncio
import contextlib

from attrs import evolve

from asyncrdzv._etcd import KeyValue, LeaseGoneError, Span, Url, connect, laps, ops, revoke
from asyncrdzv._protocol.keys import jobs_root, unescape
from asyncrdzv._protocol.records import Member, Ousted, Settings, decode
from asyncrdzv._rendezvous.config import check_fits_roster, checked_settings
from asyncrdzv._rendezvous.job_handle import JobHandle, Listed, put
from asyncrdzv._rendezvous.reports import some
from asyncrdzv._runtime.time import Deadline
from asyncrdzv.errors import RendezvousError

_POLL_SECONDS = 0.05


async def evict(job: JobHandle, node_id: str, deadline: Deadline) -> None:
    for _ in laps(deadline, f"evicting {node_id!r} from {job}"):
        listed = await live_run(job, deadline)
        holder = _holder(job, listed, node_id)
        with contextlib.suppress(LeaseGoneError):
            if await job.evict("evicted", holder, listed[job.keys.run], deadline):
                return


async def drain(job: JobHandle, node_id: str, deadline: Deadline) -> None:
    key = job.keys.member(node_id)
    for _ in laps(deadline, f"draining {node_id!r} of {job}"):
        holder = _holder(job, await live_run(job, deadline), node_id)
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


async def resize(
    job: JobHandle,
    min_nodes: int | None,
    max_nodes: int | None,
    deadline: Deadline,
    first_round: int | None = None,
) -> Settings:
    """Rewrite the run's settings. What is `None` stays as it is."""
    for _ in laps(deadline, f"resizing {job}"):
        listed = await live_run(job, deadline)
        if job.keys.finished in listed:
            raise job.finished_error()
        run, members = listed[job.keys.run], members_of(job, listed)
        old = decode(Settings.load, run.key, run.value)
        new = checked_settings(
            old.min_nodes if min_nodes is None else min_nodes,
            old.max_nodes if max_nodes is None else max_nodes,
            old.node_unit,
            old.nodes_per_host,
        )
        new = evolve(new, resized=True, first_round=first_round or old.first_round)
        if too_old := [each.node_id for each in members if not each.resizes]:
            raise RendezvousError(
                f"{job} cannot be resized while it has nodes of an earlier asyncrdzv "
                f"({some(too_old)}); upgrade those, or drain or evict them"
            )
        for member in members:
            check_fits_roster(member.roster_entry, new)
        if run.version == 1:  # Its coordinator is about to move the key to the run's own lease.
            await asyncio.sleep(_POLL_SECONDS)
            continue
        latest = max(kv.mod_revision for kv in listed.values())
        unchanged = [
            ops.written_at(run.key, run.mod_revision),
            ops.unwritten_since(job.members, latest),
        ]
        with contextlib.suppress(LeaseGoneError):
            write = put(run.key, new, run.lease)
            if (await job.connection.txn(unchanged, [write], deadline=deadline)).succeeded:
                break
    return new


async def finish(job: JobHandle, linger: float, deadline: Deadline) -> None:
    for _ in laps(deadline, f"finishing {job}"):
        run = (await live_run(job, deadline))[job.keys.run]
        with contextlib.suppress(LeaseGoneError):
            if await job.finish(run, [ops.held_by(run.key, run.lease)], linger, deadline):
                return


async def reset(job: JobHandle, force: bool, deadline: Deadline) -> None:
    for _ in laps(deadline, f"resetting {job}"):
        listed = await list_overview(job, deadline)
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


async def list_overview(job: JobHandle, deadline: Deadline) -> Listed:
    """With the values, since the leases are needed."""
    return (await job.connection.read(ops.get(job.overview), deadline=deadline)).by_key()


async def live_run(job: JobHandle, deadline: Deadline) -> Listed:
    listed = await list_overview(job, deadline)
    if job.keys.run not in listed or not _node_ids(job, listed):
        raise RendezvousError(f"{job} has no nodes at {job.url}; check the run_id and the prefix")
    return listed


async def until_live(job: JobHandle, patience: float) -> None:
    """Wait until the job has a node. `patience` is for each answer of etcd."""
    get = ops.get(job.members, count_only=True)
    while not (await job.connection.read(get, deadline=Deadline(patience))).found[0].count:
        await asyncio.sleep(_POLL_SECONDS)


def members_of(job: JobHandle, listed: Listed) -> list[Member]:
    kvs = (kv for key, kv in listed.items() if key.startswith(job.keys.members))
    return [decode(Member.load, kv.key, kv.value) for kv in kvs]


def _holder(job: JobHandle, listed: Listed, node_id: str) -> KeyValue:
    if holder := listed.get(job.keys.member(node_id)):
        return holder
    raise RendezvousError(
        f"{job} has no node {node_id!r}; its nodes are {some(_node_ids(job, listed))}"
    )


def _node_ids(job: JobHandle, listed: Listed) -> list[str]:
    members = job.keys.members
    return [unescape(key.removeprefix(members)) for key in listed if key.startswith(members)]
