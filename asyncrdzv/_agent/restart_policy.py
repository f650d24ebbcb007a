"""When an agent restarts its workers, and whether that counts against its `--max-restarts`.

One failure takes down the workers of all nodes, so the agents must find out whose it was.
"""

import asyncio
import contextlib
import signal

from asyncrdzv._rendezvous import Membership
from asyncrdzv._rendezvous.config import Config
from asyncrdzv._runtime import bridge, handle_of, log
from asyncrdzv.errors import RendezvousError

#: How long the lifeline's news of a dead node may trail the failure that it causes.
_GRACE_SECONDS = 1.0
#: How much longer the others wait for the first node to act on its failure.
_VERDICT_SECONDS = 10.0
#: Twice what torchrun gives workers to end after SIGTERM and then after SIGKILL.
_STOPPING_SECONDS = 120.0
_ANNOUNCE_SECONDS = 1.0

_FIRST = "asyncrdzv/failure/first"
_CHARGED = "asyncrdzv/failure/charged"
_STOPPING = "asyncrdzv/failure/stopping"


def warn_of_no_restarts(config: Config, max_restarts: int) -> None:
    if config.settings.min_nodes < config.settings.max_nodes and max_restarts == 0:
        log.warning(
            "this job is elastic, but --max-restarts is 0: this node will regroup when others "
            "come or go, but will exit at the first failure of its own workers; raise "
            "--max-restarts to have them restarted"
        )


async def must_regroup(membership: Membership) -> bool:
    """An agent leaves cleanly only once its workers are done, and the rest can finish too."""
    if membership.state == "outdated" and (change := await membership.changed(0)):
        return change.reason != "left"
    return membership.state != "current"


async def wait_for_regroup(membership: Membership) -> None:
    await membership.changed()
    if not await must_regroup(membership):
        await bridge.call(handle_of(membership).broken())


async def announce_stop(membership: Membership) -> None:
    """Own the failures to come. Leaving now would cut short the workers' last checkpoint."""
    with contextlib.suppress(RendezvousError, TimeoutError):
        async with asyncio.timeout(_ANNOUNCE_SECONDS):
            await membership.store.set(_STOPPING, b"")


def is_own_fault(status: int) -> bool:
    """Whether no peer can have caused this exit code. A failed collective raises, or aborts."""
    return status == -signal.SIGKILL


async def judge(membership: Membership, config: Config, own_fault: bool) -> bool:
    """`is_excused`, for a node with these settings, whose workers have just failed."""
    settings = handle_of(membership).settings  # The job may have been resized.
    least_nodes = settings.min_nodes + settings.node_unit
    if own_fault and membership.world_size >= least_nodes:
        # There is no other cause to wait for, and no other node that would use up a restart.
        return await must_regroup(membership)
    grace = _GRACE_SECONDS + (config.lease_ttl if config.lifeline_port is None else 0)
    return await is_excused(membership, least_nodes, grace)


async def is_excused(membership: Membership, least_nodes: int, grace: float) -> bool:
    """Whether this node's workers failed through no fault of their own.

    If nothing else changes the round within `grace`, the first node to report a failure uses up a
    restart. So do the others if the job cannot spare it (it has fewer than `least_nodes`): a script
    with a bug then ends on all nodes at once, and none is left to wait for the rest.
    """
    if membership.world_size == 1:
        return False
    store, me = membership.store, str(membership.rank).encode()
    try:
        first = await store.compare_set(_FIRST, b"", me) == me
        change = await membership.changed(grace if first else grace + _VERDICT_SECONDS)
        if change is None and await store.check([_STOPPING]):
            log.warning("workers failed because another node is stopping; waiting for it to leave")
            await membership.changed(_STOPPING_SECONDS)
        if not await must_regroup(membership):
            await store.set(_CHARGED, me)
            return False
        return membership.world_size >= least_nodes or not await store.check([_CHARGED])
    except RendezvousError:
        return await must_regroup(membership)
