"""Barriers and all-gathers among a round's ranks.

Each use of a name is a generation. A rank's arrival writes its value and a count; the arrival
that completes the count writes `done`, which is all that the others watch.
"""

import asyncio
from collections import Counter, defaultdict

from asyncrdzv._etcd import Span, ops
from asyncrdzv._protocol.keys import escape_store_key
from asyncrdzv._rendezvous.reports import some
from asyncrdzv._rendezvous.tenure import Tenure
from asyncrdzv._runtime.time import Deadline
from asyncrdzv._store.layout import PIECE_BYTES, Text, key_text, value_bytes
from asyncrdzv._store.session import Session
from asyncrdzv._store.waits import Missing, wait_for
from asyncrdzv.errors import StaleRoundError


class Gathers:
    def __init__(self, tenure: Tenure) -> None:
        self._tenure = tenure
        self._session = Session(tenure)
        self._generations: Counter[bytes] = Counter()
        self._turns: defaultdict[bytes, asyncio.Lock] = defaultdict(asyncio.Lock)

    async def barrier(self, name: str, deadline: Deadline) -> None:
        await self._meet("barrier", name, None, deadline)

    async def all_gather(self, name: str, value: Text, deadline: Deadline) -> list[bytes]:
        return await self._meet("all_gather", name, value_bytes(value, PIECE_BYTES), deadline)

    async def _meet(
        self, kind: str, name: str, value: bytes | None, deadline: Deadline
    ) -> list[bytes]:
        name = key_text(name)
        stem = b"%s%s/%s#" % (self._tenure.root, kind.encode(), escape_store_key(name))
        async with self._turns[stem]:
            meeting = _Meeting(
                self._tenure, self._session, f"{kind} {name!r}", stem, self._generations[stem]
            )
            await meeting.attend(value or b"", deadline)
            values = [] if value is None else await meeting.values(deadline)
            # Only success moves on, so a call after a timeout waits for the same generation.
            self._generations[stem] += 1
            return values


class _Meeting:
    def __init__(
        self, tenure: Tenure, session: Session, label: str, stem: bytes, generation: int
    ) -> None:
        self._tenure = tenure
        self._session = session
        self._label = label
        self._stem = stem
        self._previous = Span.under(b"%s%d/" % (stem, generation - 1))
        self._root = b"%s%d/" % (stem, generation)
        self._done = self._root + b"done"
        self._arrivals = self._root + b"ranks/"

    async def attend(self, value: bytes, deadline: Deadline) -> None:
        tenure = self._tenure
        mine, count = self._arrivals + b"%05d" % tenure.rank, self._root + b"count"
        # All ranks have now left the previous generation, so it can go.
        closing = ops.when(
            [ops.written_times(count, len(tenure.round.seats) - 1)],
            [ops.put(self._done, b"", tenure.lease), ops.delete(self._previous)],
        )
        writes = [ops.put(mine, value, tenure.lease), ops.put(count, b"", tenure.lease), closing]
        await self._session.write(writes, deadline, only_if=[ops.absent(mine)])
        leavers = Span.under(tenure.site.keys.leavers)

        async def look(last: bool) -> Missing | None:
            parts = [ops.get(self._done)]
            wary = last or tenure.state != "current"
            if wary:
                parts += ops.get(Span.under(self._arrivals), keys_only=True), ops.get(leavers)
            reply = await self._session.fenced(parts, deadline)
            if reply.found[0].count:
                return None
            what = self._absentees(set(reply.by_key())) if wary else self._label
            return Missing(what, reply.revision, {self._stem}, True, leavers if wary else None)

        await wait_for(tenure, Span(self._done), look, deadline)

    def _absentees(self, keys: set[bytes]) -> str:
        """Names the ranks that are missing; raises if one of them has left."""
        tenure, names = self._tenure, []
        for rank, seat in enumerate(tenure.round.seats):
            if self._arrivals + b"%05d" % rank not in keys:
                names.append(f"{rank} ({seat.node_id!r})")
                if tenure.site.keys.left(seat.registration) in keys:
                    raise StaleRoundError(
                        f"{self._label} cannot complete, as rank {names[-1]} has left {tenure}; "
                        "call join() for the next round"
                    )
        return f"rank{'s' * (len(names) > 1)} {some(names, 16)} at {self._label}"

    async def values(self, deadline: Deadline) -> list[bytes]:
        reply = await self._session.fenced([ops.get(Span.under(self._arrivals))], deadline)
        return [kv.value for kv in reply.found[0].kvs]
