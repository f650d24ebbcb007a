"""The coordinator's part in a job's history."""

import asyncio
import time

from asyncrdzv._etcd import keep_alive, ops
from asyncrdzv._etcd.ops import Op
from asyncrdzv._protocol.history import Beginning, Ending, EndRecord, Origin
from asyncrdzv._protocol.keys import HistoryKeys
from asyncrdzv._protocol.records import Changes, Round
from asyncrdzv._protocol.view import MemberView
from asyncrdzv._rendezvous.job_handle import JobHandle, Listed, put
from asyncrdzv._runtime import log
from asyncrdzv._runtime.time import NEVER, Signal
from asyncrdzv.errors import RendezvousError

#: `keep_alive` renews four times in this.
_FOUR_HOURS = 4 * 3600
_RETRY_SECONDS = 1.0


class HistoryWriter:
    """Gives the writes that go into the coordinator's own transactions.

    So the history costs no request, and has a round exactly if etcd has had it. Where the user's
    role does not cover the history's keys, it gives none.
    """

    def __init__(self, job: JobHandle, run: int) -> None:
        self._job, self._keys = job, job.history_keys
        self._run = run
        self.enabled = True
        self._has_lease = False
        self._lease_changed = Signal()
        #: How many rounds the history has had.
        self._count = 0

    @property
    def reads(self) -> list[Op]:
        """To go with each list, whose result `listed` then gets."""
        return [ops.get(self._keys.count)] if self.enabled else []

    def listed(self, listed: Listed) -> None:
        self._count = listed[self._keys.count].version if self._keys.count in listed else 0

    async def keep_lease(self) -> None:
        job, lease = self._job, self._job.history_lease
        while True:
            try:
                is_new = await lease.grant(job.connection, NEVER)
            except RendezvousError as error:
                log.debug("%s: no lease for its history yet: %s", job, error)
                await asyncio.sleep(_RETRY_SECONDS)
                continue
            self._has_lease = True
            self._lease_changed.notify()
            # An earlier run's lease may be nearly over, so its first renewal comes at once.
            await keep_alive(job.connection, lease.id, _FOUR_HOURS, fresh=is_new)

    async def ready(self) -> None:
        """Wait until its writes can succeed."""
        await self._lease_changed.until(lambda: self._has_lease)

    def end_of_round(self, view: MemberView, changes: Changes) -> list[Op]:
        """What is known by now of why the present round ends."""
        origin, now = view.planner.round.origin, time.time()
        if not (origin and self.enabled):
            return []
        # The round's end began with the first news of it, which another coordinator may have had.
        is_first = ops.absent(self._keys.part(origin.slot, "first"))
        return [
            ops.when([is_first], [self._put(origin.slot, "first", EndRecord(now, ()))]),
            self._put(origin.slot, "end", EndRecord(now, view.endings(changes))),
        ]

    def next_round(self, view: MemberView, round: Round) -> tuple[Origin | None, list[Op]]:
        """The origin for `round`, and the writes to commit it with. Then call `committed`."""
        if not self.enabled:
            return None, []
        slot, now = self._count % HistoryKeys.SLOTS, time.time()
        endings = view.endings(view.planner.changes)
        after = Ending(endings[0].reason, endings[0].node_id, endings[0].host) if endings else None
        previous = view.planner.round.origin
        # After a reset of the history, the count begins again, and may meet the last round's slot.
        parts = []
        if previous and previous.slot != slot:
            parts += self.end_of_round(view, view.planner.changes)
        parts += (ops.delete(self._keys.part(slot, part)) for part in HistoryKeys.PARTS[1:])
        parts += (
            self._put(slot, "round", Beginning(self._run, round.number, now, len(round.roster))),
            ops.put(self._keys.count, b"", self._job.history_lease.id),
        )
        return Origin(slot, now, after), parts

    def committed(self) -> None:
        self._count += 1

    def _put(self, slot: int, part: str, record: Beginning | EndRecord) -> Op:
        return put(self._keys.part(slot, part), record, self._job.history_lease.id)
