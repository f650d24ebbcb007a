"""Finding out, before the ranks connect for training, whether they can, and on which interface."""

from asyncrdzv._rendezvous.reach.healing import Blocker, wait_until_healed
from asyncrdzv._rendezvous.reach.prober import Prober
from asyncrdzv._rendezvous.reach.survey import Route, Survey

__all__ = ["Blocker", "Prober", "Route", "Survey", "wait_until_healed"]
