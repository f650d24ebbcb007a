"""One node, from its first `join()` to its last: what drives the state machine of its life."""

import contextlib
import copy
import sys

from attrs import define

from asyncrdzv._protocol import life
from asyncrdzv._protocol.life import Action, Input, Phase
from asyncrdzv._rendezvous.config import Config
from asyncrdzv._rendezvous.job_handle import JobHandle
from asyncrdzv._rendezvous.node.admission import PastRegistration
from asyncrdzv._rendezvous.node.connectivity import Connectivity
from asyncrdzv._rendezvous.node.exit_intent import ExitIntent
from asyncrdzv._rendezvous.node.heartbeat import HeartbeatSender
from asyncrdzv._rendezvous.node.registration import MasterAddress, Registration
from asyncrdzv._rendezvous.reach.healing import raise_when_finished
from asyncrdzv._rendezvous.round_state import RoundState
from asyncrdzv._runtime import Tasks, Work, bridge, log
from asyncrdzv._runtime.time import NEVER, Deadline, Signal, earliest
from asyncrdzv.errors import JobFinishedError, JoinTimeoutError, RendezvousError, StaleRoundError

#: How long a leave keeps trying, in seconds. A patient one outlasts an election in etcd.
PATIENT, HASTY = 5.0, 0.0
#: A wait is logged after this long, and then ever more rarely.
FIRST_REPORT = 15.0


@define
class _JoinCall:
    """One call of `join()`: what it brought, and its answer once it has one."""

    master: MasterAddress | None
    deadline: Deadline
    answer: RoundState | RendezvousError | None = None


