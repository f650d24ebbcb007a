"""Says what keeps the next round from forming, and the remedy."""

import contextlib
from collections.abc import Collection

from asyncrdzv._etcd import ops
from asyncrdzv._protocol.hosts import Hosts
from asyncrdzv._protocol.planner import Planner
from asyncrdzv._protocol.records import Member, Settings, decode
from asyncrdzv._protocol.view import MemberView
from asyncrdzv._rendezvous.job_handle import JobHandle, Listed
from asyncrdzv._rendezvous.reports import some
from asyncrdzv._runtime.time import Deadline
from asyncrdzv.errors import RendezvousError

#: All nodes ask at about the same time, so only the coordinator lists more members than this.
_MOST_LISTED = 64


async def explain_wait(
    job: JobHandle, control: Listed, timeout: Deadline | None, *, list_all: bool
) -> str:
    """`control` is the node's own copy of those keys, and `timeout` the one that has passed."""
    get = ops.get(job.members, limit=0 if list_all else _MOST_LISTED)
    reply = await job.connection.read(get, deadline=timeout or Deadline(0))
    planner = MemberView(job.keys, {**control, **reply.by_key()}, lambda damage: None).planner
    unlisted = reply.found[0].count - len(reply.found[0].kvs)
    return _describe(job, planner, unlisted, f" after {timeout.seconds:g} s" if timeout else "")


async def why_spare(job: JobHandle, settings: Settings, me: Member) -> str:
    """The end of a sentence about a spare, if the rule of whole hosts keeps it out."""
    if not settings.nodes_per_host:
        return ""
    with contextlib.suppress(RendezvousError):
        reply = await job.connection.read(ops.get(job.members), deadline=Deadline(0))
        members = (decode(Member.load, kv.key, kv.value) for kv in reply.found[0].kvs)
        mates = [each for each in members if each.host_identity == me.host_identity]
        hosts = Hosts(settings.nodes_per_host)
        if mates and hosts.lacking(mates):
            return f", since only whole hosts take part and {_gap(hosts, mates)}"
        if len(mates) > hosts.size:
            return f"; {_surplus(hosts, mates)}"
    return ""


def _gap(hosts: Hosts, nodes: Collection[Member]) -> str:
    places = {member.local_rank for member in nodes}
    missing = [str(place) for place in range(hosts.size) if place not in places]
    which = "" if None in places else f" (LOCAL_RANK {some(missing)})"
    name = next(iter(nodes)).host
    return f"host {name!r} lacks {hosts.lacking(nodes)} of its {hosts.size} nodes{which}"


def _surplus(hosts: Hosts, nodes: Collection[Member]) -> str:
    return (
        f"host {next(iter(nodes)).host!r} has {len(nodes)} nodes for {hosts.size} places, so give "
        "each group of nodes its own ASYNCRDZV_HOST_ID"
    )


def _too_few_hosts(job: JobHandle, hosts: Hosts, least: int, after: str) -> str:
    faults = [_gap(hosts, nodes.values()) for nodes in hosts.incomplete.values()]
    faults += [_surplus(hosts, n.values()) for n in hosts.whole.values() if len(n) > hosts.size]
    return (
        f"{job} has {len(hosts.whole)} of {least} whole hosts{after}"
        + (f": {some(faults, 4)}" if faults else "")
        + "; start the missing nodes or lower min_nodes"
    )


def _describe(job: JobHandle, planner: Planner, unlisted: int, after: str) -> str:
    settings, count = planner.settings, len(planner.members) + unlisted
    present = some(sorted(member.node_id for member in planner.members.values()), total=count)
    hosts = planner.hosts
    if hosts and not unlisted and len(hosts.whole) * hosts.size < settings.min_nodes:
        return _too_few_hosts(job, hosts, settings.min_nodes // hosts.size, after)
    if count < settings.min_nodes:
        return (
            f"{job} has {count} of {settings.min_nodes} nodes{after} ({present}); "
            f"start {settings.min_nodes - count} more or lower min_nodes"
        )
    if count < planner.least:
        return (
            f"{job} has {count} of the {planner.least} nodes that were launched for its first "
            f"round{after} ({present}); each worker must call join()"
        )
    if hosts and unlisted:
        return (
            f"{job} has {count} nodes{after}, and waits for some to rejoin or for their hosts to "
            "be whole; `asyncrdzv status` names them"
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
    count -= len(hosts.stranded()) if hosts else 0
    if planner.rejoined or planner.running or count >= settings.max_nodes:
        return (
            f"{job} has enough nodes ({present}), but their round had not yet formed{after}; "
            "raise join_timeout"
        )
    return (
        f"{job} has {count} of up to {settings.max_nodes} nodes{after} ({present}), and waits for "
        "more until last_call; lower last_call or raise join_timeout"
    )
