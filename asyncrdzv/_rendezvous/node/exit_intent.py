"""What a node knows of why it will go, and how an operator's request to go reaches it."""

from collections.abc import Callable

from asyncrdzv._protocol.history import ExitReason
from asyncrdzv._runtime import log

#: The reasons of a node that stops because a signal or an operator has told it to.
ASKED_TO_GO = "drained", "preempted"


class ExitIntent:
    """Shared by a node's registrations and its adapter. Any thread may use it."""

    def __init__(self) -> None:
        self._exit_reason: ExitReason | None = None
        #: An operator has asked the node to go.
        self.drained = False
        #: The job may need shards that only this process holds, so its launcher must not kill it.
        self.holds_shards = False
        #: It does not get out of its broken round, so its launcher is to replace it.
        self.stuck = False
        #: What makes the program leave as on a preemption. An adapter sets it before `join`.
        self.on_drain: Callable[[], object] | None = None
        #: The program carries out `assign` and `checkpoint`. An adapter sets it before `join`.
        self.takes_requests = False
        #: `run_elastic` has called `train`, so this process has had the job's state.
        self.has_trained = False
        #: As in `Member`, for its next rejoin.
        self.keeps_place = False

    def say(self, reason: str, detail: str = "") -> None:
        """Give the history the reason for the node's next leave or rejoin. The first one stands."""
        self._exit_reason = self._exit_reason or ExitReason.of(reason, detail)

    def take(self, *, leaving: bool) -> ExitReason | None:
        """The reason for a leave or a rejoin. A node that is to go may have to rejoin first."""
        if not leaving and self._exit_reason and self._exit_reason.reason in ASKED_TO_GO:
            return None
        exit_reason, self._exit_reason = self._exit_reason, None
        return exit_reason

    def drain(self, node: object) -> None:
        if self.on_drain:
            log.warning("%s leaves, because an operator drains it", node)
            self.drained = True
            self.say("drained")
            self.on_drain()
