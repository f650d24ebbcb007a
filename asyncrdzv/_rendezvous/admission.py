"""Getting a node's key into a run: starting the run, replacing a holder, or being turned away."""

from typing import NamedTuple

from asyncrdzv._etcd import KeyValue, Reply, Watch, ops
from asyncrdzv._protocol.records import Departure, How, Member, Settings, decode, encode
from asyncrdzv._rendezvous.reports import some
from asyncrdzv._rendezvous.site import Listed, Site
from asyncrdzv._runtime import log
from asyncrdzv._runtime.time import Deadline, Signal
from asyncrdzv.errors import ConfigError, EvictedError, JobFinishedError, JoinTimeoutError


class Past(NamedTuple):
    """The registration that a returning node has lost, and the run that it was in."""

    registration: int
    run: int


def evicted_error(site: Site, node_id: str, how: How) -> EvictedError:
    cause = {
        "replaced": "another node has registered with the same node_id",
        "reset": "an operator has reset the job",
    }.get(how, "an operator has evicted it")
    return EvictedError(
        f"node {node_id!r} is out of {site}: {cause}; only a new Rendezvous can join again"
    )


def check_not_evicted(site: Site, listed: Listed, node_id: str, registration: int) -> None:
    if mark := listed.get(site.keys.evicted(registration)):
        raise evicted_error(site, node_id, decode(Departure.load, mark.key, mark.value).how)


def finished_error(site: Site) -> JobFinishedError:
    return JobFinishedError(
        f"{site} has finished; a new run can start once its nodes have left and its linger has "
        "passed, or at once under another run_id"
    )


class Admission:
    def __init__(
        self, site: Site, settings: Settings, me: Member, past: Past | None, deadline: Deadline
    ) -> None:
        self._site = site
        self._settings = settings
        self._me = me
        self._past = past
        self._deadline = deadline
        keys = site.keys
        self._key = keys.member(me.node_id)
        self._bars = [keys.linger, *([keys.evicted(past.registration)] if past else [])]
        self._reads = [ops.get(site.control), *map(ops.get, (self._key, *self._bars))]
        record = encode(me.dump())
        self._put_me = ops.put(self._key, record, me.registration)
        self._put_coordinator = ops.put(keys.coordinator, record, me.registration)

    async def run(self) -> Reply:
        """Returns `control/` and the node's key, as of a moment when it was registered."""
        reply = await self._try_the_usual()
        while not self._is_in(reply):
            reply = await self._clear_the_way() or await self._try_the_usual()
        return reply

    def _is_in(self, reply: Reply) -> bool:
        holder = reply.by_key().get(self._key)
        return holder is not None and holder.lease == self._me.registration

    async def _try_the_usual(self) -> Reply:
        """In one request, enter a live run or start the first.

        A coordinator stands for "there are members" here, since comparing that range would cost
        etcd O(n) for each node. A new run begins on its first node's lease, so that no other
        node needs a second lease; the coordinator moves it to the run's own.
        """
        keys, settings = self._site.keys, encode(self._settings.dump())
        starting = [ops.put(keys.run, settings, self._me.registration)]
        starting += self._put_me, self._put_coordinator
        entering = ops.when(
            [ops.exists(keys.coordinator), ops.value_is(keys.run, settings)],
            [self._put_me],
            [ops.when([ops.absent(self._site.overview)], starting)],
        )
        free = map(ops.absent, (self._key, keys.finished, *self._bars))
        return await self._site.connection.txn(
            (), [ops.when(free, [entering]), *self._reads], deadline=self._deadline
        )

    async def _clear_the_way(self) -> Reply | None:
        """Take one step past whatever stopped the usual way, or raise."""
        site, keys, deadline = self._site, self._site.keys, self._deadline
        reply = await site.connection.read(
            *self._reads, ops.get(site.members, limit=1), deadline=deadline
        )
        if self._is_in(reply):
            return reply
        listed, anyone = reply.by_key(), reply.found[-1].kvs
        run, holder = listed.get(keys.run), listed.get(self._key)
        returning = bool(self._past and run and self._past.run == run.create_revision)
        self._check_bars(listed, holder, returning)
        settings = decode(Settings.load, run.key, run.value) if run else None
        for each in anyone:  # A foreign key here would keep the job alive for ever.
            if not each.lease:
                decode(Member.load, each.key, b"")
        if run is None or not (anyone or returning):
            await site.wipe(listed, [ops.absent(site.members)] if run else [], deadline)
        elif keys.finished not in listed:
            self._check_settings(settings)
            return await self._enter(listed, run, holder)
        elif holder:
            await site.evict("replaced", holder, run, deadline)
        else:
            await self._wait_for_old_nodes()
        return None

    def _check_bars(self, listed: Listed, holder: KeyValue | None, returning: bool) -> None:
        site, past = self._site, self._past
        if past:
            check_not_evicted(site, listed, self._me.node_id, past.registration)
            if holder and holder.lease != past.registration:
                raise evicted_error(site, self._me.node_id, "replaced")
        if site.keys.linger in listed or (returning and site.keys.finished in listed):
            raise finished_error(site)

    def _check_settings(self, theirs: Settings | None) -> None:
        differences = [
            f"{name} is {getattr(self._settings, name)} here and {getattr(theirs, name)} there"
            for name in ("min_nodes", "max_nodes", "node_unit")
            if getattr(self._settings, name) != getattr(theirs, name)
        ]
        if differences:
            raise ConfigError(
                f"this node's settings differ from those that {self._site} runs with: "
                f"{', '.join(differences)}; use the job's values, or another run_id"
            )

    async def _enter(self, listed: Listed, run: KeyValue, holder: KeyValue | None) -> Reply:
        site, keys = self._site, self._site.keys
        unchanged = [ops.written_at(keys.run, run.mod_revision), ops.absent(keys.finished)]
        unchanged += (
            site.same(self._key, listed),
            ops.held_by(self._key, holder.lease if holder else 0),
        )
        parts = site.eviction("replaced", holder.lease, run.lease) if holder else []
        parts += self._put_me, ops.when([ops.absent(keys.coordinator)], [self._put_coordinator])
        reply = await site.connection.txn(
            (), [ops.when(unchanged, parts), *self._reads], deadline=self._deadline
        )
        if holder and self._is_in(reply):
            site.revoke_soon(holder.lease, 10)
        return reply

    async def _wait_for_old_nodes(self) -> None:
        site, signal, deadline = self._site, Signal(), self._deadline
        log.warning("%s has finished; waiting for its nodes to leave, to start a new run", site)
        old: dict[bytes, KeyValue] = {}
        with Watch(site.connection, site.members, signal.notify) as watch:
            while True:
                in_time = await signal.until(lambda: watch.news, deadline)
                updates = watch.take() if in_time else None
                if updates is None:
                    reads = ops.get(site.members), ops.get(site.keys.finished)
                    reply = await site.connection.read(*reads, deadline=deadline)
                    watch.listed(reply.revision)
                    old = reply.by_key()
                    if not old.pop(site.keys.finished, None):
                        return
                for update in updates or ():
                    if update.deleted:
                        old.pop(update.kv.key, None)
                if not old:
                    return
                if not in_time:
                    names = [decode(Member.load, kv.key, kv.value).node_id for kv in old.values()]
                    raise JoinTimeoutError(
                        f"{site} has finished, but after {deadline.seconds:g} s its nodes have not "
                        f"left ({some(names)}); stop or evict them, or use another run_id"
                    )
