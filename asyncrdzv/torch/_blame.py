"""When an agent restarts its workers, and who pays for it: one failure takes down all workers."""

from asyncrdzv._rendezvous import BlockingMembership
from asyncrdzv.errors import RendezvousError

#: How long the news of a lost node may trail the failure that it causes. A signalled agent
#: stops its workers first, and leaves afterwards.
_GRACE_SECONDS = 1.0
_VERDICT_SECONDS = 10.0

_FIRST = "asyncrdzv/failure/first"
_CHARGED = "asyncrdzv/failure/charged"


def must_regroup(membership: BlockingMembership) -> bool:
    """An agent leaves cleanly only once its workers are done, and the rest can finish too."""
    if membership.state == "outdated" and (change := membership.changed(0)):
        return change.reason != "left"
    return membership.state != "current"


def is_excused(membership: BlockingMembership, least_nodes: int) -> bool:
    """Whether this node's workers failed through no fault of their own.

    If nothing else has changed the round, the first node to report a failure pays. The others
    pay too if the job cannot spare it (it has fewer than `least_nodes`): a script with a bug
    then ends on all nodes at once, and none is left to wait for the rest.
    """
    if membership.world_size == 1:
        return False
    store, me = membership.store, str(membership.rank).encode()
    try:
        first = store.compare_set(_FIRST, b"", me) == me
        membership.changed(_GRACE_SECONDS if first else _VERDICT_SECONDS)
        if not must_regroup(membership):
            store.set(_CHARGED, me)
            return False
        return membership.world_size >= least_nodes or not store.check([_CHARGED])
    except RendezvousError:
        return must_regroup(membership)
