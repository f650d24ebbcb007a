"""`Membership`: one node's view of one round."""

from asyncrdzv._protocol.records import State
from asyncrdzv._rendezvous.handles import RoundHandle
from asyncrdzv._rendezvous.reports import Change, Node, html_table
from asyncrdzv._runtime import Facade, bridge, facade_over
from asyncrdzv._runtime.time import Deadline, Default, Duration, timeout_seconds
from asyncrdzv._store import Store
from asyncrdzv._store.layout import PIECE_BYTES, Text, key_text, value_bytes


class RoundFacts(Facade[RoundHandle]):
    """What a membership knows without asking etcd."""

    @property
    def rank(self) -> int:
        """This node's rank, from 0."""
        return self._handle.rank

    @property
    def world_size(self) -> int:
        """How many ranks the round has."""
        return len(self._handle.roster)

    @property
    def round(self) -> int:
        """The round's number, from 1 in each run."""
        return self._handle.number

    @property
    def fencing_token(self) -> int:
        """Grows with every round, across runs too. Put it on checkpoints to spot stale writers."""
        return self._handle.token

    @property
    def state(self) -> State:
        """`"current"`, `"outdated"`, `"broken"` or `"over"`. It only advances."""
        return self._handle.state

    def __repr__(self) -> str:
        return (
            f"<{type(self).__name__} rank {self.rank} of {self.world_size} in {self._handle}, "
            f"{self.state}>"
        )

    def _repr_html_(self) -> str:
        caption = f"Job {self._handle.job.run_id}: {self.state}, round {self.round}"
        rows = [
            (rank, entry.node_id, "this node" * (rank == self.rank))
            for rank, entry in enumerate(self._handle.roster)
        ]
        return html_table(caption, ("rank", "node", ""), rows)


class Membership(RoundFacts):
    """This node's place in one round. `Rendezvous.join` makes it."""

    def __init__(self, round: RoundHandle) -> None:
        self._handle = round
        self._store = facade_over(Store, round.store)

    @property
    def store(self) -> Store:
        """The round's own store, which starts empty and is deleted when the next round forms."""
        return self._store

    async def changed(self, timeout: Duration | None = None) -> Change | None:
        """Wait until `state` is not `"current"`, and return the first cause; `None` on expiry."""
        return await bridge.call(
            self._handle.changed(Deadline(timeout_seconds("timeout", timeout)))
        )

    async def nodes(self) -> list[Node]:
        """The round's nodes, by rank, including any that have gone since."""
        return await bridge.call(self._handle.nodes(self._handle.store.deadline()))

    async def barrier(
        self, name: str, timeout: Duration | Default | None = Default.TIMEOUT
    ) -> None:
        """Wait until every rank has called this with `name`. A name can be used again.

        Raises:
            StoreTimeoutError: Names the missing ranks. The next call waits for the same ones.
            StaleRoundError: The round has broken, or a missing rank has left.
        """
        round = self._handle
        await bridge.call(round.barrier(key_text(name), round.store.deadline(timeout)))

    async def all_gather(
        self, name: str, value: Text, timeout: Duration | Default | None = Default.TIMEOUT
    ) -> list[bytes]:
        """Like `barrier`, and return every rank's `value`, by rank.

        A value may have 1 MiB. A call that follows a timeout keeps the value of the first.
        """
        round, raw = self._handle, value_bytes(value, PIECE_BYTES)
        return await bridge.call(
            round.all_gather(key_text(name), raw, round.store.deadline(timeout))
        )
