"""How the ranks tell each other the places of the lanes that they have read.

Under `run_elastic` they do so in each commit, and at no other time. Anywhere else they do so in
each `state_dict()`.
"""

import contextlib
import time
from collections.abc import Callable, Iterator
from concurrent import futures
from contextvars import ContextVar
from typing import Any

import torch.distributed as dist

from asyncrdzv._runtime.time import Deadline
from asyncrdzv.errors import ConfigError
from asyncrdzv.torch._c10d.collectives import Collectives

#: How long a rank waits for a second one, before it takes its call for a mistake.
ALONE_SECONDS = 30.0
_LOOK_SECONDS = 0.02
_PRESENT = "asyncrdzv/stream/present"

_gather: ContextVar[Callable[[Any], list[Any]] | None] = ContextVar("gather", default=None)


def pool(message: Any, *, is_split: bool) -> list[Any]:
    """Every rank's message, or none if this is not the time. `is_split` if others read too."""
    if not (is_split and dist.is_initialized() and dist.get_world_size() > 1):
        return [message]
    return (_gather.get() or _meet_and_gather)(message)


def only_in_commits() -> contextlib.AbstractContextManager[None]:
    """The block of a round, in which a rank may look at its state by itself."""
    return _gathering(lambda _: [])


@contextlib.contextmanager
def in_a_commit(group: Collectives) -> Iterator[None]:
    """The block that prepares a commit. A collective's failure is raised only at its end.

    Without `copy_weights` the step cannot be undone, so its commit must be prepared all the same.
    The places of the commit before serve for it.
    """
    failures: list[Exception] = []

    def gather(message: Any) -> list[Any]:
        try:
            return [] if failures else group.gather(message)
        except Exception as error:
            failures.append(error)
            return []

    with _gathering(gather):
        yield
    if failures:
        raise failures.pop()


@contextlib.contextmanager
def _gathering(gather: Callable[[Any], list[Any]]) -> Iterator[None]:
    token = _gather.set(gather)
    try:
        yield
    finally:
        _gather.reset(token)


def _meet_and_gather(message: Any) -> list[Any]:
    """Meet in the store first, since a collective that one rank makes alone hangs or crashes."""
    assert dist.group.WORLD
    store: Any = dist.group.WORLD.get_group_store()
    size = dist.get_world_size()
    group = Collectives(futures.Future(), store.timeout)
    alone, incomplete = Deadline(ALONE_SECONDS), Deadline(store.timeout.total_seconds())
    present = store.add(_PRESENT, 1)
    try:
        while present < size:
            if (deadline := alone if present == 1 else incomplete).passed:
                raise ConfigError(
                    f"ElasticStream.state_dict() is a collective, and only {present} of {size} "
                    f"ranks called it within {deadline.seconds:g} s; call it on every rank, not "
                    "under `if rank == 0`, and after a dist.barrier() if some may be that late"
                )
            time.sleep(_LOOK_SECONDS)
            present = store.add(_PRESENT, 0)
        group.table()  # All have seen the full count, before any takes itself out of it.
    finally:
        store.add(_PRESENT, -1)
    return group.gather(message)
