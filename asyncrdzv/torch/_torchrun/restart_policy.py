"""When an agent restarts its workers, and whether that counts against its `--max-restarts`.

One failure takes down the workers of all nodes, so the agents must find out whose it was.
"""

import asyncio
import contextlib

from asyncrdzv._rendezvous import BlockingMembership
from asyncrdzv._runtime import bridge, facade_over, handle_of, log
from asyncrdzv._store import Store
from asyncrdzv.errors import RendezvousError

#: How long the lifeline's news of a dead node may trail the failure that it causes.
GRACE_SECONDS = 1.0
#: How much longer the others wait for the first node to act on its failure.
_VERDICT_SECONDS = 10.0
#: Twice what torchrun gives workers to end after SIGTERM and then after SIGKILL.
_STOPPING_SECONDS = 120.0
_ANNOUNCE_SECONDS = 1.0

_FIRST = "asyncrdzv/failure/first"
_CHARGED = "asyncrdzv/failure/charged"
_STOPPING = "asyncrdzv/failure/stopping"


def must_regroup(membership: BlockingMembership) -> bool:
    """An agent leaves cleanly only once its workers are done, and the rest can finish too."""
    if membership.state == "outdated" and (change := membership.changed(0)):
        return change.reason != "left"
    return membership.state != "current"


def announce_stop(membership: BlockingMembership) -> None:
    """Own the failures to come. Leaving now would cut short the workers' last checkpoint."""
    store = facade_over(Store, handle_of(membership).store)

    async def announce() -> None:
        async with asyncio.timeout(_ANNOUNCE_SECONDS):
            await store.set(_STOPPING, b"")

    with contextlib.suppress(RendezvousError, TimeoutError):
        bridge.block(announce())


def is_excused(membership: BlockingMembership, least_nodes: int, grace: float) -> bool:
    """Whether this node's workers failed through no fault of their own.

    If nothing else changes the round within `grace`, the first node to report a failure pays. The
    others pay too if the job cannot spare it (it has fewer than `least_nodes`): a script with a
    bug then ends on all nodes at once, and none is left to wait for the rest.
    """
    if membership.world_size == 1:
        return False
    store, me = membership.store, str(membership.rank).encode()
    try:
        first = store.compare_set(_FIRST, b"", me) == me
        change = membership.changed(grace if first else grace + _VERDICT_SECONDS)
        if change is None and store.check([_STOPPING]):
            log.warning("workers failed because another node is stopping; waiting for it to leave")
            membership.changed(_STOPPING_SECONDS)
        if not must_regroup(membership):
            store.set(_CHARGED, me)
            return False
        return membership.world_size >= least_nodes or not store.check([_CHARGED])
    except RendezvousError:
        return must_regroup(membership)
