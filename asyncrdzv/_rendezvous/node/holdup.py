"""Says what keeps the next round from forming, and the remedy."""

from asyncrdzv._etcd import ops
from asyncrdzv._protocol.planner import Planner
from asyncrdzv._protocol.view import View
from asyncrdzv._rendezvous.job_handle import JobHandle, Listed
from asyncrdzv._rendezvous.reports import some
from asyncrdzv._runtime.time import Deadline

#: All nodes ask at about the same time, so only the coordinator lists more members than this.
_MOST_LISTED = 64


async def holdup(
    job: JobHandle, control: Listed, timeout: Deadline | None, *, list_all: bool
) -> str:
    """`control` is the node's own copy of those keys, and `timeout` the one that has passed."""
    get = ops.get(job.members, limit=0 if list_all else _MOST_LISTED)
    reply = await job.connection.read(get, deadline=timeout or Deadline(0))
    planner = View(job.keys, {**control, **reply.by_key()}, lambda damage: None).planner
    unlisted = reply.found[0].count - len(reply.found[0].kvs)
    return _describe(job, planner, unlisted, f" after {timeout.seconds:g} s" if timeout else "")


def _describe(job: JobHandle, planner: Planner, unlisted: int, after: str) -> str:
    settings, count = planner.settings, len(planner.members) + unlisted
    present = some(sorted(member.node_id for member in planner.members.values()), total=count)
    if count < settings.min_nodes:
        return (
            f"{job} has {count} of {settings.min_nodes} nodes{after} ({present}); "
            f"start {settings.min_nodes - count} more or lower min_nodes"
        )
    if unlisted and planner.round.number:
        return (
            f"{job} still waits for some of its {count} nodes to rejoin{after}; `asyncrdzv status` "
            "names them"
        )
    if planner.running and (planner.rejoined or planner.changes.causes):
        ranks = sorted(planner.running, key=planner.round.ranks.__getitem__)
        names = some([planner.running[each].node_id for each in ranks])
        return (
            f"{job} still waits for {names} to rejoin{after}; have them call join() when their "
            "membership changes, or evict them (`asyncrdzv evict`)"
        )
    if planner.rejoined or planner.running or count >= settings.max_nodes:
        return (
            f"{job} has enough nodes ({present}), but their round had not yet formed{after}; "
            "raise join_timeout"
        )
    return (
        f"{job} has {count} of up to {settings.max_nodes} nodes{after} ({present}), and waits for "
        "more until last_call; lower last_call or raise join_timeout"
    )
