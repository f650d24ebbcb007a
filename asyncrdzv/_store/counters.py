"""Counters that many nodes add to without contention, and the barrier made of one.

An add writes the key of its amount. etcd counts the writes to each key, so the total is the sum
of amount x version, and no adder ever has to try again.
"""

import contextlib
from collections.abc import Sequence

from asyncrdzv._etcd import KeyValue, Span, ops
from asyncrdzv._runtime.time import Deadline
from asyncrdzv._store import layout
from asyncrdzv._store.layout import KeyLayout
from asyncrdzv._store.session import Session, partly_applied
from asyncrdzv._store.waits import Missing, wait_for
from asyncrdzv.errors import ConfigError, RendezvousError

#: With more distinct amounts than this, the oldest are folded into the value.
_MOST_AMOUNTS = 8
_MOST_FOLDED = 100


async def add(session: Session, slot: KeyLayout, amount: int, deadline: Deadline) -> int:
    adding = ops.put(slot.amount(amount), b"", session.scope.lease)
    unless_text = ops.when([ops.value_above(slot.base, layout.ABOVE_INTEGERS)], [], [adding])
    found = (await session.write([unless_text], deadline, after=ops.get(slot.value))).found
    assert found is not None
    kvs = found.kvs
    if kvs[0].key == slot.base and kvs[0].value > layout.ABOVE_INTEGERS:
        layout.unpack(kvs[0])
        raise ConfigError(f"cannot add to key {slot.name[:200]!r}: its value is not an integer")
    total = slot.total(kvs)
    if len(kvs) > _MOST_AMOUNTS:
        with contextlib.suppress(RendezvousError):  # The add stands, and the next one will fold.
            await _fold(session, slot, kvs)
    return total


async def _fold(session: Session, slot: KeyLayout, kvs: Sequence[KeyValue]) -> None:
    """Keeps the total, and is void if any key in it has been written since. Hot amounts stay."""
    base = [kv for kv in kvs if kv.key == slot.base]
    amounts = sorted(kvs[len(base) :], key=lambda kv: kv.mod_revision)
    cold = amounts[: -_MOST_AMOUNTS // 2][:_MOST_FOLDED]
    unchanged = [ops.written_at(slot.base, base[0].mod_revision if base else 0)]
    unchanged += (ops.written_at(kv.key, kv.mod_revision) for kv in cold)
    value = layout.inline(b"%d" % slot.total(base + cold))
    parts = [ops.put(slot.base, value, session.scope.lease), *(ops.delete(kv.key) for kv in cold)]
    await session.fenced([ops.when(unchanged, parts)], Deadline(0))


async def barrier(session: Session, slot: KeyLayout, world_size: int, deadline: Deadline) -> None:
    """Waiters watch one key that the last caller writes, so each gets one event."""

    async def look(last: bool) -> Missing | None:
        (found,), revision = await session.snapshot([slot.value], deadline)
        if (count := slot.total(found.kvs)) >= world_size:
            return None
        what = f"barrier {slot.name[:200]!r}, which {count} of {world_size} have reached"
        return Missing(what, revision, set())

    arrived = await add(session, slot, 1, deadline)
    with partly_applied(f"this call was counted at barrier {slot.name[:200]!r}"):
        if arrived >= world_size:
            await session.fenced([ops.put(slot.woken, b"", session.scope.lease)], deadline)
        else:
            await wait_for(session.scope, Span(slot.woken), look, deadline, watch_first=True)
