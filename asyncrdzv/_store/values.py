"""Reading and replacing values, which may be counters or too large for one request."""

import asyncio
import contextlib
import functools
import itertools
from collections.abc import Awaitable, Callable, Iterable, Sequence
from typing import NamedTuple

from asyncrdzv._etcd import CompactedError, KeyValue, Span, laps, ops
from asyncrdzv._etcd.ops import Compare, Op
from asyncrdzv._runtime.time import Deadline, jitter
from asyncrdzv._store import layout
from asyncrdzv._store.layout import PIECE_BYTES, KeyLayout
from asyncrdzv._store.session import Session, batches, partly_applied
from asyncrdzv._store.waits import Missing, wait_for
from asyncrdzv.errors import StoreTimeoutError


async def stage(
    session: Session, value: bytes, under: bytes, deadline: Deadline
) -> tuple[bytes, list[bytes]]:
    """What to store for `value`, and the keys of the pieces that were written ahead for it."""
    if len(value) <= PIECE_BYTES:
        return layout.inline(value), []
    id, keys = layout.unique(), []
    for start in range(0, len(value), PIECE_BYTES):
        keys.append(b"%s%s/%03d" % (under, id, start // PIECE_BYTES))
        piece = value[start : start + PIECE_BYTES]
        await session.fenced([ops.put(keys[-1], piece, session.scope.lease)], deadline)
    return layout.manifest(len(keys), id), keys


async def load(
    session: Session, kv: KeyValue, under: bytes, revision: int, deadline: Deadline
) -> bytes:
    """The value that `kv` held at `revision`. May raise `CompactedError`."""
    stored = layout.unpack(kv)
    if isinstance(stored, bytes):
        return stored
    count, id = stored
    get = ops.get(Span.under(under + id + b"/"), revision=revision)
    pieces = (await session.fenced([get], deadline)).found[0].kvs
    if len(pieces) != count:
        raise layout.damaged(kv.key)
    return b"".join(piece.value for piece in pieces)


async def _assemble(
    session: Session, slot: KeyLayout, kvs: Sequence[KeyValue], revision: int, deadline: Deadline
) -> bytes:
    if kvs[-1].key != slot.base:
        return b"%d" % slot.total(kvs)
    return await load(session, kvs[0], slot.pieces, revision, deadline)


def _missing(slots: Iterable[KeyLayout], revision: int, *, sight_suffices: bool = False) -> Missing:
    names = {slot.stem: slot.name for slot in slots}
    shown = ", ".join(repr(name[:200]) for name in itertools.islice(names.values(), 5))
    more = f" and {len(names) - 5} more" if len(names) > 5 else ""
    what = f"key{'s' * (len(names) > 1)} {shown}{more}"
    return Missing(what, revision, set(names), sight_suffices)


def _around(slots: Sequence[KeyLayout]) -> Span:
    stems = [slot.stem for slot in slots]
    return Span(min(stems, default=b""), max(stems, default=b"") + b"w")


async def get(
    session: Session, slots: Sequence[KeyLayout], deadline: Deadline, *, watch_first: bool = False
) -> list[bytes]:
    """The values at one moment, once there is a moment at which they all exist."""

    async def look(last: bool) -> list[bytes] | Missing:
        for _ in laps(deadline, "reading a large value", StoreTimeoutError):
            found, revision = await session.snapshot([slot.value for slot in slots], deadline)
            pairs = [(slot, each.kvs) for slot, each in zip(slots, found, strict=True)]
            if absent := [slot for slot, kvs in pairs if not kvs]:
                return _missing(absent, revision)
            with contextlib.suppress(CompactedError):
                whole = [await _assemble(session, *pair, revision, deadline) for pair in pairs]
                break
        return whole

    return await wait_for(session.scope, _around(slots), look, deadline, watch_first=watch_first)


async def get_one(session: Session, slot: KeyLayout, deadline: Deadline) -> bytes:
    """`get`, with a short cut for the usual case: a value that is there."""
    reply = await session.fenced([ops.get(slot.value)], deadline)
    if kvs := reply.found[0].kvs:
        with contextlib.suppress(CompactedError):
            return await _assemble(session, slot, kvs, reply.revision, deadline)
    return (await get(session, [slot], deadline, watch_first=not kvs))[0]


class Version(NamedTuple):
    """A key's value, and the revision at which it was last written."""

    value: bytes
    written: int


async def next_version(session: Session, slot: KeyLayout, seen: int, deadline: Deadline) -> Version:
    """Wait until the key exists, and was last written at another revision than `seen`."""

    async def look(last: bool) -> Version | Missing:
        for _ in laps(deadline, "reading a large value", StoreTimeoutError):
            (found,), revision = await session.snapshot([slot.value], deadline)
            written = max((kv.mod_revision for kv in found.kvs), default=seen)
            if written == seen:
                return _missing([slot], revision)
            with contextlib.suppress(CompactedError):
                value = await _assemble(session, slot, found.kvs, revision, deadline)
                break
        return Version(value, written)

    return await wait_for(session.scope, slot.value, look, deadline)


async def absent(
    session: Session, slots: Sequence[KeyLayout], deadline: Deadline
) -> Missing | None:
    spans = [slot.content for slot in slots]
    found, revision = await session.snapshot(spans, deadline, count_only=True)
    lacking = [slot for slot, each in zip(slots, found, strict=True) if not each.count]
    return _missing(lacking, revision, sight_suffices=True) if lacking else None


async def wait(session: Session, slots: Sequence[KeyLayout], deadline: Deadline) -> None:
    await wait_for(
        session.scope, _around(slots), lambda _: absent(session, slots, deadline), deadline
    )


def _replacing(
    session: Session, slot: KeyLayout, stored: bytes, pieces: Sequence[bytes]
) -> list[Op]:
    put, trail = ops.put(slot.base, stored, session.scope.lease), slot.trail
    if not pieces:
        return [put, ops.delete(trail)]
    around = Span(trail.start, pieces[0]), Span(pieces[-1] + b"\0", trail.end)
    return [put, *map(ops.delete, around)]


async def _replace(
    session: Session, slot: KeyLayout, value: bytes, only_if: Sequence[Compare], deadline: Deadline
) -> bool:
    """False if `only_if` failed, or another write to the key swept our pieces away."""
    stored, pieces = await stage(session, value, slot.pieces, deadline)
    compares = [*only_if, *map(ops.exists, pieces)]
    parts = _replacing(session, slot, stored, pieces)
    applied = (await session.write(parts, deadline, only_if=compares)).applied
    if pieces and not applied:
        await session.fenced([ops.delete(Span(pieces[0], pieces[-1] + b"\0"))], deadline)
    return applied


async def set_one(session: Session, slot: KeyLayout, value: bytes, deadline: Deadline) -> None:
    if len(value) <= PIECE_BYTES:
        await session.write(_replacing(session, slot, layout.inline(value), ()), deadline)
        return
    for losses in itertools.count(1):
        if await _replace(session, slot, value, (), deadline):
            return
        await give_way(slot, losses, deadline)


async def set_all(
    session: Session, pairs: Iterable[tuple[KeyLayout, bytes]], deadline: Deadline
) -> None:
    steps: list[Callable[[], Awaitable[object]]] = []
    small = []
    for slot, value in {pair[0].stem: pair for pair in pairs}.values():
        if len(value) <= PIECE_BYTES:
            small.append(_replacing(session, slot, layout.inline(value), ()))
        else:
            steps.append(functools.partial(set_one, session, slot, value, deadline))
    if small or not steps:  # With no keys at all, an empty write still checks the fence.
        steps += (functools.partial(session.write, each, deadline) for each in batches(small, list))
    await steps[0]()
    with partly_applied("some of the keys were set"):
        for step in steps[1:]:
            await step()


async def update(
    session: Session,
    slot: KeyLayout,
    change: Callable[[bytes | None], bytes | None],
    deadline: Deadline,
) -> bytes | None:
    """Atomically replace the value with `change(value)`, unless that is `None`.

    Returns the value afterwards.
    """
    for losses in itertools.count(1):
        (found,), revision = await session.snapshot([slot.value], deadline)
        kvs = found.kvs
        try:
            old = await _assemble(session, slot, kvs, revision, deadline) if kvs else None
        except CompactedError:
            await give_way(slot, losses, deadline)
            continue
        if (new := change(old)) is None:
            return old
        # Whatever deletes a part either writes the value too, or deletes every part.
        # These compare with the parts, since after a restore of etcd `revision` is in the future.
        unchanged = [
            ops.unwritten_since(slot.value, max((kv.mod_revision for kv in kvs), default=0)),
            *(ops.written_at(kv.key, kv.mod_revision) for kv in kvs[:1]),
        ]
        if await _replace(session, slot, new, unchanged, deadline):
            break
        await give_way(slot, losses, deadline)
    return new


async def give_way(slot: KeyLayout, losses: int, deadline: Deadline) -> None:
    """After losing a race for a key, let the crowd thin out."""
    if deadline.passed and losses > 3:
        raise StoreTimeoutError(
            f"other writers kept changing key {slot.name[:200]!r} for {deadline.seconds:g} s, so "
            "this write was not applied; use add(), or a key for each writer"
        )
    await asyncio.sleep(jitter.uniform(0, 0.002 * 2 ** min(losses, 7)))


async def delete(session: Session, slot: KeyLayout, deadline: Deadline) -> bool:
    before = ops.get(slot.value, count_only=True)
    written = await session.write(
        [ops.delete(Span(slot.base, slot.trail.end))], deadline, before=before
    )
    return bool(written.found and written.found.count)


async def names(session: Session, deadline: Deadline) -> list[str]:
    root = session.scope.root
    (found,), _ = await session.snapshot([Span.under(root + b"values/")], deadline, keys_only=True)
    listed = (layout.listed_key(root, kv.key) for kv in found.kvs)
    return [name for name in dict.fromkeys(listed) if name is not None]


async def clear(session: Session, deadline: Deadline) -> None:
    root = session.scope.root
    parts = [ops.delete(Span.under(root + part)) for part in (b"values/", b"pieces/")]
    await session.write(parts, deadline)
