"""Joining a job, and coordinating it.

A `join()` passes through these, in order:

    Rendezvous, BlockingRendezvous   the public classes; they run on the caller's thread
    NodeHandle                       what they and the adapters call; it gives a RoundHandle
    node.LocalNode                   feeds the state machine in `_protocol/life.py`, and obeys it
    node.Registration                a lease and a key: Admission writes it, ControlMirror follows
    coordinator.Coordinator          on one node only: writes the round that ControlMirror then sees
"""

from asyncrdzv._rendezvous.blocking import BlockingMembership, BlockingRendezvous
from asyncrdzv._rendezvous.handles import NodeHandle, RoundHandle
from asyncrdzv._rendezvous.job_handle import JobHandle
from asyncrdzv._rendezvous.membership import Membership
from asyncrdzv._rendezvous.node import MasterAddress
from asyncrdzv._rendezvous.rendezvous import Rendezvous
from asyncrdzv._rendezvous.reports import Change, Node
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
    "handle_of",
]
