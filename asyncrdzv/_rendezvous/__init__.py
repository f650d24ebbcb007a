"""Joining a job, coordinating it, and observing it."""

from asyncrdzv._rendezvous.blocking import BlockingMembership, BlockingRendezvous, handle_of
from asyncrdzv._rendezvous.job import Job, list_jobs
from asyncrdzv._rendezvous.membership import Membership
from asyncrdzv._rendezvous.rendezvous import Rendezvous
from asyncrdzv._rendezvous.reports import Change, Event, Node, Status

__all__ = [
    "BlockingMembership",
    "BlockingRendezvous",
    "Change",
    "Event",
    "Job",
    "Membership",
    "Node",
    "Rendezvous",
    "Status",
    "handle_of",
    "list_jobs",
]
