"""Where a store's keys live, and on what terms it may touch them."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from asyncrdzv._etcd import Connection, Lease, keep_alive, revoke
from asyncrdzv._etcd.ops import Compare, Op
from asyncrdzv._runtime import Task, bridge, log
from asyncrdzv._runtime.time import Deadline, Signal
from asyncrdzv.errors import RendezvousError

_WRITER_TTL = 60


class Scope(ABC):
    """The keys under one root. A request touches them only while the fence holds."""

    def __init__(
        self, connection: Connection, root: bytes, lease: int, fence: Sequence[Compare]
    ) -> None:
        self.connection = connection
        self.root = root
        #: The lease of the data, or 0. `attach` may pick another.
        self.lease = lease
        #: Every request compares these.
        self.fence = fence
        #: Notified when `over` or `futility` may answer differently.
        self.changed = Signal()

    @property
    def over(self) -> bool:
        """Whether the fence is known to fail. `futility` then has the error."""
        return False

    def check(self) -> None:
        if self.over and (error := self.futility()):
            raise error

    def futility(self) -> RendezvousError | None:
        """The error for a wait whose key is absent now, if no key can be counted on to come."""
        return None

    async def attach(self, parts: Sequence[Op], deadline: Deadline, *markers: bytes) -> int:
        """Move the puts in `parts` to a cheaper lease, and return it for `markers`; or return 0."""
        return 0

    @abstractmethod
    async def writer_lease(self, deadline: Deadline) -> int:
        """The lease for the markers that make each write apply once."""

    @abstractmethod
    def refused(self, lease: int = 0) -> None:
        """etcd says that the fence has failed, or that `lease` is gone."""

    async def close(self) -> None:  # noqa: B027
        """Release what the scope holds in etcd."""


class Standalone(Scope):
    """Data that stays. Only the markers have a lease, which the first write takes out."""

    def __init__(self, connection: Connection, root: bytes) -> None:
        super().__init__(connection, root, 0, ())
        self._writer = 0
        self._renewal: Task | None = None

    async def writer_lease(self, deadline: Deadline) -> int:
        if not self._writer:
            lease = Lease(_WRITER_TTL)
            await lease.grant(self.connection, deadline)
            if not self._writer:  # Of concurrent first writes, one wins; the other leases expire.
                self._writer = lease.id
                self._renewal = self.connection.tasks.start(
                    keep_alive(self.connection, lease.id, lease.ttl)
                )
                bridge.users.add(self.close)
        return self._writer

    def refused(self, lease: int = 0) -> None:
        if self._renewal and lease == self._writer:
            self._renewal.cancel()
            self._writer, self._renewal = 0, None
            bridge.users.discard(self.close)

    async def close(self) -> None:
        if lease := self._writer:
            self.refused(lease)
            try:
                await revoke(self.connection, lease, Deadline(0))
            except RendezvousError as error:
                log.debug("a store's lease is left to expire: %s", error)
