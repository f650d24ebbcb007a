"""Named places inside `run_elastic` at which a node's process can run a fault of the test's."""

import itertools

from asyncrdzv.torch._c10d.collectives import Collectives
from asyncrdzv.torch._checkpoint import format as checkpoint_format
from asyncrdzv.torch._loop import round
from asyncrdzv.torch._snapshot.background import BackgroundGroup, BackgroundPeers
from asyncrdzv.torch._snapshot.store import SnapshotStore

PLACES = {
    "connect": (round, "find_route"),
    "broadcast": (Collectives, "broadcast"),
    "exchange": (Collectives, "exchange"),
    "gather": (Collectives, "gather"),
    "vote": (Collectives, "vote"),
    "publish": (SnapshotStore, "publish"),
    "connect in the background": (BackgroundGroup, "connect"),
    "agree in the background": (BackgroundPeers, "all_agree"),
    "close the background": (BackgroundGroup, "close"),
    "write checkpoint": (checkpoint_format, "write"),
}


def before(place, fault, *, skip=0, when=lambda *args: True):
    """Call `fault` at `place` whenever `when` holds for its arguments, but the first few times."""
    owner, name = PLACES[place]
    real, hits = getattr(owner, name), itertools.count()

    def with_fault(*args):
        if when(*args) and next(hits) >= skip:
            fault()
        return real(*args)

    setattr(owner, name, with_fault)


def after(place, fault, *, when=lambda *args: True):
    """Call `fault` with the arguments of `place`, once that has done its work."""
    owner, name = PLACES[place]
    real = getattr(owner, name)

    def with_fault(*args):
        result = real(*args)
        if when(*args):
            fault(*args)
        return result

    setattr(owner, name, with_fault)
