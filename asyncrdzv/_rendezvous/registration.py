"""One life of a node in a run: its lease, its key, and its one watch, on `control/`."""

import asyncio
import ipaddress
import logging

from attrs import evolve

from asyncrdzv import _runtime
from asyncrdzv._etcd import (
    FullError,
    KeyValue,
    Lease,
    LeaseGoneError,
    Reply,
    Watch,
    keep_alive,
    ops,
    revoke,
)
from asyncrdzv._protocol.records import (
    Cause,
    Changes,
    Departure,
    Member,
    Ousted,
    Round,
    State,
    decode,
    decode_round,
)
from asyncrdzv._rendezvous.admission import Admission, Past, evicted_error
from asyncrdzv._rendezvous.config import Config, check_fits_roster
from asyncrdzv._rendezvous.duties import Duties
from asyncrdzv._rendezvous.lifeline import Listener
from asyncrdzv._rendezvous.site import Site, put
from asyncrdzv._rendezvous.tenure import Tenure
from asyncrdzv._runtime import log
from asyncrdzv._time import NEVER, Deadline, Signal
from asyncrdzv.errors import RendezvousError


class Registration:
    def __init__(self, site: Site, config: Config) -> None:
        self._site = site
        self._config = config
        self._lease = Lease(config.lease_ttl)
        self._me = Member(config.node_id, self._lease.id, config.host, config.meta)
        self._key = site.keys.member(config.node_id)
        self._mine = ops.held_by(self._key, self._lease.id)
        self._control: dict[bytes, KeyValue] = {}
        self._news = Signal()
        self._in_doubt = False
        self._granted = False
        self._tasks: list[asyncio.Task[None]] = []
        self._listener: Listener | None = None
        self._duties: Duties | None = None
        self._watch = Watch(site.connection, site.control, self._news.notify)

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
        key = self._control.get(self._site.keys.coordinator)
        return key is not None and key.lease == self._lease.id

    @property
    def spare(self) -> bool:
        """Whether a round runs that does not need this node."""
        beside = self.round is not None and self._lease.id not in self.round.ranks
        return beside and self.round_state == "current"

    async def open(self, past: Past | None, deadline: Deadline) -> None:
        site, lease = self._site, self._lease
        await lease.grant(site.connection, deadline)
        self._granted = True
        renewing = keep_alive(site.connection, lease.id, lease.ttl, self._doubt)
        self._tasks.append(_runtime.spawn(renewing))
        await self._listen()  # Only now is etcd's name sure to resolve.
        check_fits_roster(self._me.seat, self._config.settings)
        try:
            reply = await Admission(site, self._config.settings, self._me, past, deadline).run()
        except LeaseGoneError:
            self._lose()
            return
        run = reply.by_key().get(site.keys.run)
        self.past = Past(lease.id, run.create_revision if run else 0)
        self._duties = Duties(site, self._config, self._me)
        self._take_list(reply)
        if not self.ended:
            self._tasks.append(_runtime.spawn(self._follow()))

    async def give_up(self, tenure: Tenure, deadline: Deadline) -> None:
        """Ask for the next round."""
        tenure.advance_by_self("broken", "rejoined")
        self._me = evolve(self._me, gave_up=tenure.token)
        rejoining = put(self._key, self._me, self._lease.id)
        reply = await self._site.connection.txn(tenure.fence, [rejoining], deadline=deadline)
        if not reply.succeeded:
            self._doubt()

    async def finish(self, linger: float, deadline: Deadline) -> bool:
        """False if the node has lost its place."""
        run = self._control.get(self._site.keys.run)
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

    async def _listen(self) -> None:
        port, host = self._config.lifeline_port, self._config.host
        if port is None:
            return
        failure: object = "no route to etcd"
        for address in (
            host if _is_address(host) else None,
            await self._site.connection.local_address(),
        ):
            try:
                if address:
                    self._listener = Listener(address, port, self._lease.id)
                    self._me = evolve(self._me, lifeline=self._listener.address)
                    return
            except OSError as error:
                failure = error
        log.warning(
            "%s: no lifeline (%s), so only its lease shows this node's death", self._site, failure
        )

    def _doubt(self) -> None:
        """Something suggests that the node's key has gone. The key decides."""
        self._in_doubt = True
        self._news.notify()

    def _refused(self, tenure: Tenure) -> None:
        """A round has gone by. Unless the node had given it up, the node is out."""
        if tenure is self.running:
            self._doubt()
        tenure.advance_by_self("over", "evicted" if tenure is self.running else "rejoined")

    async def _follow(self) -> None:
        site = self._site
        try:
            while not self.ended:
                await self._news.until(lambda: self._watch.news or self._in_doubt)
                updates = self._watch.take()
                for kv, deleted in updates or ():
                    if deleted:
                        self._control.pop(kv.key, None)
                    elif kv.key == site.keys.ousted:
                        self._hear(decode(Ousted.load, kv.key, kv.value))
                    else:
                        self._control[kv.key] = kv
                if updates is None or self._in_doubt:
                    self._in_doubt = False
                    self._take_list(await self._list())
                else:
                    self._react()
        except RendezvousError as error:
            self._lose(error)

    async def _list(self) -> Reply:
        site = self._site
        reads = (
            ops.get(site.control),
            ops.get(self._key),
            ops.get(site.keys.evicted(self._lease.id)),
        )
        while True:
            try:
                return await site.connection.read(*reads, deadline=NEVER)
            except FullError as error:  # Older etcds refuse even reads. That must end no round.
                log.error("%s: %s", site, error)
                await asyncio.sleep(self._lease.ttl)

    def _hear(self, notice: Ousted) -> None:
        if notice.how == "reset" or self._lease.id in notice.registrations:
            if notice.how != "straggled":
                raise evicted_error(self._site, self._me.node_id, notice.how)
            self._in_doubt = True

    def _take_list(self, reply: Reply) -> None:
        self._watch.listed(reply.revision)
        self._control = listed = reply.by_key()
        if mark := listed.get(self._site.keys.evicted(self._lease.id)):
            how = decode(Departure.load, mark.key, mark.value).how
            raise evicted_error(self._site, self._me.node_id, how)
        if self._key in listed and listed[self._key].lease == self._lease.id:
            self._react()
        else:
            self._lose()

    def _react(self) -> None:
        keys, control = self._site.keys, self._control
        run = control.get(keys.run)
        assert self.past
        assert self._duties
        if not run or run.create_revision != self.past.run:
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
        self.round = round = decode_round(key.key, key.value)
        changes = Changes(key.mod_revision)
        if change := self._control.get(self._site.keys.change):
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
        self._watch.close()
        while self._tasks:
            self._tasks.pop().cancel()
        if self._duties:
            self._duties.close()
        self.changed.notify()


def _is_address(host: str) -> bool:
    try:
        return not ipaddress.ip_address(host).is_unspecified
    except ValueError:
        return False
