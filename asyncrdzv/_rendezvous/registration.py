"""One life of a node in a run: from the grant of its lease, through its rounds, to its end."""

import asyncio
import logging
from typing import NamedTuple

from attrs import evolve

from asyncrdzv import _runtime
from asyncrdzv._etcd import KeyValue, Lease, LeaseGoneError, keep_alive, ops, revoke
from asyncrdzv._protocol.records import (
    Cause,
    Changes,
    Departure,
    Member,
    Round,
    State,
    decode,
    decode_round,
)
from asyncrdzv._rendezvous.admission import Admission, Past
from asyncrdzv._rendezvous.config import Config, check_fits_roster
from asyncrdzv._rendezvous.control import Control
from asyncrdzv._rendezvous.duties import Duties
from asyncrdzv._rendezvous.lifeline import Listener, listen
from asyncrdzv._rendezvous.site import Site, put
from asyncrdzv._rendezvous.tenure import Tenure
from asyncrdzv._runtime import log
from asyncrdzv._runtime.time import Deadline, Signal
from asyncrdzv.errors import RendezvousError


class Offer(NamedTuple):
    """Where a node will serve the others, if its next round makes it rank 0."""

    #: `None` for its address on the route to etcd.
    host: str | None
    port: int


class Registration:
    def __init__(self, site: Site, config: Config) -> None:
        self._site = site
        self._config = config
        self._lease = Lease(config.lease_ttl)
        self._me = Member(config.node_id, self._lease.id, config.host, config.meta)
        self._key = site.keys.member(config.node_id)
        self._mine = ops.held_by(self._key, self._lease.id)
        self._control = Control(site, self._me, self._lease.ttl)
        self._route: str | None = None
        self._granted = False
        self._token = 0
        self._tasks: list[asyncio.Task[None]] = []
        self._listener: Listener | None = None
        self._duties: Duties | None = None

        #: Notified when anything below changes.
        self.changed = Signal()
        #: Who this is, for a later registration; set once it has been admitted.
        self.past: Past | None = None
        self.round: Round | None = None
        self.round_state: State = "current"
        #: Its part in the last round that took it.
        self.tenure: Tenure | None = None
        self.finished = False
        self.ended = False
        #: Why it ended, if a new registration would not help.
        self.error: RendezvousError | None = None

    @property
    def running(self) -> Tenure | None:
        """The round that it is at work in; `None` while it waits for one."""
        return self.tenure if self.tenure and self.tenure.token > self._me.gave_up else None

    @property
    def coordinates(self) -> bool:
        key = self._control.keys.get(self._site.keys.coordinator)
        return key is not None and key.lease == self._lease.id

    @property
    def spare(self) -> bool:
        """Whether a round runs that does not need this node."""
        beside = self.round is not None and self._lease.id not in self.round.ranks
        return beside and self.round_state == "current"

    async def open(self, past: Past | None, offer: Offer | None, deadline: Deadline) -> None:
        site, lease = self._site, self._lease
        await lease.grant(site.connection, deadline)
        self._granted = True
        renewing = keep_alive(site.connection, lease.id, lease.ttl, self._control.doubt)
        self._tasks.append(_runtime.spawn(renewing))
        # Only now is etcd's name sure to resolve.
        self._route = await site.connection.local_address()
        self._me = evolve(self._me, lifeline=self._listen(), master=self._address_of(offer))
        check_fits_roster(self._me.seat, self._config.settings)
        await self._control.watching(deadline)
        try:
            reply = await Admission(site, self._config.settings, self._me, past, deadline).run()
        except LeaseGoneError:
            self._lose()
            return
        self._control.take(reply)
        run = self._control.keys.get(site.keys.run)
        self.past = Past(lease.id, run.create_revision if run else 0)
        self._duties = Duties(site, self._config, self._me)
        self._react()
        if not self.ended:
            self._tasks.append(_runtime.spawn(self._follow()))

    async def give_up(self, tenure: Tenure, offer: Offer | None, deadline: Deadline) -> None:
        """Ask for the next round."""
        tenure.advance_by_self("broken", "rejoined")
        self._me = evolve(self._me, gave_up=tenure.token, master=self._address_of(offer))
        rejoining = put(self._key, self._me, self._lease.id)
        reply = await self._site.connection.txn(tenure.fence, [rejoining], deadline=deadline)
        if not reply.succeeded:
            self._control.doubt()

    async def finish(self, linger: float, deadline: Deadline) -> bool:
        """False if the node has lost its place."""
        run = self._control.keys.get(self._site.keys.run)
        if (
            self.ended
            or not run
            or not await self._site.finish(run, [self._mine], linger, deadline)
        ):
            return False
        self._note_finish()
        return True

    async def close(self, clean: bool, deadline: Deadline) -> None:
        """Leave. If etcd is out of reach, the lifeline or the lease tells the others."""
        if self.ended:
            return
        tenure = self.running
        if self.tenure:
            self.tenure.advance_by_self("over", "left")
        self._stop()
        revoked = False
        try:
            if self._granted:
                await self._withdraw(tenure, clean, deadline)
                revoked = True
        except RendezvousError as error:
            log.warning(
                "%s: %r left, and its lease will lapse: %s", self._site, self._me.node_id, error
            )
        finally:
            if self._listener:
                self._listener.close(farewell=revoked)

    async def _withdraw(self, tenure: Tenure | None, clean: bool, deadline: Deadline) -> None:
        site, keys, me = self._site, self._site.keys, self._lease.id
        parts = [ops.delete(self._key), ops.get(keys.run), ops.get(site.members, limit=1)]
        if clean:
            # A member's mark lasts for its round. Anyone else's only informs those who watch.
            token, lease = (tenure.token, tenure.lease) if tenure else (0, me)
            parts.insert(0, put(keys.left(me), Departure("left", me, token), lease))
        try:
            reply = await site.connection.txn([self._mine], parts, deadline=deadline)
        except LeaseGoneError:
            reply = None
        await revoke(site.connection, me, deadline)
        if reply and reply.succeeded and not reply.found[1].count:
            await site.wipe(reply.by_key(), [ops.absent(site.members)], deadline)

    def _listen(self) -> str:
        """The lifeline's address, if there is one."""
        if (port := self._config.lifeline_port) is not None:
            try:
                self._listener = listen((self._config.host, self._route), port, self._lease.id)
            except OSError as error:
                log.warning(
                    "%s: no lifeline (%s), so only its lease shows this node's death",
                    self._site,
                    error,
                )
        return self._listener.address if self._listener else ""

    def _address_of(self, offer: Offer | None) -> str:
        return f"{offer.host or self._route or self._config.host}:{offer.port}" if offer else ""

    def _refused(self, tenure: Tenure) -> None:
        """A round has gone by. Unless the node had given it up, the node is out."""
        if tenure is self.running:
            self._control.doubt()
        tenure.advance_by_self("over", "evicted" if tenure is self.running else "rejoined")

    async def _follow(self) -> None:
        try:
            while not self.ended:
                await self._control.advance()
                self._react()
        except RendezvousError as error:
            self._lose(error)

    def _react(self) -> None:
        keys, control = self._site.keys, self._control.keys
        run = control.get(keys.run)
        assert self.past
        assert self._duties
        if not (self._control.registered and run and run.create_revision == self.past.run):
            self._lose()
            return
        if key := control.get(keys.round):
            self._note_round(key)
        if keys.finished in control:
            self._note_finish()
        self._duties.update(control, self.round)
        self.changed.notify()

    def _note_round(self, key: KeyValue) -> None:
        me = self._lease.id
        if self.round is None or self._token != key.mod_revision:
            self.round, self._token = decode_round(key.key, key.value), key.mod_revision
        round, changes = self.round, Changes(self._token)
        if change := self._control.keys.get(self._site.keys.change):
            latest = decode(Changes.load, change.key, change.value)
            changes = latest if latest.token == changes.token else changes
        self.round_state = changes.state
        if self.tenure and self.tenure.token != changes.token:
            self._refused(self.tenure)
        if me in round.ranks and not self.running and changes.token > self._me.gave_up:
            self.tenure = Tenure(self._site, self._me, round, key, self._refused)
        if self.tenure and self.tenure.token == changes.token:
            for cause in changes.causes:
                self.tenure.advance(cause)

    def _note_finish(self) -> None:
        self.finished = True
        if self.tenure:
            self.tenure.advance(Cause("outdated", "finished"))
        self.changed.notify()

    def _lose(self, error: RendezvousError | None = None) -> None:
        self.error = error
        cause = error or "its lease lapsed, it was left out as a straggler, or the run has gone"
        # Before any round, a run can go with its first node, and the others just start another.
        level = logging.WARNING if self.round or error else logging.INFO
        log.log(level, "%s: %r has lost its place: %s", self._site, self._me.node_id, cause)
        if self.tenure:
            self.tenure.advance_by_self("over", "evicted")
        self._stop()
        self._site.revoke_soon(self._lease.id, self._lease.ttl)
        if self._listener:
            self._listener.close(farewell=False)

    def _stop(self) -> None:
        self.ended = True
        self._control.close()
        while self._tasks:
            self._tasks.pop().cancel()
        if self._duties:
            self._duties.close()
        self.changed.notify()
