"""What one node has learnt of its connections to its peers, across its rounds and registrations."""

from collections.abc import Callable, Sequence

from asyncrdzv._protocol.life import Input
from asyncrdzv._rendezvous.config import Config
from asyncrdzv._rendezvous.gather import Gathers
from asyncrdzv._rendezvous.job_handle import JobHandle
from asyncrdzv._rendezvous.node.exit_intent import ExitIntent
from asyncrdzv._rendezvous.node.registration import bug_error
from asyncrdzv._rendezvous.reach import Blocker, Prober, Route, Survey, wait_until_healed
from asyncrdzv._rendezvous.round_state import RoundState
from asyncrdzv._runtime import Tasks, bridge, log
from asyncrdzv._runtime.time import Deadline
from asyncrdzv.errors import JobFinishedError, RendezvousError, StaleRoundError


class Connectivity:
    """Tests a round's connections for the adapters, and tells the node if it must stay out.

    Its port opens with the first test, and stays open until `close`, so that a node that is out
    can find out whether it may come back.
    """

    def __init__(
        self,
        job: JobHandle,
        config: Config,
        exit_intent: ExitIntent,
        tell: Callable[[Input, RendezvousError | None], object],
    ) -> None:
        self._job = job
        self._config = config
        self._exit_intent = exit_intent
        self._tell = tell
        self._tasks = Tasks(bridge.tasks, self._fail)
        self._prober: Prober | None = None
        self._seniority = 0
        #: How often in a row it has had to go, and whom it could not connect with the last time.
        self._failures = 0
        self._blockers: Sequence[Blocker] = ()

    async def test(
        self,
        round: RoundState,
        gathers: Gathers,
        barrier: str,
        only_interface: str | None,
        deadline: Deadline,
        training: tuple[int, int],
    ) -> Route:
        """Raises `StaleRoundError` on every rank if some cannot connect."""
        round.check()
        prober = self._prober = self._prober or Prober(self._tasks)
        survey = Survey(round, gathers, prober, self._seniority)
        outcome = await survey.run(barrier, only_interface, deadline, training)
        if not outcome.trouble:
            self._seniority, self._failures = outcome.seniority, 0
            return outcome.route
        if outcome.blockers:
            log.warning(
                "%s; check firewalls and routes. It will come back once they let it",
                outcome.trouble,
            )
            self._blockers, self._failures = outcome.blockers, self._failures + 1
            if not round.over:
                self._exit_intent.say("unreachable", outcome.trouble)
                self._tell(Input.ISOLATED, None)
        else:
            log.warning("%s; regrouping without them", outcome.trouble)
        raise StaleRoundError(f"{outcome.trouble}; call join() for the next round")

    def probe(self) -> None:
        """Tell the node once it can come back."""
        self._tasks.start(self._wait_until_healed())

    def close(self) -> None:
        """The node has left the run. What it has done there counts for nothing in another."""
        self._seniority, self._failures, self._blockers = 0, 0, ()
        self._tasks.cancel()
        if self._prober:
            self._prober.close()
        self._prober = None

    async def _wait_until_healed(self) -> None:
        assert self._prober
        try:
            await wait_until_healed(self._job, self._prober, self._blockers, self._failures)
        except JobFinishedError as error:
            self._tell(Input.RUN_FINISHED, error)
        except RendezvousError as error:
            self._tell(Input.ERROR, error)
        else:
            log.info("%s: %r tries again to join its peers", self._job, self._config.node_id)
            self._tell(Input.HEALED, None)

    def _fail(self, bug: BaseException) -> None:
        self._tell(Input.BUG, bug_error(self._job, self._config, bug))
