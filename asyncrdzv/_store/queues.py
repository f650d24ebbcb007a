"""First-in, first-out queues. An item is a key, and etcd's create revision is its place."""

import contextlib
import itertools

from asyncrdzv._etcd import CompactedError, Span, ops
from asyncrdzv._runtime.time import Deadline
from asyncrdzv._store import layout, values
from asyncrdzv._store.layout import KeyLayout
from asyncrdzv._store.session import Session
from asyncrdzv._store.waits import Missing, wait_for
from asyncrdzv.errors import QueueEmptyError


async def push(session: Session, slot: KeyLayout, value: bytes, deadline: Deadline) -> None:
    scope = session.scope
    stored, _ = await values.stage(session, value, scope.root + b"pieces/", deadline)
    await session.write([ops.put(slot.queue + layout.unique(), stored, scope.lease)], deadline)


async def pop(session: Session, slot: KeyLayout, block: bool, deadline: Deadline) -> bytes:
    items, pieces = Span.under(slot.queue), session.scope.root + b"pieces/"

    async def look(last: bool) -> bytes | Missing:
        for losses in itertools.count(1):
            (found,), revision = await session.snapshot(
                [items], deadline, oldest_first=True, limit=1
            )
            if not found.kvs:
                break
            item = found.kvs[0]
            taking = [ops.delete(item.key)]
            if isinstance(stored := layout.unpack(item), tuple):
                taking.append(ops.delete(Span.under(pieces + stored[1] + b"/")))
            with contextlib.suppress(CompactedError):
                value = await values.load(session, item, pieces, revision, deadline)
                if (await session.write(taking, deadline, only_if=[ops.exists(item.key)])).applied:
                    return value
            await values.give_way(slot, losses, deadline)
        if not block:
            raise QueueEmptyError(f"queue {slot.name[:200]!r} is empty")
        return Missing(f"an item in queue {slot.name[:200]!r}", revision, {slot.stem})

    return await wait_for(session.scope, items, look, deadline)


async def length(session: Session, slot: KeyLayout, deadline: Deadline) -> int:
    (found,), _ = await session.snapshot([Span.under(slot.queue)], deadline, count_only=True)
    return found.count
