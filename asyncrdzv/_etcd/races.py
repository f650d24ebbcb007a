"""The bound on loops that read, write, and start over when another writer came in between."""

import itertools
from collections.abc import Iterator

from asyncrdzv._runtime.time import Deadline
from asyncrdzv.errors import RendezvousError

#: Even a timeout of 0 leaves room for the steps that nobody disturbs.
_LEAST_LAPS = 4


def laps(
    deadline: Deadline, doing: str, error: type[RendezvousError] = RendezvousError
) -> Iterator[int]:
    """Counts from 1, and never ends but by raising `error` once the deadline has passed."""
    for lap in itertools.count(1):
        if lap > _LEAST_LAPS and deadline.passed:
            raise error(
                f"gave up {doing} after {deadline.seconds:g} s, because etcd's keys or history "
                "changed before each try was through; try again, or raise the timeout"
            )
        yield lap
