"""What a registered node does for the others: watch their lifelines, and coordinate if need be."""

import asyncio
import contextlib
import itertools

from asyncrdzv import _runtime
from asyncrdzv._etcd import ops
from asyncrdzv._protocol import ranks
from asyncrdzv._protocol.records import DamagedError, Member, Round, Seat, decode
from asyncrdzv._rendezvous.config import Config
from asyncrdzv._rendezvous.coordinator import Coordinator
from asyncrdzv._rendezvous.lifeline import Watcher
from asyncrdzv._rendezvous.site import Listed, Site, put
from asyncrdzv._runtime import log
from asyncrdzv._runtime.time import NEVER
from asyncrdzv.errors import RendezvousError

#: So many nodes stand for a vacant office at once. Twice as many follow after each pause.
_FIRST_IN_LINE = 3
_PAUSE = 0.1


class Duties:
    def __init__(self, site: Site, config: Config, me: Member) -> None:
        self._site = site
        self._config = config
        self._me = me
        self._watcher = Watcher(self._report_death, enabled=config.lifeline_port is not None)
        #: The create revision of the coordinator's key when last seen: 0 if vacant.
        self._office: int | None = None
        self._holder: Member | None = None
        self._task: asyncio.Task[None] | None = None

    def update(self, control: Listed, round: Round | None) -> None:
        keys, me = self._site.keys, self._me
        key = control.get(keys.coordinator)
        office = key.create_revision if key else 0
        # A whole term of office may have passed since this node last stood.
        stood = key is None and self._task is not None and self._task.done()
        if office != self._office or stood:
            self._office = office
            self._stop_task()
            if key is None:
                self._task = _runtime.spawn(self._stand(self._place(round)))
                return
            if key.lease == me.registration:
                known = [self._holder] if self._holder else []
                coordinator = Coordinator(
                    self._site, self._config, key, control[keys.run], self._watcher, known
                )
                self._task = _runtime.spawn(coordinator.lead())
            with contextlib.suppress(DamagedError):  # It only serves to describe the holder.
                self._holder = decode(Member.load, key.key, key.value)
        self._watcher.watch("member", self._to_watch(round) - {me.seat})

    def close(self) -> None:
        self._stop_task()
        self._watcher.close()

    def _stop_task(self) -> None:
        if self._task:
            self._task.cancel()
        self._task = None

    def _place(self, round: Round | None) -> int:
        """This node's place in line: its rank, or else a random one behind the ranks."""
        registration = self._me.registration
        if round is None:
            return registration % self._config.settings.max_nodes
        behind = len(round.seats) + registration % self._config.settings.max_nodes
        return round.ranks.get(registration, behind)

    def _to_watch(self, round: Round | None) -> set[Seat]:
        """The ranks watch each other; the coordinator, who watches the rest, links the two."""
        holder = {self._holder.seat} if self._holder else set()
        if round is None:
            return holder if self._place(round) < 2 * _FIRST_IN_LINE else set()
        rank = round.ranks.get(self._me.registration)
        if rank is None:
            return set(round.seats[:_FIRST_IN_LINE]) if holder == {self._me.seat} else holder
        if rank < _FIRST_IN_LINE and self._holder and self._holder.registration not in round.ranks:
            return ranks.neighbours(round, rank) | holder
        return ranks.neighbours(round, rank)

    async def _stand(self, place: int) -> None:
        site, me = self._site, self._me
        vacant = ops.absent(site.keys.coordinator)
        registered = ops.held_by(site.keys.member(me.node_id), me.registration)
        taking = put(site.keys.coordinator, me, me.registration)
        await asyncio.sleep(_PAUSE * (place // _FIRST_IN_LINE).bit_length())
        for failures in itertools.count(1):
            try:
                await site.connection.txn([vacant, registered], [taking], deadline=NEVER)
            except RendezvousError as error:
                log.error("%s has no coordinator: %s", site, error)
                await asyncio.sleep(min(failures, 5))
            else:
                return

    def _report_death(self, seat: Seat) -> None:
        log.debug("%s: the process of %r has gone; revoking its lease", self._site, seat.node_id)
        self._site.revoke_soon(seat.registration, self._config.lease_ttl)
