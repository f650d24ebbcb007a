"""Joining a job, and coordinating it.

A `join()` passes through these, in order:

    Rendezvous, BlockingRendezvous   the public classes, which cross the bridge to the loop
    NodeHandle                       what they and the adapters call; it gives a RoundHandle
    node.LocalNode                   feeds the state machine in `_protocol/life.py`, and obeys it
    node.Registration                a lease and a key, which Admission writes
    coordinator.Coordinator          on the node that wins the Election: asks the Planner, and
                                     writes the round
    node.ControlMirror               sees the round on every node; Registration tells LocalNode

After a death, a `lifeline.WatchedNode` revokes the lease, the Coordinator announces that, each
RoundState breaks, and the next `join()` gives the round up. Only the adapters use `reach` and
`stalls`.
"""

from asyncrdzv._rendezvous.blocking import BlockingMembership, BlockingRendezvous
from asyncrdzv._rendezvous.handles import NodeHandle, RoundHandle
from asyncrdzv._rendezvous.job_handle import JobHandle
from asyncrdzv._rendezvous.membership import Membership
from asyncrdzv._rendezvous.node import MasterAddress
from asyncrdzv._rendezvous.rendezvous import Rendezvous
from asyncrdzv._rendezvous.reports import Change, Node, Stall
from asyncrdzv._runtime import handle_of

__all__ = [
    "BlockingMembership",
    "BlockingRendezvous",
    "Change",
    "JobHandle",
    "MasterAddress",
    "Membership",
    "Node",
    "NodeHandle",
    "Rendezvous",
    "RoundHandle",
    "Stall",
    "handle_of",
]
