"""A job's place in etcd, and the writes that both its nodes and its operators make."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Protocol, TypeVar

from asyncrdzv._etcd import (
    FullError,
    KeyValue,
    Lease,
    LeaseGoneError,
    Span,
    Url,
    connect,
    ops,
    revoke,
)
from asyncrdzv._etcd.ops import Compare, Op
from asyncrdzv._protocol.keys import JobKeys, checked_id
from asyncrdzv._protocol.records import Departure, How, Member, Ousted, encode
from asyncrdzv._runtime import log
from asyncrdzv._runtime.time import Deadline
from asyncrdzv.errors import JobFinishedError, RendezvousError

T = TypeVar("T")
Listed = Mapping[bytes, KeyValue]

_FULL_PAUSE = 1.0


class Record(Protocol):
    """Anything from `_protocol/records.py`."""

    def dump(self) -> object: ...


def put(key: bytes, record: Record, lease: int) -> Op:
    return ops.put(key, encode(record.dump()), lease)


class JobHandle:
    """The names of one job's keys, and the connection to their etcd. It keeps no state."""

    def __init__(self, url: Url, run_id: str) -> None:
        self.url = url
        self.run_id = checked_id("run_id", run_id)
        self.keys = keys = JobKeys(url.prefix, run_id)
        self.connection = connect(url.cluster)
        self.control = Span.under(keys.control)
        self.members = Span.under(keys.members)
        #: The members, and the marks of those that went.
        self.comings_and_goings = Span(keys.evictions, keys.after_members)
        #: All but the rounds' stores.
        self.overview = Span(keys.control, keys.after_members)

    def __str__(self) -> str:
        return f"job {self.run_id!r}"

    def finished_error(self) -> JobFinishedError:
        return JobFinishedError(
            f"{self} has finished; a new run can start once its nodes have left and its linger has "
            "passed, or at once under another run_id"
        )

    def same(self, key: bytes, listed: Listed) -> Compare:
        """`key` is still the one that was listed, or still absent."""
        return ops.created_at(key, listed[key].create_revision if key in listed else 0)

    def eviction(self, how: How, registration: int, run_lease: int) -> list[Op]:
        """Bar a registration for good, and tell it so. The caller deals with its member key."""
        return [
            put(self.keys.evicted(registration), Departure(how, registration), run_lease),
            put(self.keys.ousted, Ousted(how, (registration,)), run_lease),
        ]

    async def outlast_full(self, request: Callable[[], Awaitable[T]], deadline: Deadline) -> T:
        """Make `request` again for as long as etcd is full, which only an operator can mend."""
        warned = False
        while True:
            try:
                return await request()
            except FullError as error:
                if deadline.passed:
                    raise
                if not warned:
                    log.error("%s waits, for at most join_timeout: %s", self, error)
                warned = True
            await asyncio.sleep(min(_FULL_PAUSE, deadline.remaining))

    async def evict(self, how: How, holder: KeyValue, run: KeyValue, deadline: Deadline) -> bool:
        """False if `holder` had gone already."""
        reply = await self.connection.txn(
            [ops.held_by(holder.key, holder.lease), ops.held_by(run.key, run.lease)],
            [*self.eviction(how, holder.lease, run.lease), ops.delete(holder.key)],
            [ops.get(self.keys.evicted(holder.lease))],
            deadline=deadline,
        )
        if evicted := reply.succeeded or bool(reply.by_key()):
            await revoke(self.connection, holder.lease, deadline)
        return evicted

    async def depart(
        self, member: Member, mark: Departure | None, mark_lease: int, deadline: Deadline
    ) -> None:
        """Delete a node's key and revoke its lease. The last node to go deletes the run."""
        keys, key = self.keys, self.keys.member(member.node_id)
        parts = [put(keys.left(member.registration), mark, mark_lease)] if mark else []
        parts += ops.delete(key), ops.get(keys.run), ops.get(self.members, limit=1)
        try:
            mine = ops.held_by(key, member.registration)
            reply = await self.connection.txn([mine], parts, deadline=deadline)
        except LeaseGoneError:
            reply = None
        await revoke(self.connection, member.registration, deadline)
        if reply and reply.succeeded and not reply.found[1].count:
            await self.wipe(reply.by_key(), [ops.absent(self.members)], deadline)

    async def finish(
        self, run: KeyValue, only_if: Sequence[Compare], linger: float, deadline: Deadline
    ) -> bool:
        """False if the run has gone, or `only_if` has failed."""
        keys, lease = self.keys, Lease(linger)
        parts = [ops.when([ops.absent(keys.finished)], [ops.put(keys.finished, b"{}", run.lease)])]
        if linger:
            await lease.grant(self.connection, deadline)
            parts.append(
                ops.when([ops.absent(keys.linger)], [ops.put(keys.linger, b"{}", lease.id)])
            )
        compares = [ops.created_at(keys.run, run.create_revision), *only_if]
        return (await self.connection.txn(compares, parts, deadline=deadline)).succeeded

    async def wipe(self, listed: Listed, only_if: Sequence[Compare], deadline: Deadline) -> bool:
        """Delete the run that was listed. `linger` outlives it."""
        keys = self.keys
        around = Span(keys.root, keys.linger), Span(keys.linger + b"\0", Span.under(keys.root).end)
        compares = [self.same(keys.run, listed), *only_if]
        reply = await self.connection.txn(compares, map(ops.delete, around), deadline=deadline)
        if reply.succeeded and (run := listed.get(keys.run)) and run.lease:
            await revoke(self.connection, run.lease, deadline)
        return reply.succeeded

    async def try_to_revoke(self, lease: int, seconds: float) -> bool:
        """False if the lease is left to expire."""
        try:
            await revoke(self.connection, lease, Deadline(seconds))
        except RendezvousError as error:
            log.debug("%s: a lease is left to expire: %s", self, error)
            return False
        return True

    def revoke_soon(self, lease: int, seconds: float) -> None:
        self.connection.tasks.start(self.try_to_revoke(lease, seconds))
