"""A job's place in etcd, and the writes that both its nodes and its operators make."""

import asyncio
import hashlib
import time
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
from asyncrdzv._protocol.history import MOST_DETAIL, ExitReason, FailedCheck, Origin
from asyncrdzv._protocol.keys import HistoryKeys, JobKeys, checked_id
from asyncrdzv._protocol.records import Departure, How, Member, Ousted, encode
from asyncrdzv._runtime import log
from asyncrdzv._runtime.text import redacted
from asyncrdzv._runtime.time import Deadline
from asyncrdzv.errors import JobFinishedError, RendezvousError

T = TypeVar("T")
Listed = Mapping[bytes, KeyValue]

_FULL_PAUSE = 1.0
#: A week, and the hour between two renewals.
_HISTORY_TTL = 7 * 86_400 + 3600


class Record(Protocol):
    """Any record of `_protocol`."""

    def dump(self) -> object: ...


def put(key: bytes, record: Record, lease: int) -> Op:
    return ops.put(key, encode(record.dump()), lease)


class JobHandle:
    """The names of one job's keys, and the connection to their etcd. It keeps no state."""

    def __init__(self, url: Url, run_id: str) -> None:
        self.url = url
        self.run_id = checked_id("run_id", run_id)
        self.keys = keys = JobKeys(url.prefix, run_id)
        self.history_keys = HistoryKeys(url.prefix, run_id)
        #: The same for every run of the job, so that each one keeps the earlier ones' history too.
        self.history_lease = Lease(
            _HISTORY_TTL, int.from_bytes(hashlib.sha256(self.history_keys.root).digest())
        )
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

    def exit_reason(
        self, registration: int, exit_reason: ExitReason | None, lease: int
    ) -> list[Op]:
        return [put(self.keys.exit_reason(registration), exit_reason, lease)] if exit_reason else []

    def leaving_out(self, node_id: str, registration: int, run_lease: int) -> list[Op]:
        """Remove a member that hangs. It may come back. The caller writes the `Ousted` notice."""
        mark = put(self.keys.left(registration), Departure("straggled", registration), run_lease)
        return [mark, ops.delete(self.keys.member(node_id))]

    async def depart(self, member: Member, notes: Sequence[Op], deadline: Deadline) -> bool:
        """Delete a node's key, write its `notes` and revoke its lease.

        True if it was the last to go, and so has deleted the run.
        """
        keys, key = self.keys, self.keys.member(member.node_id)
        parts = [*notes, ops.delete(key), ops.get(keys.run), ops.get(self.members, limit=1)]
        try:
            mine = ops.held_by(key, member.registration)
            reply = await self.connection.txn([mine], parts, deadline=deadline)
        except LeaseGoneError:
            reply = None
        await revoke(self.connection, member.registration, deadline)
        if reply and reply.succeeded and not reply.found[1].count:
            return await self.wipe(reply.by_key(), [ops.absent(self.members)], deadline)
        return False

    async def add_to_history(
        self, token: int, origin: Origin, part: str, record: Record, deadline: Deadline
    ) -> None:
        """Add to the slot of the round with `token`. A failure costs only that note."""
        keys = self.history_keys
        its_slot = ops.written_at(keys.part(origin.slot, "round"), token)
        note = put(keys.part(origin.slot, part), record, self.history_lease.id)
        try:
            await self.connection.txn([its_slot], [note], deadline=deadline)
        except RendezvousError as error:
            log.debug("%s: could not add to its history: %s", self, error)

    async def note_failed_check(self, host: str, detail: str, deadline: Deadline) -> None:
        """Tell the history, which keeps each host's latest. A failure costs only that note."""
        exit_reason = ExitReason.of("unhealthy", self.without_passwords(detail))
        record = FailedCheck(time.time(), host, exit_reason.detail)
        note = put(self.history_keys.failed_check(host), record, self.history_lease.id)
        try:
            await self.history_lease.grant(self.connection, deadline)
            await self.connection.txn((), [note], deadline=deadline)
        except RendezvousError as error:
            log.warning("%s: could not add the failed check to its history: %s", self, error)

    def without_passwords(self, text: str) -> str:
        """The start of `text`, fit for the history."""
        if password := self.url.cluster.password:
            text = text.replace(password, "***")
        return redacted(text[: 2 * MOST_DETAIL])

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
