"""One life of a node in a run: from the grant of its lease, through its rounds, to its end."""

import contextlib
import logging
import time
from collections.abc import Callable
from typing import NamedTuple

from attrs import evolve

from asyncrdzv._etcd import KeyValue, Lease, LeaseGoneError, keep_alive, ops
from asyncrdzv._protocol.history import Ending, EndRecord, ExitReason
from asyncrdzv._protocol.life import Input
from asyncrdzv._protocol.records import Cause, Changes, Departure, Member, Ousted, Round
from asyncrdzv._protocol.stalls import WAITS_FROM_NOW_ON, Patience
from asyncrdzv._rendezvous.config import Config, check_fits_roster
from asyncrdzv._rendezvous.coordinator import Election
from asyncrdzv._rendezvous.job_handle import JobHandle, put
from asyncrdzv._rendezvous.lifeline import Lifeline
from asyncrdzv._rendezvous.node.admission import Admission, PastRegistration
from asyncrdzv._rendezvous.node.control_mirror import ControlMirror, RolledBackError
from asyncrdzv._rendezvous.node.exit_intent import ASKED_TO_GO, ExitIntent
from asyncrdzv._rendezvous.node.waiting import explain_wait, why_spare
from asyncrdzv._rendezvous.round_state import RoundState
from asyncrdzv._rendezvous.store_leases import wants_small_leases
from asyncrdzv._runtime import Tasks, Work, bridge, log
from asyncrdzv._runtime.time import NEVER, Deadline
from asyncrdzv.errors import EvictedError, RendezvousError

_WHY_LOST = "it hung, was unreachable or a straggler, its lease lapsed, or the run has gone"


class MasterAddress(NamedTuple):
    """Where a node will serve the others, if its next round makes it rank 0."""

    #: `None` for its address on the route to etcd.
    host: str | None
    port: int


def bug_error(job: JobHandle, config: Config, bug: BaseException) -> RendezvousError:
    """Log an exception of a background task, and make the error that the node's user gets."""
    error = RendezvousError(
        f"node {config.node_id!r} has given up its place in {job}, because one of asyncrdzv's "
        f"background tasks raised {bug!r}; please report this, and call join() to come back"
    )
    error.__cause__ = bug
    log.error("%s", error, exc_info=bug)
    return error


