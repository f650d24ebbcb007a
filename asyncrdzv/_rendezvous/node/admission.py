"""Getting a node's key into a run: starting the run, replacing a holder, or being turned away."""

from typing import NamedTuple

from asyncrdzv._etcd import KeyValue, Reply, Watch, laps, ops
from asyncrdzv._protocol.records import Departure, How, Member, Settings, decode, encode
from asyncrdzv._rendezvous.config import check_fits_roster
from asyncrdzv._rendezvous.job_handle import JobHandle, Listed
from asyncrdzv._rendezvous.reports import some
from asyncrdzv._runtime import log
from asyncrdzv._runtime.time import Deadline, Signal
from asyncrdzv.errors import ConfigError, EvictedError, JoinTimeoutError


class PastRegistration(NamedTuple):
    """The registration that a returning node has lost, and the run that it was in."""

    registration: int
    run: int
    #: etcd has been restored from a snapshot since.
    rolled_back: bool = False
    #: It was left out because it showed no sign of work.
    was_idle: bool = False


def evicted_error(job: JobHandle, node_id: str, how: How) -> EvictedError:
    cause = {
        "replaced": "another node has registered with the same node_id",
        "reset": "an operator has reset the job",
    }.get(how, "an operator has evicted it")
    return EvictedError(
        f"node {node_id!r} is out of {job}: {cause}; only a new Rendezvous can join again"
    )


def check_not_evicted(job: JobHandle, listed: Listed, node_id: str, registration: int) -> None:
    if mark := listed.get(job.keys.evicted(registration)):
        raise evicted_error(job, node_id, decode(Departure.load, mark.key, mark.value).how)


class Admission:
    """One attempt to register. Each request is harmless if it is repeated, or loses a race."""

    def __init__(
        self,
        job: JobHandle,
        settings: Settings,
        me: Member,
        past: PastRegistration | None,
        deadline: Deadline,
    ) -> None:
        self._job = job
        self._settings = settings
        self._me = me
        self._past = past
        self._deadline = deadline
        keys = job.keys
        self._key = keys.member(me.node_id)
        self._bars = [keys.linger, *([keys.evicted(past.registration)] if past else [])]
        self._reads = [ops.get(job.control), *map(ops.get, (self._key, *self._bars))]
        record = encode(me.dump())
        self._put_me = ops.put(self._key, record, me.registration)
        self._put_coordinator = ops.put(keys.coordinator, record, me.registration)

    async def run(self) -> Reply:
        """Returns `control/` and the node's key, as of a moment when it was registered."""
        reply = await self._try_the_usual()
        for _ in laps(self._deadline, f"entering {self._job}", JoinTimeoutError):
            if self._is_in(reply):
                break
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
        keys, settings = self._job.keys, encode(self._settings.dump())
        starting = [ops.put(keys.run, settings, self._me.registration)]
        starting += self._put_me, self._put_coordinator
        entering = ops.when(
            [ops.exists(keys.coordinator), ops.value_is(keys.run, settings)],
            [self._put_me],
            [ops.when([ops.absent(self._job.overview)], starting)],
        )
        free = map(ops.absent, (self._key, keys.finished, *self._bars))
        return await self._job.connection.txn(
            (), [ops.when(free, [entering]), *self._reads], deadline=self._deadline
        )

    async def _clear_the_way(self) -> Reply | None:
        """Take one step past whatever stopped the usual way, or raise."""
        job, keys, deadline = self._job, self._job.keys, self._deadline
        reply = await job.connection.read(
            *self._reads, ops.get(job.members, limit=1), deadline=deadline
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
            await job.wipe(listed, [ops.absent(job.members)] if run else [], deadline)
        elif keys.finished not in listed:
            self._check_settings(settings)
            return await self._enter(listed, run, holder)
        elif holder:
            await job.evict("replaced", holder, run, deadline)
        else:
            await self._wait_for_old_nodes()
        return None

    def _check_bars(self, listed: Listed, holder: KeyValue | None, returning: bool) -> None:
        job, past = self._job, self._past
        if past:
            check_not_evicted(job, listed, self._me.node_id, past.registration)
            if holder and holder.lease != past.registration and not past.rolled_back:
                raise evicted_error(job, self._me.node_id, "replaced")
        if job.keys.linger in listed or (returning and job.keys.finished in listed):
            raise job.finished_error()

    def _check_settings(self, theirs: Settings | None) -> None:
        assert theirs
        check_fits_roster(self._me.roster_entry, theirs)
        range = () if theirs.resized else ("min_nodes", "max_nodes")
        differences = [
            f"{name} is {getattr(self._settings, name)} here and {getattr(theirs, name)} there"
            for name in (*range, "node_unit", "nodes_per_host")
            if getattr(self._settings, name) != getattr(theirs, name)
        ]
        if differences:
            raise ConfigError(
                f"this node's settings differ from those that {self._job} runs with: "
                f"{', '.join(differences)}; use the job's values, or another run_id"
            )

    async def _enter(self, listed: Listed, run: KeyValue, holder: KeyValue | None) -> Reply:
        job, keys = self._job, self._job.keys
        unchanged = [ops.written_at(keys.run, run.mod_revision), ops.absent(keys.finished)]
        unchanged += (
            job.same(self._key, listed),
            ops.held_by(self._key, holder.lease if holder else 0),
        )
        parts = job.eviction("replaced", holder.lease, run.lease) if holder else []
        parts += self._put_me, ops.when([ops.absent(keys.coordinator)], [self._put_coordinator])
        reply = await job.connection.txn(
            (), [ops.when(unchanged, parts), *self._reads], deadline=self._deadline
        )
        if holder and self._is_in(reply):
            job.revoke_soon(holder.lease, 10)
        return reply

    async def _wait_for_old_nodes(self) -> None:
        job, signal, deadline = self._job, Signal(), self._deadline
        log.warning("%s has finished; waiting for its nodes to leave, to start a new run", job)
        old: dict[bytes, KeyValue] = {}
        with Watch(job.connection, job.members, signal.notify) as watch:
            while True:
                in_time = await signal.until(lambda: watch.news, deadline)
                updates = watch.take() if in_time else None
                if updates is None:
                    reads = ops.get(job.members), ops.get(job.keys.finished)
                    reply = await job.connection.read(*reads, deadline=deadline)
                    watch.listed(reply.revision)
                    old = reply.by_key()
                    if not old.pop(job.keys.finished, None):
                        return
                for update in updates or ():
                    if update.deleted:
                        old.pop(update.kv.key, None)
                if not old:
                    return
                if not in_time:
                    names = [decode(Member.load, kv.key, kv.value).node_id for kv in old.values()]
                    raise JoinTimeoutError(
                        f"{job} has finished, but after {deadline.seconds:g} s its nodes have not "
                        f"left ({some(names)}); stop or evict them, or use another run_id"
                    )
