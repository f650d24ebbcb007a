"""The states of one `run_elastic`, how its rounds end, and how it leaves."""

from enum import Enum, auto
from typing import NamedTuple


class RunState(Enum):
    #: It waits for a round, and then takes part in it.
    JOINING = auto()
    #: It waits outside the job for a node that has the state.
    STANDING_ASIDE = auto()
    #: It tells the job that the run is done.
    FINISHING = auto()
    LEAVING = auto()


class RoundEnd(Enum):
    #: `train` has returned on every rank.
    DONE = auto()
    #: At a commit, this rank has stopped for a regroup.
    REGROUP = auto()
    #: At a commit, it leaves: while enough stay to go on, while too few do, or with all others.
    HANDED_OVER = auto()
    STOPPED = auto()
    ALL_STOPPED = auto()
    #: The recovery has asked for another round, or for this rank's place.
    NOT_STARTED = auto()
    STAND_ASIDE = auto()
    #: A peer, a collective or etcd has failed, or SIGTERM has ended something that `train` needs.
    FAILED = auto()
    #: SIGTERM has ended a wait, or the recovery has refused this rank.
    INTERRUPTED = auto()
    #: The user's code has raised: on this rank, or on all.
    ERROR = auto()
    SHARED_ERROR = auto()


#: The state that follows each end of a round.
AFTER = {
    RoundEnd.DONE: RunState.FINISHING,
    RoundEnd.STAND_ASIDE: RunState.STANDING_ASIDE,
    RoundEnd.REGROUP: RunState.JOINING,
    RoundEnd.NOT_STARTED: RunState.JOINING,
    RoundEnd.FAILED: RunState.JOINING,
    RoundEnd.HANDED_OVER: RunState.LEAVING,
    RoundEnd.STOPPED: RunState.LEAVING,
    RoundEnd.ALL_STOPPED: RunState.LEAVING,
    RoundEnd.INTERRUPTED: RunState.LEAVING,
    RoundEnd.ERROR: RunState.LEAVING,
    RoundEnd.SHARED_ERROR: RunState.LEAVING,
}
#: After these, the live state may be in the middle of a step or a transfer. It may be after an
#: error of the user's too, but that one stays as it is for them to look at.
_CUT_SHORT = RoundEnd.NOT_STARTED, RoundEnd.STAND_ASIDE, RoundEnd.FAILED, RoundEnd.INTERRUPTED


class ExitFacts(NamedTuple):
    """Where a rank stands when it is about to leave."""

    #: How its last round has ended, if it has had one.
    end: RoundEnd | None
    #: It holds a commit that it has trained on, and the job has not gone on without it.
    holds_latest: bool = False
    #: Its last call of `train` has returned.
    returned: bool = False
    sharded: bool = False
    has_on_stop: bool = False
    #: Another rank has diverged, and is yet to get this state.
    repairing: bool = False
    #: At that commit, the ranks have begun a checkpoint together, or found too few to stay.
    saved_together: bool = False
    stopped: bool = False


class ExitPlan(NamedTuple):
    """How a rank leaves."""

    #: After SIGTERM, first go on to one more commit if a round forms. Only there can `on_stop` be
    #: called, and only there can shards be handed on.
    commit_again: bool
    #: Write all that it holds of its last commit. Until that is done, keep spares from its place.
    save: bool
    keep_place: bool
    roll_back: bool
    #: Warn that `on_stop` has not had its last commit.
    on_stop_missed: bool


def plan_exit(facts: ExitFacts) -> ExitPlan:
    cut_short, handed_over = facts.end in _CUT_SHORT, facts.end is RoundEnd.HANDED_OVER
    unsaved = facts.holds_latest and not (facts.stopped or facts.returned or handed_over)
    # Copies of shards are written only if their owners may have died before they wrote theirs.
    only_copies_left = facts.sharded and facts.saved_together and not cut_short
    return ExitPlan(
        commit_again=unsaved and (facts.has_on_stop or facts.sharded or facts.repairing),
        save=not (handed_over or only_copies_left),
        keep_place=facts.end in (RoundEnd.ALL_STOPPED, RoundEnd.SHARED_ERROR),
        roll_back=cut_short and not facts.returned,
        on_stop_missed=unsaved and facts.has_on_stop,
    )
