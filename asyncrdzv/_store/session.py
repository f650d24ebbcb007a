"""Fenced reads, and writes that apply exactly once."""

import asyncio
import contextlib
import secrets
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

from asyncrdzv._etcd import (
    CompactedError,
    FullError,
    LeaseGoneError,
    Reply,
    Span,
    UnansweredError,
    laps,
    ops,
)
from asyncrdzv._etcd.ops import Compare, Found, Op
from asyncrdzv._runtime.time import Deadline, Signal
from asyncrdzv._store.scope import Scope
from asyncrdzv.errors import EtcdConnectionError, OutcomeUnknownError, StoreTimeoutError

T = TypeVar("T")

# etcd takes 128 operations and 1.5 MiB in a transaction. The rest is for fences and markers.
_BATCH_OPS = 120
_BATCH_BYTES = 1_300_000

_EXPIRED = "its marker expired while etcd was out of reach"


def batches(items: Iterable[T], parts: Callable[[T], Sequence[Op]]) -> Iterator[list[Op]]:
    """The operations of `items`, as few transactions as hold them; no item is split."""
    batch: list[Op] = []
    size = 0
    for item in items:
        more = parts(item)
        weight = ops.size(more)
        if batch and (len(batch) + len(more) > _BATCH_OPS or size + weight > _BATCH_BYTES):
            yield batch
            batch, size = [], 0
        batch += more
        size += weight
    yield batch


class Written(NamedTuple):
    """Whether a write's conditions held, and what the `get` beside it found."""

    applied: bool
    found: Found | None


class _Lane:
    """A marker key, for one write at a time.

    Each write compares the marker's revision and rewrites it. That voids its own repeats, and any
    earlier write of the lane that was given up on. The value tells which write has landed.
    """

    def __init__(self, scope: Scope) -> None:
        self.key = scope.root + b"writers/" + secrets.token_hex(8).encode()
        #: What a write that fails its compares reads, to learn why.
        self.inquiry = [ops.get(self.key), ops.when(scope.fence, [])]
        self.revision = 0
        self.count = 0


