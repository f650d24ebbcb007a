"""The one node that plans the rounds, and how it is chosen."""

from asyncrdzv._rendezvous.coordinator.election import Election

__all__ = ["Election"]
