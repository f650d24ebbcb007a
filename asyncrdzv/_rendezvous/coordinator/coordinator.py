"""Drives the planner: feeds it the members' watch and the clock, and carries out its actions."""

import asyncio
import contextlib
import itertools
from collections.abc import Sequence

from attrs import evolve

from asyncrdzv._etcd import KeyValue, Lease, Reply, Span, Watch, keep_alive, ops
from asyncrdzv._etcd.ops import Compare, Op
from asyncrdzv._protocol.backoff import Backoff, HostTimer
from asyncrdzv._protocol.planner import Action, Announce, Commit, LeaveOut, Timer
from asyncrdzv._protocol.records import DamagedError, Member, Ousted
from asyncrdzv._protocol.view import MemberView
from asyncrdzv._rendezvous.config import Config
from asyncrdzv._rendezvous.coordinator.history_writer import HistoryWriter
from asyncrdzv._rendezvous.job_handle import JobHandle, put
from asyncrdzv._rendezvous.lifeline import Lifeline
from asyncrdzv._rendezvous.reports import some
from asyncrdzv._runtime import Tasks, log
from asyncrdzv._runtime.time import NEVER, Deadline, Signal, earliest
from asyncrdzv.errors import ConfigError, RendezvousError

#: The run's keys outlive its last coordinator by this long, plus two of a node's leases.
RUN_TTL = 120
_STRAGGLERS_AT_ONCE = 100
_MOST_GUARDED = 256
#: Nodes that start together form their round sooner than this. Until then, moving the run to
#: its own lease is left to that commit, and the waiting nodes' lifelines are left alone.
_RUSH_SECONDS = 0.25
_RETRY_SECONDS = 5


class _Overtaken(Exception):
    """etcd is not as it was listed."""


