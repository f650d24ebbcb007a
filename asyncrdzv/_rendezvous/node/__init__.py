"""This process's own node: its phases, its registration, and its copy of the job's keys."""

from asyncrdzv._rendezvous.node.local_node import HASTY, PATIENT, LocalNode
from asyncrdzv._rendezvous.node.registration import MasterAddress

__all__ = ["HASTY", "PATIENT", "LocalNode", "MasterAddress"]
