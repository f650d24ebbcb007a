"""Finds the nodes that a run goes on without. They have no keys, so it asks the history."""

import contextlib
from collections.abc import Iterator

from asyncrdzv._job.history import History, read_history
from asyncrdzv._protocol.history import Ending
from asyncrdzv._protocol.records import DamagedError, Member, decode
from asyncrdzv._rendezvous.job_handle import JobHandle, Listed
from asyncrdzv._runtime.time import Deadline
from asyncrdzv.errors import ConfigError

_REASONS = "unreachable", "hung", "unhealthy"


async def left_out(job: JobHandle, listed: Listed, deadline: Deadline) -> tuple[Ending, ...]:
    """The latest reason of each node that is not back. `listed` has the job's overview."""
    if job.keys.run not in listed:
        return ()
    try:
        history = await read_history(job, deadline)
    except ConfigError:  # The user's role does not cover the history.
        return ()
    node_ids: set[str] = set()
    #: The revision at which each host's newest member has registered.
    arrivals: dict[str, int] = {}
    for key, kv in listed.items():
        if key.startswith(job.keys.members):
            with contextlib.suppress(DamagedError):
                member = decode(Member.load, key, kv.value)
                node_ids.add(member.node_id)
                arrivals[member.host] = max(arrivals.get(member.host, 0), kv.create_revision)
    found = {
        (ending.host, ending.node_id): ending
        for ending, revision in _exclusions(history, listed[job.keys.run].create_revision)
        if ending.node_id not in node_ids and arrivals.get(ending.host, 0) <= revision
    }
    return tuple(found[key] for key in sorted(found))


def _exclusions(history: History, run: int) -> Iterator[tuple[Ending, int]]:
    """Each time that a node was left out of the run, with a revision at which it was still in."""
    earlier = [past for past in history.rounds if past.fencing_token < run]
    unhealthy = set()
    for past in history.rounds[len(earlier) :]:
        for ending in past.endings:
            if ending.reason in _REASONS:
                unhealthy |= {ending.host} if ending.reason == "unhealthy" else set()
                yield ending, past.fencing_token
    since = (earlier[-1].ended or earlier[-1].began) if earlier else 0
    for check in history.failed_checks:
        if check.at > since and check.host not in unhealthy:
            yield Ending("unhealthy", "", check.host, check.detail), 0