class Registration:
    """A lease, the node's key on it, and the tasks that keep both and follow the job.

    It tells its node what happens, as inputs to the node's life, and never ends by itself: the
    node calls `withdraw` or `drop`. From then on it has no task, and tells nothing more.
    """

    def __init__(
        self,
        job: JobHandle,
        config: Config,
        exit_intent: ExitIntent,
        tell: Callable[[Input, RendezvousError | None], object],
    ) -> None:
        self._exit_intent = exit_intent
        self._drained = False
        self._job = job
        self._config = config
        self._tell_node: Callable[[Input, RendezvousError | None], object] | None = tell
        self._tasks = Tasks(bridge.tasks, self._fail)
        self._lease = Lease(config.lease_ttl)
        self._granted = False
        self._me = Member(
            config.node_id,
            self._lease.id,
            config.host,
            config.meta,
            small_leases=wants_small_leases(job),
            drains=bool(exit_intent.on_drain),
            resizes=True,
            takes_requests=exit_intent.takes_requests,
            host_id=config.host_id,
            local_rank=config.local_rank,
        )
        self._key = job.keys.member(config.node_id)
        self._mine = ops.held_by(self._key, self._lease.id)
        #: This machine's address on its route to etcd.
        self._route: str | None = None
        self._control = ControlMirror(job, self._me, self._lease.ttl)
        self._lifeline = Lifeline(job, config, self._lease.id, self._tasks)
        self._election = Election(job, config, self._lifeline, self._tasks)

        #: Who this was, for a later registration. Set once it has been admitted.
        self.as_past: PastRegistration | None = None
        #: The last round that had a rank for it.
        self.round: RoundState | None = None
        self.saw_finish = False

    @property
    def straggled(self) -> Ousted | None:
        """The notice, if it was removed for keeping the others waiting."""
        return self._control.straggled

    # What the node asks for

    def begin(
        self,
        past: PastRegistration | None,
        master: MasterAddress | None,
        deadline: Deadline,
        after: Tasks,
    ) -> None:
        """Register once the tasks in `after` are done, and follow the job from then on."""
        self._tasks.start(self._live(past, master, deadline, after))

    def give_up(self, master: MasterAddress | None, deadline: Deadline) -> None:
        """Ask for the next round."""
        assert self.round
        self.round.advance_by_self("broken", "rejoined")
        self._me = evolve(
            self._me,
            gave_up=self.round.token,
            master=self._address_of(master),
            drains=bool(self._exit_intent.on_drain),
            takes_requests=self._exit_intent.takes_requests,
            keeps_place=self._exit_intent.keeps_place,
        )
        self._tasks.start(self._write_gave_up(self.round, deadline))

    def withdraw(self, in_good_order: bool, deadline: Deadline) -> Work[None]:
        """End now. Awaiting the result tells etcd."""
        working = self.round if self._works else None
        if self.round:
            self.round.advance_by_self("over", "left")
        self._end()
        exit_reason = self._exit_intent.take(leaving=True)
        return self._write_departure(working, in_good_order, exit_reason, deadline)

    def drop(self) -> Work[None]:
        """End now. Awaiting the result revokes the lease."""
        if self.round:
            self.round.advance_by_self("over", "evicted")
        self._end()
        self._lifeline.close(clean=False)
        return self._revoke()

    async def finish(self, linger: float, deadline: Deadline) -> bool:
        """False if the node has lost its place."""
        run = self._control.run
        if not run or not await self._job.finish(run, [self._mine], linger, deadline):
            return False
        self._note_finish()
        return True

    async def explain_wait(self, timeout: Deadline | None) -> str:
        """What keeps the next round from forming."""
        control = {key: kv for key, kv in self._control.keys.items() if key != self._key}
        return await explain_wait(self._job, control, timeout, list_all=self._election.won)

    async def why_spare(self) -> str:
        """What its host lacks, as the end of a sentence, if that is why it has no rank."""
        return await why_spare(self._job, self._config.settings, self._me)

    # Its tasks

    async def _live(
        self,
        past: PastRegistration | None,
        master: MasterAddress | None,
        deadline: Deadline,
        after: Tasks,
    ) -> None:
        await after.wait(deadline)
        try:
            await self._register(past, master, deadline)
            while self._tell_node:
                self._react()
                await self._control.advance()
        except LeaseGoneError:
            self._lose(Input.PLACE_LOST)
        except RolledBackError:
            await self._discard_restored_run()
        except EvictedError as error:
            self._lose(Input.EVICTION, error)
        except RendezvousError as error:
            self._lose(Input.ERROR, error)

    async def _register(
        self, past: PastRegistration | None, master: MasterAddress | None, deadline: Deadline
    ) -> None:
        job, lease, settings = self._job, self._lease, self._config.settings
        # A full etcd turns a new node away at once. One that has been here may hold the state.
        patience = deadline if past else Deadline(0)
        await job.outlast_full(lambda: lease.grant(job.connection, deadline), patience)
        self._granted = True
        self._tasks.start(keep_alive(job.connection, lease.id, lease.ttl, self._control.doubt))
        # Only now is etcd's name sure to resolve.
        self._route = await job.connection.local_address()
        address = self._lifeline.listen(self._route)
        self._me = evolve(self._me, lifeline=address, master=self._address_of(master))
        self._me = evolve(self._me, lifeline_options=self._lifeline.options(self._me.roster_entry))
        check_fits_roster(self._me.roster_entry, settings)
        await self._control.watching(deadline)
        admission = Admission(job, settings, self._me, past, deadline)
        self._control.start_over(await job.outlast_full(admission.run, patience))
        run = self._control.run
        self.as_past = PastRegistration(lease.id, run.create_revision if run else 0)
        if run and past and past.was_idle and past.run == run.create_revision:
            log.warning("%s: %r was not hung, %s", job, self._me.node_id, WAITS_FROM_NOW_ON)
            note = put(job.keys.patience, Patience(full=True), run.lease)
            await job.outlast_full(
                lambda: job.connection.txn([self._mine], [note], deadline=deadline), patience
            )
        self._tell(Input.ADMITTED)

    async def _write_gave_up(self, round: RoundState, deadline: Deadline) -> None:
        job, me = self._job, self._lease.id
        rejoining = job.exit_reason(me, self._exit_intent.take(leaving=False), round.lease)
        rejoining.append(put(self._key, self._me, me))
        if round.abandoned:
            rejoining.append(ops.put(round.abandoned_key, b"{}", round.lease))
        try:
            reply = await job.outlast_full(
                lambda: job.connection.txn(round.fence, rejoining, deadline=deadline), deadline
            )
        except LeaseGoneError:
            self._control.doubt()
            return
        except RendezvousError as error:
            if round is self.round:  # Or else the write has landed, and the next round has come.
                self._tell(Input.WRITE_FAILED, error)
            return
        if reply.succeeded:
            self._control.note_own_write(reply.revision)
        else:
            self._control.doubt()
        if round is self.round:
            self._tell(Input.GAVE_UP)

    async def _discard_restored_run(self) -> None:
        """What etcd has of the run is out of date, so its nodes start another, as after a wipe."""
        job = self._job
        log.warning("%s: etcd has gone back to an earlier state, so its nodes start anew", job)
        # If this node's key is there, the run is the old one, and no other node has replaced it.
        with contextlib.suppress(RendezvousError):
            await job.wipe(self._control.keys, [self._mine], NEVER)
        # An earlier registration of this node may have come back, and must not pass for a rival.
        self.as_past = PastRegistration(self._lease.id, 0, rolled_back=True)
        self._lose(Input.PLACE_LOST)

    async def _revoke(self) -> None:
        """Whoever waits for this waits for one try. Any more are made in the background."""
        if not await self._job.try_to_revoke(self._lease.id, 0):
            self._job.revoke_soon(self._lease.id, self._lease.ttl)

    async def _write_departure(
        self,
        working: RoundState | None,
        in_good_order: bool,
        exit_reason: ExitReason | None,
        deadline: Deadline,
    ) -> None:
        """If etcd is out of reach, the lifeline or the lease tells the others."""
        revoked = False
        try:
            if self._granted:
                job, me = self._job, self._lease.id
                notes = job.exit_reason(me, exit_reason, self.round.lease) if self.round else []
                if in_good_order or (exit_reason and exit_reason.reason in ASKED_TO_GO):
                    # A member's mark lasts for its round. Anyone else's only informs observers.
                    token, lease = (working.token, working.lease) if working else (0, me)
                    # Without the token, the round breaks as after a death, and the node has "left".
                    goes_on = in_good_order and not (working and working.abandoned)
                    mark = Departure("left", me, token if goes_on else 0)
                    notes.append(put(job.keys.left(me), mark, lease))
                was_last = await job.depart(self._me, notes, deadline)
                revoked = True
                if was_last:
                    fate = ExitReason("left" if in_good_order else "died")
                    await self._end_history(exit_reason or fate, deadline)
        except RendezvousError as error:
            log.warning(
                "%s: %r left, and its lease will lapse: %s", self._job, self._me.node_id, error
            )
        finally:
            self._lifeline.close(clean=revoked)

    async def _end_history(self, exit_reason: ExitReason, deadline: Deadline) -> None:
        """No coordinator is left to say how the run's last round has ended."""
        if (latest := self._control.latest_round()) and (origin := latest.record.origin):
            endings = [Ending("finished")] if self.saw_finish else []
            if self._lease.id in latest.record.ranks and not (
                endings and exit_reason.reason == "left"
            ):
                endings.append(
                    Ending(exit_reason.reason, self._me.node_id, self._me.host, exit_reason.detail)
                )
            end = EndRecord(time.time(), tuple(endings))
            await self._job.add_to_history(latest.changes.token, origin, "last", end, deadline)

    # What it makes of the job's keys

    @property
    def _works(self) -> bool:
        """Whether it has a round that it has not given up."""
        return self.round is not None and self.round.token > self._me.gave_up

    def _react(self) -> None:
        """Turn the mirror's keys into inputs. Of these, `RANKED` answers `join()`."""
        control, run = self._control, self._control.run
        assert self.as_past
        if not (control.registered and run and run.create_revision == self.as_past.run):
            self._lose(Input.PLACE_LOST)
            return
        self._lifeline.answer_challenge(control.keys, then=control.doubt)
        latest = control.latest_round()
        self._election.update(self._me, control.keys, latest and latest.record)
        if latest:
            self._note_round(*latest)
        if self._job.keys.drain(self._lease.id) in control.keys and not self._drained:
            self._drained = True
            self._exit_intent.drain(f"{self._job}: {self._me.node_id!r}")
        if self._job.keys.finished in control.keys:
            self._note_finish()

    def _note_round(self, key: KeyValue, record: Round, changes: Changes) -> None:
        token = changes.token
        if self.round and self.round.token != token and not self.round.over:
            self.round.log_losses(record.lost if record.number == self.round.number + 1 else ())
            self._round_has_passed(self.round)
        if self._lease.id not in record.ranks:
            self._tell(Input.PASSED_OVER if changes.state == "current" else Input.REGROUPING)
            return
        if not self._works and token > self._me.gave_up:
            self.round = RoundState(
                self._job, self._me, record, key, self._tasks, self._round_has_passed
            )
            if record.small_leases:
                self.round.use_small_leases(self._lease.ttl)
            self._tell(Input.RANKED)
        if self.round and self.round.token == token:
            self.round.follow(changes, self._control.keys)

    def _round_has_passed(self, round: RoundState) -> None:
        """Unless the node had given that round up, the node is out."""
        out = round is self.round and self._works
        if out:
            self._control.doubt()
        round.advance_by_self("over", "evicted" if out else "rejoined")

    def _note_finish(self) -> None:
        self.saw_finish = True
        if self.round:
            self.round.advance(Cause("outdated", "finished"))
        self._tell(Input.RUN_FINISHED, self._job.finished_error())

    def _lose(self, input: Input, error: RendezvousError | None = None) -> None:
        if self.as_past:
            was_idle = bool(self.straggled and self.straggled.grace)
            self.as_past = self.as_past._replace(was_idle=was_idle)
            cause = error or _WHY_LOST
            # Before any round, a run can go with its first node, and the others just start another.
            level = logging.WARNING if self._control.has_seen_a_round or error else logging.INFO
            log.log(level, "%s: %r has lost its place: %s", self._job, self._me.node_id, cause)
        self._tell(input, error)

    def _fail(self, bug: BaseException) -> None:
        self._tell(Input.BUG, bug_error(self._job, self._config, bug))

    def _tell(self, input: Input, error: RendezvousError | None = None) -> None:
        """The node acts on it at once, and may have ended this registration when this returns."""
        if self._tell_node:
            self._tell_node(input, error)

    def _end(self) -> None:
        self._tell_node = None
        self._tasks.close()
        self._control.close()
        self._lifeline.stop_watching()

    def _address_of(self, master: MasterAddress | None) -> str:
        return f"{master.host or self._route or self._config.host}:{master.port}" if master else ""
