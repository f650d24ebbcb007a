"""The rendezvous without `await`."""

import functools
from collections.abc import Callable
from typing import Any, Concatenate, ParamSpec, Self

from asyncrdzv import _runtime
from asyncrdzv._rendezvous.membership import Membership, RoundFacts
from asyncrdzv._rendezvous.registration import Offer
from asyncrdzv._rendezvous.rendezvous import Rendezvous
from asyncrdzv._rendezvous.tenure import Tenure
from asyncrdzv._runtime import blocking
from asyncrdzv._store import BlockingStore
from asyncrdzv.errors import RendezvousError

P = ParamSpec("P")


class BlockingMembership(RoundFacts):
    """`Membership` without `await`."""

    def __init__(self, membership: Membership) -> None:
        self._async = membership
        self._tenure = membership._tenure
        self._store = BlockingStore._wrap(membership.store)

    @property
    def store(self) -> BlockingStore:
        """The round's own store."""
        return self._store

    changed = blocking(Membership.changed)
    nodes = blocking(Membership.nodes)
    barrier = blocking(Membership.barrier)
    all_gather = blocking(Membership.all_gather)


def handle_of(membership: BlockingMembership) -> Tenure:
    return membership._tenure


def _arguments_of(
    _: Callable[P, Rendezvous],
) -> Callable[[Callable[..., None]], Callable[Concatenate[Any, P], None]]:
    """Gives an `__init__` the signature of `Rendezvous`, for type checkers and for `help`."""
    return functools.wraps(Rendezvous.__init__)


class BlockingRendezvous:
    """`Rendezvous` without `await`, with the same arguments. Ctrl-C ends any call at once."""

    @_arguments_of(Rendezvous)
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._async = Rendezvous(*args, **kwargs)

    @property
    def run_id(self) -> str:
        """The job's name."""
        return self._async.run_id

    @property
    def node_id(self) -> str:
        """This node's name."""
        return self._async.node_id

    def __repr__(self) -> str:
        return f"<BlockingRendezvous {self._async._label}>"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        _runtime.block(self._async._exit(error))

    def join(self) -> BlockingMembership:
        """Give up the present round, if any, and wait for the next. Interrupting this leaves."""
        return self._join(None)

    def _join(self, offer: Offer | None) -> BlockingMembership:
        try:
            tenure = _runtime.block(self._async._node.join(offer))
            return BlockingMembership(self._async._membership(tenure))
        except RendezvousError:
            raise
        except BaseException:
            _runtime.block(self._async._hurry_away(clean=True))
            raise

    leave = blocking(Rendezvous.leave)
    finish = blocking(Rendezvous.finish)