class Session:
    """The requests of one store. A write that is sent again is recognized by its lane's marker."""

    def __init__(self, scope: Scope) -> None:
        self.scope = scope
        self._idle_lanes: list[_Lane] = []
        self._writing: set[asyncio.Task[Any] | None] = set()
        self._lane_freed = Signal()

    async def fenced(self, parts: Sequence[Op], deadline: Deadline) -> Reply:
        """Run reads, or writes that may be repeated at any later time, behind the fence."""
        scope = self.scope
        scope.check()
        await scope.attach(parts, deadline)
        with contextlib.suppress(LeaseGoneError):
            reply = await scope.connection.txn(scope.fence, parts, deadline=deadline)
            if reply.succeeded:
                return reply
        scope.refused()
        scope.check()
        raise AssertionError("only a scope that can end has a fence, or a lease for its data")

    async def snapshot(
        self, spans: Sequence[Span], deadline: Deadline, **options: int
    ) -> tuple[list[Found], int]:
        """Any number of spans as of one revision, and that revision."""
        for _ in laps(deadline, "reading keys as of one moment", StoreTimeoutError):
            found: list[Found] = []
            revision = 0
            try:
                for batch in batches(spans, lambda span: [ops.get(span, **options)]):
                    if revision:
                        ops.pin(batch, revision)
                    reply = await self.fenced(batch, deadline)
                    found += reply.found
                    revision = revision or reply.revision
            except CompactedError:
                continue
            break
        return found, revision

    async def write(
        self,
        parts: Sequence[Op],
        deadline: Deadline,
        *,
        only_if: Sequence[Compare] = (),
        before: Op | None = None,
        after: Op | None = None,
    ) -> Written:
        """Apply `parts` once. `found` is the result of a `get` just `before` or `after` them."""
        # One caller's writes share a lane, and so stay in order: the most recent lane goes first,
        # and that of a write which was just cancelled is waited for.
        if dying := {task for task in self._writing if task and task.cancelling()}:
            await self._lane_freed.until(lambda: not dying & self._writing)
        lane = self._idle_lanes.pop() if self._idle_lanes else _Lane(self.scope)
        body = [each for each in (before, *parts, after) if each is not None]
        self._writing.add(writer := asyncio.current_task())
        try:
            landed = await self._send(lane, body, only_if, deadline)
        finally:
            self._idle_lanes.append(lane)
            self._writing.remove(writer)
            self._lane_freed.notify()
        get = after if before is None else before
        if landed is None or get is None:
            return Written(landed is not None, None)
        if isinstance(landed, Reply):
            return Written(True, landed.found[0])
        ops.pin([get], landed - (before is not None))
        try:
            reply = await self.scope.connection.read(get, deadline=deadline)
        except (CompactedError, ConnectionError) as error:
            raise OutcomeUnknownError(
                f"the write was applied, but its reply was lost and cannot be read again ({error})"
            ) from None
        return Written(True, reply.found[0])

    async def _send(
        self, lane: _Lane, body: Sequence[Op], only_if: Sequence[Compare], deadline: Deadline
    ) -> Reply | int | None:
        """The write's reply; or its revision, if the reply was lost; or `None` if it declined."""
        scope, doubts = self.scope, False
        lane.count += 1
        stamp = applied = b"%d applied" % lane.count
        # A write without conditions hardly ever fails, and is quicker without the inquiry.
        inquiry = lane.inquiry if only_if else []

        def on_doubt() -> list[Op]:
            nonlocal doubts, inquiry
            doubts, inquiry = True, lane.inquiry
            return inquiry

        scope.check()
        own_lease = await scope.attach(body, deadline, lane.key)
        for _ in laps(deadline, "on a write that may have been applied", OutcomeUnknownError):
            scope.check()
            lease = own_lease or await scope.writer_lease(deadline)
            # The puts are not nested, since etcd would not hold those against its quota.
            compares = [*scope.fence, *only_if, ops.written_at(lane.key, lane.revision)]
            try:
                reply = await scope.connection.txn(
                    compares,
                    [*body, ops.put(lane.key, stamp, lease)],
                    inquiry,
                    deadline=deadline,
                    on_doubt=on_doubt,
                )
            except UnansweredError as error:
                raise _unknown(str(error)) from None
            except FullError:  # etcd can apply the write that fills it, and still refuse it.
                reply = await scope.connection.read(ops.get(lane.key), deadline=deadline)
                if [kv.value for kv in reply.found[0].kvs] != [applied]:
                    raise
                return reply.found[0].kvs[0].mod_revision
            except LeaseGoneError:
                scope.refused(lease)
                scope.check()
                if doubts:
                    raise _unknown(_EXPIRED) from None
                continue
            if reply.succeeded:
                lane.revision = reply.revision
                return reply if stamp == applied else None
            if not inquiry:  # No try can have landed, so it is safe to send another.
                inquiry = lane.inquiry
                continue
            marker = reply.by_key().get(lane.key)
            expected, lane.revision = lane.revision, marker.mod_revision if marker else 0
            if marker and marker.value in (applied, stamp):
                return lane.revision if marker.value == applied else None
            if not reply.nested[0]:
                scope.refused()
            elif doubts and expected and not marker:
                raise _unknown(_EXPIRED)
            elif lane.revision == expected:
                if not doubts:
                    return None
                # A try may be on its way, and `only_if` may hold again when it lands. Void it.
                body, only_if, stamp = (), (), b"%d void" % lane.count
        raise AssertionError("laps() ends only by raising")


@contextlib.contextmanager
def partly_applied(what: str) -> Iterator[None]:
    """For the later steps of a call, since `EtcdConnectionError` says that nothing was written."""
    try:
        yield
    except EtcdConnectionError as error:
        raise OutcomeUnknownError(f"{what}, and then etcd was lost: {error}") from None


def _unknown(cause: str) -> OutcomeUnknownError:
    return OutcomeUnknownError(
        f"a write may or may not have been applied: {cause}; read the key before you repeat it"
    )
