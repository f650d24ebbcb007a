"""`Membership`: one node's view of one round."""

from asyncrdzv._protocol.records import State, advances
from asyncrdzv._rendezvous.gather import Gathers
from asyncrdzv._rendezvous.reports import Change, Node, change_of, html_table
from asyncrdzv._rendezvous.tenure import Tenure
from asyncrdzv._runtime import on_loop
from asyncrdzv._runtime.time import Deadline, Default, Duration, timeout_seconds
from asyncrdzv._store import Store
from asyncrdzv._store.layout import Text
from asyncrdzv._store.session import Session


class RoundFacts:
    """What a membership knows without asking etcd."""

    _tenure: Tenure

    @property
    def rank(self) -> int:
        """This node's rank, from 0."""
        return self._tenure.rank

    @property
    def world_size(self) -> int:
        """How many ranks the round has."""
        return len(self._tenure.round.seats)

    @property
    def round(self) -> int:
        """The round's number, from 1 in each run."""
        return self._tenure.round.number

    @property
    def fencing_token(self) -> int:
        """Grows with every round, across runs too. Put it on checkpoints to spot stale writers."""
        return self._tenure.token

    @property
    def state(self) -> State:
        """`"current"`, `"outdated"`, `"broken"` or `"over"`. It only advances."""
        return self._tenure.state

    def __repr__(self) -> str:
        return (
            f"<{type(self).__name__} rank {self.rank} of {self.world_size} in {self._tenure}, "
            f"{self.state}>"
        )

    def _repr_html_(self) -> str:
        tenure = self._tenure
        caption = f"Job {tenure.site.run_id}: {self.state}, round {self.round}"
        rows = [
            (rank, seat.node_id, "this node" * (rank == self.rank))
            for rank, seat in enumerate(tenure.round.seats)
        ]
        return html_table(caption, ("rank", "node", ""), rows)


class Membership(RoundFacts):
    """This node's place in one round. `Rendezvous.join` makes it."""

    def __init__(self, tenure: Tenure, store_timeout: float, owner: object) -> None:
        self._tenure = tenure
        self._gathers = Gathers(tenure)
        self._store = Store._over(Session(tenure), store_timeout, f"of {tenure}", owner)

    @property
    def store(self) -> Store:
        """The round's own store, which starts empty and is deleted when the next round forms."""
        return self._store

    @on_loop
    async def changed(self, timeout: Duration | None = None) -> Change | None:
        """Wait until `state` is not `"current"`, and return the first cause; `None` on expiry."""
        tenure, deadline = self._tenure, Deadline(timeout_seconds("timeout", timeout))
        await tenure.changed.until(lambda: tenure.causes, deadline)
        return change_of(tenure.causes[0]) if tenure.causes else None

    @on_loop
    async def _broken(self) -> Change:
        """Wait until `state` is `"broken"` or `"over"`, and return the cause of that."""
        tenure = self._tenure
        await tenure.changed.until(lambda: advances("outdated", tenure.state))
        return change_of(next(each for each in tenure.causes if each.state != "outdated"))

    @on_loop
    async def nodes(self) -> list[Node]:
        """The round's nodes, by rank, including any that have gone since."""
        return await self._tenure.nodes(self._store._deadline())

    @on_loop
    async def barrier(
        self, name: str, timeout: Duration | Default | None = Default.TIMEOUT
    ) -> None:
        """Wait until every rank has called this with `name`. A name can be used again.

        Raises:
            StoreTimeoutError: Names the missing ranks. The next call waits for the same ones.
            StaleRoundError: The round has broken, or a missing rank has left.
        """
        await self._gathers.barrier(name, self._store._deadline(timeout))

    @on_loop
    async def all_gather(
        self, name: str, value: Text, timeout: Duration | Default | None = Default.TIMEOUT
    ) -> list[bytes]:
        """Like `barrier`, and return every rank's `value`, by rank.

        A value may have 1 MiB. A call that follows a timeout keeps the value of the first.
        """
        return await self._gathers.all_gather(name, value, self._store._deadline(timeout))
