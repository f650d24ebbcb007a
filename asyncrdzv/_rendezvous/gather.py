"""Barriers and all-gathers among a round's ranks.

Each use of a name is a generation. A rank's arrival writes its value and a count; the arrival
that completes the count writes `done`, which is all that the others watch.
"""

import asyncio
import contextlib
from collections import Counter, defaultdict
from collections.abc import AsyncIterator

from asyncrdzv._etcd import Span, ops
from asyncrdzv._protocol.keys import escape_store_key
from asyncrdzv._rendezvous.reports import some
from asyncrdzv._rendezvous.round_state import RoundState
from asyncrdzv._runtime.time import Deadline
from asyncrdzv._store.session import Session
from asyncrdzv._store.waits import Missing, wait_for
from asyncrdzv.errors import StaleRoundError, StoreTimeoutError


class Gathers:
    """One rank's barriers and all-gathers. Calls with the same name take turns, in order."""

    def __init__(self, round: RoundState) -> None:
        self._round = round
        self._session = Session(round)
        self._generations: Counter[bytes] = Counter()
        self._turns: defaultdict[bytes, asyncio.Lock] = defaultdict(asyncio.Lock)

    async def barrier(self, name: str, deadline: Deadline) -> None:
        await self._meet("barrier", name, None, deadline)

    async def barrier_with_notes(self, name: str, note: bytes, deadline: Deadline) -> list[bytes]:
        """Every rank's note, which is empty for a rank that called plain `barrier`."""
        return await self._meet("barrier", name, note, deadline)

    async def all_gather(self, name: str, value: bytes, deadline: Deadline) -> list[bytes]:
        return await self._meet("all_gather", name, value, deadline)

    async def _meet(
        self, kind: str, name: str, value: bytes | None, deadline: Deadline
    ) -> list[bytes]:
        stem = b"%s%s/%s#" % (self._round.root, kind.encode(), escape_store_key(name))
        async with _turn(self._turns[stem], f"{kind} {name!r}", deadline):
            gather = _Gather(
                self._round, self._session, f"{kind} {name!r}", stem, self._generations[stem]
            )
            await gather.attend(value or b"", deadline)
            values = [] if value is None else await gather.values(deadline)
            # Only success moves on, so a call after a timeout waits for the same generation.
            self._generations[stem] += 1
            return values


@contextlib.asynccontextmanager
async def _turn(lock: asyncio.Lock, label: str, deadline: Deadline) -> AsyncIterator[None]:
    try:
        async with asyncio.timeout(deadline.remaining if lock.locked() else None):
            await lock.acquire()
    except TimeoutError:
        raise StoreTimeoutError(
            f"waited {deadline.seconds:g} s for an earlier call of {label} on this node to end; "
            "give concurrent calls different names, or raise the timeout"
        ) from None
    try:
        yield
    finally:
        lock.release()


class _Gather:
    """One generation of one name."""

    def __init__(
        self, round: RoundState, session: Session, label: str, stem: bytes, generation: int
    ) -> None:
        self._round = round
        self._session = session
        self._label = label
        self._stem = stem
        self._previous = Span.under(b"%s%d/" % (stem, generation - 1))
        self._root = b"%s%d/" % (stem, generation)
        self._done = self._root + b"done"
        self._arrivals = self._root + b"ranks/"

    async def attend(self, value: bytes, deadline: Deadline) -> None:
        round = self._round
        mine, count = self._arrivals + b"%05d" % round.rank, self._root + b"count"
        # All ranks have now left the previous generation, so it can go.
        closing = ops.when(
            [ops.written_times(count, len(round.record.roster) - 1)],
            [ops.put(self._done, b"", round.lease), ops.delete(self._previous)],
        )
        writes = [ops.put(mine, value, round.lease), ops.put(count, b"", round.lease), closing]
        await self._session.write(writes, deadline, only_if=[ops.absent(mine)])
        leavers = Span.under(round.job.keys.leavers)

        async def look(last: bool) -> Missing | None:
            parts = [ops.get(self._done)]
            wary = last or round.state != "current"
            if wary:
                parts += ops.get(Span.under(self._arrivals), keys_only=True), ops.get(leavers)
            reply = await self._session.fenced(parts, deadline)
            if reply.found[0].count:
                return None
            what = self._absentees(set(reply.by_key())) if wary else self._label
            return Missing(what, reply.revision, {self._stem}, True, leavers if wary else None)

        await wait_for(round, Span(self._done), look, deadline)

    def _absentees(self, keys: set[bytes]) -> str:
        """Names the ranks that are missing; raises if one of them has left."""
        round, names = self._round, []
        for rank, entry in enumerate(round.record.roster):
            if self._arrivals + b"%05d" % rank not in keys:
                names.append(f"{rank} ({entry.node_id!r})")
                if round.job.keys.left(entry.registration) in keys:
                    raise StaleRoundError(
                        f"{self._label} cannot complete, as rank {names[-1]} has left {round}; "
                        "call join() for the next round"
                    )
        return f"rank{'s' * (len(names) > 1)} {some(names, 16)} at {self._label}"

    async def values(self, deadline: Deadline) -> list[bytes]:
        reply = await self._session.fenced([ops.get(Span.under(self._arrivals))], deadline)
        return [kv.value for kv in reply.found[0].kvs]
