"""Fenced reads, and writes that apply exactly once."""

import secrets
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple, TypeVar

from asyncrdzv._etcd import CompactedError, LeaseGoneError, Reply, Span, UnansweredError, ops
from asyncrdzv._etcd.ops import Compare, Found, Op
from asyncrdzv._store.scope import Scope
from asyncrdzv._time import Deadline
from asyncrdzv.errors import OutcomeUnknownError

T = TypeVar("T")

# etcd takes 128 operations and 1.5 MiB in a transaction. The rest is for fences and markers.
_BATCH_OPS = 120
_BATCH_BYTES = 1_300_000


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
    applied: bool
    found: Found | None


class _Lane:
    """A marker key for one write at a time, which holds the number of the last that landed.

    A write is void once the marker has reached its number. That stops its own repeats, and also
    stops a write that was given up on from landing after the lane's next one.
    """

    def __init__(self, root: bytes) -> None:
        self.key = root + b"writers/" + secrets.token_hex(8).encode()
        self.count = 0


class Session:
    def __init__(self, scope: Scope) -> None:
        self.scope = scope
        self._idle_lanes: list[_Lane] = []

    async def fenced(self, parts: Iterable[Op], deadline: Deadline) -> Reply:
        """Run reads, or writes that may be repeated at any later time, behind the fence."""
        scope = self.scope
        while True:
            scope.check()
            try:
                reply = await scope.connection.txn(scope.fence, parts, deadline=deadline)
                if reply.succeeded:
                    return reply
            except LeaseGoneError:
                pass
            scope.refused()

    async def snapshot(
        self, spans: Sequence[Span], deadline: Deadline, **options: int
    ) -> tuple[list[Found], int]:
        """Any number of spans as of one revision, and that revision."""
        while True:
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
        # The most recent lane goes first, so one caller's writes stay in order.
        lane = self._idle_lanes.pop() if self._idle_lanes else _Lane(self.scope.root)
        body = [each for each in (before, *parts, after) if each is not None]
        try:
            reply = await self._send(lane, body, only_if, deadline)
        finally:
            self._idle_lanes.append(lane)
        if not reply.succeeded:
            return Written(reply.nested[0], reply.found[0] if reply.found else None)
        marker = reply.found[0].kvs[0]
        applied = marker.value.endswith(b"applied")
        get = after if before is None else before
        if get is None or not applied:
            return Written(applied, None)
        ops.pin([get], marker.mod_revision - (before is not None))
        try:
            return Written(
                True, (await self.scope.connection.read(get, deadline=deadline)).found[0]
            )
        except (CompactedError, ConnectionError) as error:
            raise OutcomeUnknownError(
                f"the write was applied, but its reply was lost and cannot be read again ({error})"
            ) from None

    async def _send(
        self, lane: _Lane, body: Sequence[Op], only_if: Sequence[Compare], deadline: Deadline
    ) -> Reply:
        """The reply has `succeeded` if an earlier try had landed, and then holds the marker."""
        scope = self.scope
        doubts: list[None] = []
        while True:
            scope.check()
            lease = await scope.writer_lease(deadline)
            lane.count += 1
            number = b"%016d" % lane.count
            applying = [*body, ops.put(lane.key, number + b" applied", lease)]
            declining = []
            if only_if:
                declining = [ops.when(scope.fence, [ops.put(lane.key, number + b" not", lease)])]
            try:
                reply = await scope.connection.txn(
                    [ops.value_above(lane.key, number)],
                    [ops.get(lane.key)],
                    [ops.when([*scope.fence, *only_if], applying, declining)],
                    deadline=deadline,
                    on_doubt=lambda: doubts.append(None),
                )
            except UnansweredError as error:
                raise _unknown(str(error)) from None
            except LeaseGoneError:
                scope.refused(lease)
                scope.check()
                if doubts:
                    raise _unknown("its marker expired while etcd was out of reach") from None
            else:
                if reply.succeeded or any(reply.nested):
                    return reply
                scope.refused()


def _unknown(cause: str) -> OutcomeUnknownError:
    return OutcomeUnknownError(
        f"a write may or may not have been applied: {cause}; read the key before you repeat it"
    )