class Coordinator:
    """Plans the rounds for as long as `key`, the coordinator's, is this node's.

    Every write compares all that its plan rests on. If one fails, it lists the job and plans anew.
    """

    def __init__(
        self,
        job: JobHandle,
        config: Config,
        key: KeyValue,
        run: KeyValue,
        lifeline: Lifeline,
        known: Sequence[Member],
    ) -> None:
        self._job = job
        self._config = config
        self._lifeline = lifeline
        #: Describes nodes that may have gone before a list. The first is the last coordinator.
        self._known = known
        #: Two parts of the fence, as of the last list or write.
        self._finished: Compare = {}
        self._change_revision = 0
        self._still_coordinates = ops.created_at(key.key, key.create_revision)
        self._term = key.create_revision
        self._run = run
        # A run's key is written by its first node, on that node's lease, and then moved.
        self._new_lease = Lease(RUN_TTL + 2 * config.lease_ttl) if run.version == 1 else None
        self._run_lease = self._new_lease.id if self._new_lease else run.lease
        self._signal = Signal()
        self._timers: dict[Timer, tuple[int, Deadline]] = {}
        self._backoff = Backoff()
        self._history = HistoryWriter(job, run.create_revision)
        self._rush = Deadline(_RUSH_SECONDS)

    async def lead(self, tasks: Tasks) -> None:
        """Plan until cancelled or deposed. etcd's errors are logged, and outlasted."""
        job = self._job
        renewing = tasks.start(self._renew_run())
        try:
            while True:
                try:
                    with (
                        Watch(job.connection, job.comings_and_goings, self._signal.notify) as watch,
                        contextlib.ExitStack() as stack,
                    ):
                        # With each try, since a reset may have revoked the history's lease.
                        stack.callback(tasks.start(self._history.keep_lease()).cancel)
                        if self._new_lease:
                            await self._new_lease.grant(job.connection, NEVER)
                        return await self._follow(watch)
                except RendezvousError as error:
                    log.error("%s cannot regroup for now: %s", job, error)
                    await asyncio.sleep(_RETRY_SECONDS)
        finally:
            renewing.cancel()
            self._lifeline.watch("as coordinator", ())

    async def _renew_run(self) -> None:
        fresh = self._new_lease is not None
        while True:  # In an outage, a renewal can come before the grant.
            await keep_alive(self._job.connection, self._run_lease, RUN_TTL, fresh=fresh)
            fresh = True

    async def _follow(self, watch: Watch) -> None:
        await self._signal.until(lambda: watch.news)
        watch.take()
        while view := await self._list(watch):
            try:
                while True:
                    await self._step(view, watch)
            except _Overtaken:
                self._known = [*self._known[:1], *view.planner.members.values()]

    async def _list(self, watch: Watch) -> MemberView | None:
        job, keys = self._job, self._job.keys
        try:
            reads = ops.get(job.overview), *self._history.reads
            reply = await job.connection.read(*reads, deadline=NEVER)
        except ConfigError as error:
            reply = await job.connection.read(ops.get(job.overview), deadline=NEVER)
            log.warning("%s keeps no history: %s", job, error)
            self._history.enabled = False
        watch.listed(reply.revision)
        listed = reply.by_key()
        self._history.listed(listed)
        key, run = listed.get(keys.coordinator), listed.get(keys.run)
        if not key or not run or key.create_revision != self._term:
            return None
        if run.create_revision == self._run.create_revision:
            self._run = run
        if run.version > 1:
            self._new_lease = None
        self._finished = job.same(keys.finished, listed)
        self._change_revision = listed[keys.change].mod_revision if keys.change in listed else 0
        self._timers.clear()
        return MemberView(keys, listed, self._report, self._known, self._backoff)

    def _report(self, damage: DamagedError) -> None:
        log.warning("%s: skipping a key: %s", self._job, damage)

    async def _step(self, view: MemberView, watch: Watch) -> None:
        updates = watch.take()
        if updates is None:
            raise _Overtaken
        for kv, deleted in updates:
            view.delete(kv.key) if deleted else view.put(kv)
        soonest = self._run_timers(view)
        if action := view.planner.decide():
            await self._carry_out(action, view, watch)
        elif not view.planner.round.number and not self._rush.passed:
            await self._signal.until(lambda: watch.news, earliest(soonest, self._rush))
        elif self._new_lease:
            await self._write(view, [])
        else:
            waiting = itertools.islice(view.planner.newcomers.values(), _MOST_GUARDED)
            self._lifeline.watch("as coordinator", (member.roster_entry for member in waiting))
            await self._signal.until(lambda: watch.news, soonest)

    def _run_timers(self, view: MemberView) -> Deadline:
        """Start and expire the planner's timers, and return the next to expire."""
        running = {}
        for timer, generation in view.planner.timers().items():
            started, deadline = self._timers.get(timer, (None, NEVER))
            deadline = deadline if started == generation else self._start_timer(timer)
            if deadline.passed:
                view.planner.expire(timer, generation)
            else:
                running[timer] = generation, deadline
        self._timers = running
        if running.keys() != view.planner.timers().keys():  # One timer's end has begun another.
            return self._run_timers(view)
        return earliest(*(deadline for _, deadline in running.values()))

    def _start_timer(self, timer: Timer) -> Deadline:
        if not isinstance(timer, HostTimer):
            config = self._config
            return Deadline(config.last_call if timer == "last_call" else config.straggler_timeout)
        if timer.holds:
            log.warning(
                "%s: newcomers from host %r keep dying, so the next are held back for %g s",
                self._job,
                timer.host,
                timer.seconds,
            )
        return Deadline(timer.seconds)

    async def _carry_out(self, action: Action, view: MemberView, watch: Watch) -> None:
        keys, lease = self._job.keys, self._run_lease
        await self._history.ready()
        match action:
            case Commit(round):
                origin, history = self._history.next_round(view, round)
                round = evolve(round, origin=origin)
                old = keys.rounds, keys.leavers, keys.exit_reasons, keys.stall
                sweep = (ops.delete(Span.under(each)) for each in old)
                reply = await self._write(view, [put(keys.round, round, lease), *sweep, *history])
                view.adopt(round, reply.revision)
                self._history.committed()
            case Announce(changes):
                history = self._history.end_of_round(view, changes)
                reply = await self._write(view, [put(keys.change, changes, lease), *history])
                self._change_revision = reply.revision
                view.note_changes(changes)
            case LeaveOut(stragglers):
                await self._leave_out(stragglers[:_STRAGGLERS_AT_ONCE], view)
                await self._signal.until(lambda: watch.news)

    async def _leave_out(self, stragglers: Sequence[Member], view: MemberView) -> None:
        """Delete their keys behind the fence, unless they have just rejoined; then revoke."""
        keys, lease = self._job.keys, self._run_lease
        parts = []
        for member in stragglers:
            key = keys.member(member.node_id)
            removal = self._job.leaving_out(member.node_id, member.registration, lease)
            parts.append(ops.when([ops.written_at(key, view.written[key])], removal))
        notice = Ousted("straggled", tuple(member.registration for member in stragglers))
        reply = await self._write(view, [*parts, put(keys.ousted, notice, lease)])
        if out := list(itertools.compress(stragglers, reply.nested)):
            log.warning(
                "%s goes on without %s, which did not rejoin within straggler_timeout (%g s)",
                self._job,
                some([member.node_id for member in out]),
                self._config.straggler_timeout,
            )
        for member in out:
            self._job.revoke_soon(member.registration, self._config.lease_ttl)

    def _fence(self, view: MemberView) -> list[Compare]:
        """Safety rests on these, not on there being one coordinator. They also void repeats."""
        keys = self._job.keys
        return [
            self._still_coordinates,
            ops.written_at(keys.round, view.planner.token),
            ops.written_at(keys.change, self._change_revision),
            ops.created_at(keys.run, self._run.create_revision),
            ops.value_is(keys.run, self._run.value),
            self._finished,
        ]

    async def _write(self, view: MemberView, parts: list[Op]) -> Reply:
        if self._new_lease:
            parts = [ops.put(self._run.key, self._run.value, self._run_lease), *parts]
        reply = await self._job.connection.txn(self._fence(view), parts, deadline=NEVER)
        if not reply.succeeded:
            raise _Overtaken
        self._new_lease = None
        return reply
