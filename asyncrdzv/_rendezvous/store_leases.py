"""The leases of a round's store, where etcd checks permissions.

Since 3.4.44, 3.5.30 and 3.6.11, each put of a user who is not root checks every key that is on its
lease already. With all keys on the run's lease, a round's writes would be quadratic. Keys without
a lease would outlast a crash of all nodes. So each rank spreads its keys over small leases.
"""

import hashlib
import itertools
import random
from collections.abc import Callable, Collection

from asyncrdzv._etcd import Lease, LeaseGoneError, count_keys, ops, renew
from asyncrdzv._rendezvous.job_handle import JobHandle
from asyncrdzv._runtime import Tasks, log
from asyncrdzv._runtime.time import NEVER, Deadline, Signal
from asyncrdzv._store.scope import Scope
from asyncrdzv.errors import RendezvousError

#: The time between two renewals. A lease lasts six of these, and two of its rank's `lease_ttl`.
PERIOD = 20.0
KEYS_ON_A_LEASE = 32
#: How many keys all ranks together put on the run's lease, so that a small round needs no other.
KEYS_ON_THE_RUNS_LEASE = 64
_RENEWED_AT_ONCE = 100
_SAMPLE = 8


def wants_small_leases(job: JobHandle) -> bool:
    """Whether etcd may check this node's permissions. A certificate can name a user too."""
    cluster = job.connection.cluster
    return cluster.user != "root" and bool(cluster.user or cluster.cert)


class StoreLeases:
    """One rank's leases in a round whose ranks all use them. None lapses while the round lasts.

    A rank renews its own. Once the round is not current a rank may be missing, so those that
    remain take turns to renew everybody's. They can, since a lease's id follows from the round,
    the rank and the lease's number, and a rank's numbers have no gaps. No lease is ever revoked,
    since a write may still be on its way: they are used again, and expire after the round.
    """

    def __init__(
        self,
        scope: Scope,
        token: int,
        rank: int,
        world_size: int,
        lease_ttl: float,
        is_current: Callable[[], bool],
        tasks: Tasks,
    ) -> None:
        self._scope = scope
        self._connection = scope.connection
        self._round_id = b"%x/%d" % (scope.lease, token)
        self._rank, self._world_size = rank, world_size
        self._ttl = 6 * PERIOD + 2 * lease_ttl
        self._is_current = is_current
        self._granted: list[int] = []
        #: The lease in use, the keys that this rank has put on it, and how many it may.
        self._lease = scope.lease
        self._keys: set[bytes] = set()
        self._room = KEYS_ON_THE_RUNS_LEASE // world_size
        #: Leases that have room again, with how much; and at how many leases to look for more.
        self._roomy: list[tuple[int, int]] = []
        self._next_survey = 1
        self._switching = False
        self._switched = Signal()
        #: When a rank last renewed everybody's leases, as far as this one knows.
        self._last_turn = 0
        tasks.start(self._keep_alive())

    async def lease_for(self, keys: Collection[bytes], deadline: Deadline) -> int:
        """The lease on which to put these keys. Only the cost of the write depends on which."""
        while not self._has_room_for(keys):
            if not self._switching:
                await self._switch(deadline)
                break
            if not await self._switched.until(lambda: not self._switching, deadline):
                break
        self._keys.update(keys)
        return self._lease

    def _has_room_for(self, keys: Collection[bytes]) -> bool:
        added = sum(key not in self._keys for key in keys)
        return not added or len(self._keys) + added <= self._room

    async def _switch(self, deadline: Deadline) -> None:
        self._switching = True
        try:
            if not self._roomy and len(self._granted) >= self._next_survey:
                await self._survey(deadline)
            if self._roomy:
                self._lease, self._room = self._roomy.pop()
            else:
                lease = self._lease_of(self._rank, len(self._granted))
                await lease.grant(self._connection, deadline)
                self._granted.append(lease.id)
                self._lease, self._room = lease.id, KEYS_ON_A_LEASE
            self._keys = set()
        finally:
            self._switching = False
            self._switched.notify()

    async def _survey(self, deadline: Deadline) -> None:
        """Find the leases whose keys have gone, unless a sample shows that there are few."""
        leases = random.Random().sample(self._granted, len(self._granted))
        for asked, lease in enumerate(leases, 1):
            room = KEYS_ON_A_LEASE - await count_keys(self._connection, lease, deadline)
            if room >= KEYS_ON_A_LEASE / 2:
                self._roomy.append((lease, room))
            if deadline.passed or (asked == _SAMPLE and not self._roomy):
                break
        self._next_survey = 2 * (len(leases) - len(self._roomy))

    def _lease_of(self, rank: int, number: int) -> Lease:
        digest = hashlib.sha256(b"%s/%d/%d" % (self._round_id, rank, number)).digest()
        return Lease(self._ttl, int.from_bytes(digest[:8]))

    async def _keep_alive(self) -> None:
        scope = self._scope
        while not await scope.changed.until(lambda: scope.over, Deadline(PERIOD)):
            try:
                await self._renew(list(self._granted))
                if not self._is_current() and await self._take_the_turn():
                    await self._renew_everybodys()
            except LeaseGoneError:
                pass  # The run's, so the node is about to hear that the round is over.
            except RendezvousError as error:
                log.warning("could not renew the leases of %s, and will again: %s", scope, error)

    async def _take_the_turn(self) -> bool:
        """True unless another rank has taken one since this one last asked."""
        scope, key = self._scope, self._scope.root + b"renewed"
        mark = ops.when([ops.written_at(key, self._last_turn)], [ops.put(key, b"", scope.lease)])
        reply = await self._connection.txn(scope.fence, [mark, ops.get(key)], deadline=NEVER)
        if not reply.succeeded:
            return False
        self._last_turn = sum(kv.mod_revision for kv in reply.found[0].kvs)
        return reply.nested[0]

    async def _renew_everybodys(self) -> None:
        ranks: Collection[int] = range(self._world_size)
        for number in itertools.count():
            leases = {self._lease_of(rank, number).id: rank for rank in ranks}
            if not (ranks := [leases[each] for each in await self._renew(list(leases))]):
                return

    async def _renew(self, leases: list[int]) -> set[int]:
        alive: set[int] = set()
        for start in range(0, len(leases), _RENEWED_AT_ONCE):
            alive |= await renew(self._connection, leases[start : start + _RENEWED_AT_ONCE], PERIOD)
        return alive
