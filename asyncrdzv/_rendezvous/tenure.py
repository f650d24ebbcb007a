"""One node's part in one round: its rank, the round's state, and the fence of its store."""

import logging
from collections.abc import Callable

from asyncrdzv._etcd import CompactedError, KeyValue, ops
from asyncrdzv._protocol.records import Cause, Member, Reason, Round, State, advances, decode
from asyncrdzv._rendezvous.reports import Node, change_of, node_of
from asyncrdzv._rendezvous.site import Site
from asyncrdzv._runtime import log
from asyncrdzv._runtime.time import Deadline
from asyncrdzv._store.scope import Scope
from asyncrdzv.errors import StaleRoundError


class Tenure(Scope):
    def __init__(
        self,
        site: Site,
        me: Member,
        round: Round,
        key: KeyValue,
        on_refusal: Callable[["Tenure"], None],
    ) -> None:
        self.site = site
        self.me = me
        self.round = round
        self.roster = round.seats
        self.token = key.mod_revision
        self.rank = round.ranks[me.registration]
        self.state: State = "current"
        #: One for each state that has been reached, in order.
        self.causes: list[Cause] = []
        self._on_refusal = on_refusal
        self._nodes: tuple[Node, ...] | None = None
        fence = [
            ops.written_at(key.key, self.token),
            ops.held_by(site.keys.member(me.node_id), me.registration),
        ]
        super().__init__(site.connection, site.keys.round_root(round.number), key.lease, fence)
        log.info("%s: %r has rank %d of %d", self, me.node_id, self.rank, len(round.seats))

    def __str__(self) -> str:
        return f"round {self.round.number} of {self.site}"

    def advance(self, cause: Cause) -> None:
        if advances(self.state, cause.state):
            self.state = cause.state
            self.causes.append(cause)
            if cause.state != "over":
                level = logging.WARNING if cause.reason in ("died", "evicted") else logging.INFO
                log.log(level, "%s is %s: %s", self, cause.state, change_of(cause))
            self.changed.notify()

    def advance_by_self(self, state: State, reason: Reason) -> None:
        self.advance(Cause(state, reason, ((self.me, self.rank),)))

    @property
    def over(self) -> bool:
        return self.state == "over"

    def futility(self) -> StaleRoundError | None:
        if not advances("outdated", self.state):
            return None
        return StaleRoundError(
            f"{self} is {self.state}: {change_of(self.causes[-1])}; call join() for the next round"
        )

    async def writer_lease(self, deadline: Deadline) -> int:
        return self.lease

    def refused(self, lease: int = 0) -> None:
        self._on_refusal(self)

    async def nodes(self, deadline: Deadline) -> list[Node]:
        """The roster has only ids, so hosts and meta come from the members' keys at the commit."""
        if self._nodes is None:
            members = self.site.members
            try:
                get = ops.get(members, revision=self.token)
                reply = await self.connection.read(get, deadline=deadline)
            except CompactedError:
                reply = await self.connection.read(ops.get(members), deadline=deadline)
            known = {m.registration: m for cause in self.causes for m, _ in cause.nodes}
            for kv in reply.found[0].kvs:
                if kv.lease in self.round.ranks:
                    known[kv.lease] = decode(Member.load, kv.key, kv.value)
            self._nodes = tuple(
                node_of(known.get(seat.registration) or Member(seat.node_id, 0), rank)
                for rank, seat in enumerate(self.round.seats)
            )
        return list(self._nodes)