class LocalNode:
    """Turns the user's calls and its registration's news into inputs, and carries out the actions.

    `phase` changes only in `_feed`, and only as `life.step` says. The clock is kept here.
    """

    def __init__(self, job: JobHandle, config: Config) -> None:
        self._job = job
        self._config = config
        self.phase = Phase.OUTSIDE
        self._phase_changed = Signal()
        #: The latest. It has ended, unless the phase is in `life.REGISTERED`.
        self._registration: Registration | None = None
        #: The one that it has lost, until it leaves. It then returns as the same node.
        self._past: PastRegistration | None = None
        #: The latest call. It has its answer, unless the phase is in `life.IN_JOIN`.
        self._call = _JoinCall(None, NEVER)
        #: What `Action.RAISE` raises.
        self._error = RendezvousError()
        #: The requests that end a registration. They go on if their caller is interrupted.
        self._goodbyes = Tasks(bridge.tasks)
        #: Runs while it is out for having been idle.
        self._absence = Tasks(bridge.tasks)
        self.exit_intent = ExitIntent()
        #: If a launcher listens for it.
        self.heartbeat: HeartbeatSender | None = None
        self.connectivity = Connectivity(job, config, self.exit_intent, self._feed)

    def configure(self, config: Config) -> None:
        """Use `config` from the next registration on."""
        self._config = config

    async def join(self, master: MasterAddress | None) -> RoundState:
        if self.phase in life.IN_JOIN:
            raise RendezvousError(
                "this node is in join() already; use one Rendezvous for each node"
            )
        call = self._call = _JoinCall(master, Deadline(self._config.join_timeout))
        try:
            self._feed(Input.JOIN)
            await self._wait_for_answer(call)
        finally:
            if call.answer is None:  # The caller was cancelled.
                self._feed(Input.LEAVE)
        if isinstance(call.answer, RoundState):
            return call.answer
        await self._goodbyes.wait()
        assert call.answer
        # The same error may be raised again, and must not keep this call's frames alive.
        raise copy.copy(call.answer) from call.answer.__cause__

    async def leave(self, in_good_order: bool, patience: float, wait: Deadline = NEVER) -> None:
        """Keep trying to tell etcd for `patience` seconds, but return at `wait` at the latest."""
        bug = self._error if self.phase is Phase.CRASHED else None
        interruption = RendezvousError("leave() was called while this node was in join()")
        self._feed(
            Input.LEAVE,
            interruption if self.phase in life.IN_JOIN else None,
            in_good_order=in_good_order,
            patience=patience,
        )
        await self._goodbyes.wait(wait)
        if bug:
            raise copy.copy(bug) from bug.__cause__

    async def leave_unasked(self, in_good_order: bool = True, patience: float = PATIENT) -> None:
        """Leave with no caller to raise anything to, as when the user has dropped this node."""
        with contextlib.suppress(RendezvousError):  # A bug of ours, which has been logged.
            await self.leave(in_good_order, patience)

    async def _leave_at_exit(self) -> None:
        # Python notes an uncaught exception here, but does not tell of `sys.exit(1)`.
        if error := getattr(sys, "last_value", None):  # Its text would be the user's code to run.
            self.exit_intent.say("error", type(error).__name__)
        await self.leave_unasked(error is None, HASTY)

    async def finish(self, linger: float) -> None:
        if self._registration and self.phase in life.REGISTERED:
            deadline = Deadline(self._config.store_timeout)
            if await self._registration.finish(linger, deadline):
                return
        saw_finish = self._registration and self._registration.saw_finish
        if not (self.phase is Phase.DISMISSED or (saw_finish and self.phase is not Phase.OUTSIDE)):
            raise StaleRoundError(
                f"node {self._config.node_id!r} is not in {self._job}, so it cannot finish it; "
                "call finish() after join() and before leave(), or use Job.finish()"
            )

    def _feed(
        self,
        input: Input,
        error: RendezvousError | None = None,
        *,
        in_good_order: bool = True,
        patience: float = HASTY,
    ) -> None:
        """Take one step of the node's life. The keywords say how a `WITHDRAW` is to be done."""
        if not (step := life.step(self.phase, input)):
            return
        if self.phase in (Phase.SPARE, Phase.PROBING):  # `join_timeout` begins anew after these.
            self._call.deadline = Deadline(self._config.join_timeout)
        self.phase, self._error = step.phase, error or self._error
        for action in step.actions:
            self._carry_out(action, in_good_order, patience)
        self._absence.cancel()
        if self.phase is Phase.LOST and self._past and self._past.was_idle:
            self._absence.start(self._hear_of_finish())
        if self.phase in life.GONE:
            self._past = None
            self.connectivity.close()
            self.exit_intent.take(leaving=True)
        if self.heartbeat and (latest := self._registration):
            self.heartbeat.note(self.phase, latest.round, ousted=latest.straggled)
        self._phase_changed.notify()

    def _carry_out(self, action: Action, in_good_order: bool, patience: float) -> None:
        call = self._call
        if action is Action.REGISTER:
            bridge.users.add(self._leave_at_exit)
            self._registration = Registration(self._job, self._config, self.exit_intent, self._feed)
            self._registration.begin(self._past, call.master, call.deadline, self._goodbyes)
            return
        registration = self._registration
        assert registration
        match action:
            case Action.GIVE_UP:
                registration.give_up(call.master, call.deadline)
            case Action.WITHDRAW:
                self._past = registration.as_past
                goodbye = registration.withdraw(in_good_order, Deadline(patience))
                self._goodbyes.start(self._say_goodbye(goodbye))
            case Action.DROP_LEASE:
                self._past = registration.as_past or self._past
                self._goodbyes.start(self._say_goodbye(registration.drop()))
            case Action.PROBE:
                self.connectivity.probe()
            case Action.RETURN_ROUND:
                call.answer = registration.round
            case Action.RAISE:
                call.answer = call.answer or self._error

    async def _hear_of_finish(self) -> None:
        """It may be out for longer than the run lingers, and must not then begin another."""
        try:
            await raise_when_finished(self._job)
        except JobFinishedError as error:
            self._feed(Input.RUN_FINISHED, error)
        except RendezvousError as error:
            log.debug("%s: cannot watch for its finish: %s", self._job, error)

    async def _say_goodbye(self, goodbye: Work[None]) -> None:
        try:
            await goodbye
        finally:
            if self.phase not in life.REGISTERED:
                bridge.users.discard(self._leave_at_exit)

    async def _wait_for_answer(self, call: _JoinCall) -> None:
        """Meanwhile, log what the node waits for, and end the wait at `join_timeout`."""
        report = Deadline(FIRST_REPORT)
        while call.answer is None:
            phase, registration = self.phase, self._registration
            assert registration
            timeout = call.deadline if phase in life.TIMED else NEVER
            if await self._phase_changed.until(
                lambda was=phase: call.answer or self.phase is not was,  # type: ignore[misc]
                earliest(timeout, report),
            ):
                continue
            if timeout.passed:
                error = await self._timeout_error(registration, timeout)
                if call.answer is None and self.phase in life.TIMED:
                    self._feed(Input.ERROR, error)
            else:
                await self._report_wait(registration)
                report = Deadline(4 * report.seconds)

    async def _timeout_error(self, registration: Registration, limit: Deadline) -> RendezvousError:
        try:
            return JoinTimeoutError(await registration.explain_wait(limit))
        except RendezvousError as error:
            return error

    async def _report_wait(self, registration: Registration) -> None:
        job, node = self._job, self._config.node_id
        if self.phase is Phase.SPARE:
            why = await registration.why_spare()
            log.warning("%s runs without %r, which waits as a spare%s", job, node, why)
        elif self.phase is Phase.PROBING:
            log.warning("%s runs without %r, which still has no connection with it", job, node)
        elif self.phase in life.TIMED:
            try:
                log.warning("still waiting: %s", await registration.explain_wait(None))
            except RendezvousError as error:
                log.warning("%s: %r waits for etcd: %s", job, node, error)
