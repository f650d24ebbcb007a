"""The rendezvous without `await`."""

import functools
import os
from collections.abc import Callable
from typing import Any, Concatenate, ParamSpec, Self

from asyncrdzv._rendezvous import environment
from asyncrdzv._rendezvous.handles import NodeHandle, RoundHandle
from asyncrdzv._rendezvous.membership import Membership, RoundFacts
from asyncrdzv._rendezvous.rendezvous import Rendezvous
from asyncrdzv._runtime import Facade, blocking, bridge, facade_over, handle_of
from asyncrdzv._store import BlockingStore

P = ParamSpec("P")


class BlockingMembership(RoundFacts):
    """`Membership` without `await`."""

    def __init__(self, round: RoundHandle) -> None:
        self._handle = round
        self._store = facade_over(BlockingStore, round.store)

    @property
    def store(self) -> BlockingStore:
        """The round's own store."""
        return self._store

    changed = blocking(Membership.changed)
    nodes = blocking(Membership.nodes)
    barrier = blocking(Membership.barrier)
    all_gather = blocking(Membership.all_gather)


def _arguments_of(
    _: Callable[P, Rendezvous],
) -> Callable[[Callable[..., None]], Callable[Concatenate[Any, P], None]]:
    """Gives an `__init__` the signature of `Rendezvous`, for type checkers and for `help`."""
    return functools.wraps(Rendezvous.__init__)


class BlockingRendezvous(Facade[NodeHandle]):
    """`Rendezvous` without `await`, with the same arguments. Ctrl-C ends any call at once."""

    @_arguments_of(Rendezvous)
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._handle = handle_of(Rendezvous(*args, **kwargs))

    @classmethod
    def from_env(cls, **overrides: Any) -> Self:
        """As `Rendezvous.from_env`."""
        return environment.build(cls, os.environ, overrides)

    @property
    def run_id(self) -> str:
        """The job's name."""
        return self._handle.job.run_id

    @property
    def node_id(self) -> str:
        """This node's name."""
        return self._handle.config.node_id

    @property
    def node_range(self) -> tuple[int, int]:
        """The `min_nodes` and `max_nodes` that this node was given. A resize changes neither."""
        return self._handle.config.settings.min_nodes, self._handle.config.settings.max_nodes

    def __repr__(self) -> str:
        return f"<BlockingRendezvous of {self._handle}>"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        bridge.block(self._handle.exit(error))

    def join(self) -> BlockingMembership:
        """Give up the present round, if any, and wait for the next. Interrupting this leaves."""
        return BlockingMembership(self._handle.join_blocking())

    leave = blocking(Rendezvous.leave)
    finish = blocking(Rendezvous.finish)
