"""One node's part in one round: its rank, the round's state, and the fence of its store."""

from collections.abc import Callable, Iterable, Sequence

from attrs import evolve

from asyncrdzv._etcd import CompactedError, KeyValue, ops
from asyncrdzv._etcd.ops import Op
from asyncrdzv._protocol.records import (
    LOSSES,
    Cause,
    Changes,
    Member,
    Reason,
    Round,
    State,
    advances,
    decode,
)
from asyncrdzv._rendezvous.job_handle import JobHandle, Listed
from asyncrdzv._rendezvous.reports import Node, change_of, node_of
from asyncrdzv._rendezvous.store_leases import StoreLeases
from asyncrdzv._runtime import Tasks, log
from asyncrdzv._runtime.time import Deadline, Signal
from asyncrdzv._store.scope import Scope
from asyncrdzv.errors import StaleRoundError


class RoundState(Scope):
    """What one node knows of a round in which it has a rank. `state` only advances."""

    def __init__(
        self,
        job: JobHandle,
        me: Member,
        record: Round,
        key: KeyValue,
        tasks: Tasks,
        on_refusal: Callable[["RoundState"], None],
    ) -> None:
        self.job = job
        self.me = me
        self.record = record
        self.number = record.number
        self.token = key.mod_revision
        self.rank = record.ranks[me.registration]
        self.state: State = "current"
        #: One for each state that has been reached, in order.
        self.causes: list[Cause] = []
        #: This rank has dropped out of collectives that the others may still be in.
        self.abandoned = False
        #: Those of its registration.
        self.tasks = tasks
        #: The node's copy of the job's `control/` keys, as of the last news in this round.
        self.control: Listed = {}
        self.control_changed = Signal()
        self._on_refusal = on_refusal
        #: The ranks whose loss has been logged.
        self._logged: set[int | None] = {self.rank}
        self._nodes: tuple[Node, ...] | None = None
        self._leases: StoreLeases | None = None
        fence = [
            ops.written_at(key.key, self.token),
            ops.held_by(job.keys.member(me.node_id), me.registration),
        ]
        super().__init__(job.connection, job.keys.round_root(record.number), key.lease, fence)
        log.info("%s: %r has rank %d of %d", self, me.node_id, self.rank, len(record.roster))

    def __str__(self) -> str:
        return f"round {self.number} of {self.job}"

    @property
    def abandoned_key(self) -> bytes:
        return self.root + b"abandoned"

    def follow(self, changes: Changes, control: Listed) -> None:
        """Take in what has been written about this round."""
        self.control = control
        self.control_changed.notify()
        for cause in changes.causes:
            self.advance(cause)
        self.log_losses(changes.lost)

    def advance(self, cause: Cause) -> None:
        advanced = advances(self.state, cause.state)
        if advanced:
            self.state = cause.state
            self.causes.append(cause)
            self.changed.notify()
        if cause.reason in LOSSES:
            self.log_losses([cause])
        elif advanced and cause.state != "over":
            log.info("%s is %s: %s", self, cause.state, change_of(cause))

    def log_losses(self, causes: Iterable[Cause]) -> None:
        """Warn once of each lost rank, even if this node had given the round up before it heard."""
        for cause in causes:
            if nodes := tuple(each for each in cause.nodes if each[1] not in self._logged):
                self._logged.update(rank for _, rank in nodes)
                log.warning("%s is broken: %s", self, change_of(evolve(cause, nodes=nodes)))

    def advance_by_self(self, state: State, reason: Reason) -> None:
        self.advance(Cause(state, reason, ((self.me, self.rank),)))

    # What the store asks of its `Scope`

    @property
    def over(self) -> bool:
        return self.state == "over"

    def futility(self) -> StaleRoundError | None:
        if not advances("outdated", self.state):
            return None
        return StaleRoundError(
            f"{self} is {self.state}: {change_of(self.causes[-1])}; call join() for the next round"
        )

    def use_small_leases(self, lease_ttl: float) -> None:
        size, tasks = len(self.record.roster), self.tasks
        self._leases = StoreLeases(
            self, self.token, self.rank, size, lease_ttl, lambda: self.state == "current", tasks
        )

    async def attach(self, parts: Sequence[Op], deadline: Deadline, *markers: bytes) -> int:
        if self._leases is None:
            return 0
        puts = list(ops.puts(parts))
        lease = await self._leases.lease_for([*markers, *(put["key"] for put in puts)], deadline)
        for put in puts:
            put["lease"] = lease
        return lease

    async def writer_lease(self, deadline: Deadline) -> int:
        return self.lease

    def refused(self, lease: int = 0) -> None:
        self._on_refusal(self)

    # For `Membership.nodes`

    async def nodes(self, deadline: Deadline) -> list[Node]:
        """The roster has only ids, so hosts and meta come from the members' keys at the commit."""
        if self._nodes is None:
            members = self.job.members
            try:
                get = ops.get(members, revision=self.token)
                reply = await self.connection.read(get, deadline=deadline)
            except CompactedError:
                reply = await self.connection.read(ops.get(members), deadline=deadline)
            known = {m.registration: m for cause in self.causes for m, _ in cause.nodes}
            for kv in reply.found[0].kvs:
                if kv.lease in self.record.ranks:
                    known[kv.lease] = decode(Member.load, kv.key, kv.value)
            self._nodes = tuple(
                node_of(known.get(entry.registration) or Member(entry.node_id, 0), rank)
                for rank, entry in enumerate(self.record.roster)
            )
        return list(self._nodes)
