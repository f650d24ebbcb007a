"""When a failed round is a reason to join again, and when the failures have become a loop."""

import time
from collections.abc import Iterable, Set

from asyncrdzv._etcd import FullError
from asyncrdzv._runtime import log
from asyncrdzv.errors import (
    EtcdConnectionError,
    OutcomeUnknownError,
    StaleRoundError,
    StoreTimeoutError,
)
from asyncrdzv.torch._c10d.abort import chain_of

_ATTEMPTS = 3
_MOST_ROUNDS = 10
_ETCD_PAUSE = 1.0


def is_setback(error: BaseException) -> bool:
    """Whether `error` ends only the round."""
    return isinstance(error, StaleRoundError | StoreTimeoutError) or is_etcds_fault(error)


def is_etcds_fault(error: BaseException) -> bool:
    # The store that torch uses raises errors of torch's types in place of ours.
    return isinstance(error, EtcdConnectionError | OutcomeUnknownError) or any(
        isinstance(each, FullError) for each in chain_of(error)
    )


class Setbacks:
    """Counts the rounds that have failed since the last commit.

    The ranks pool their counts at the start of each round, so the counts outlast any one node.
    """

    def __init__(self) -> None:
        self._commits = 0
        #: Rounds that failed in `train`, and those of them in which a rank was waited for in vain.
        self._rounds = self._timeouts = 0
        #: Failures in a row, at any point of a round, with the nodes in `_roster`.
        self._repeats = 0
        self._roster: Set[object] = frozenset()

    def dump(self) -> list[int]:
        return [self._commits, self._rounds, self._timeouts]

    def pool(self, commits: int, dumps: Iterable[list[int]]) -> None:
        self._move_to(commits)
        for at, rounds, timeouts, *_ in dumps:
            if at == commits:
                self._rounds = max(self._rounds, rounds)
                self._timeouts = max(self._timeouts, timeouts)

    def note(
        self, error: Exception, commits: int, roster: Set[object], *, trained: bool, overdue: bool
    ) -> bool:
        """True if it is time to give up, for the reason that has been added to `error`.

        Args:
            error: What ended the round.
            commits: The last commit.
            roster: The round's nodes.
            trained: `train` had been called.
            overdue: The round had gone without a commit for as long as a collective may wait.
        """
        if is_etcds_fault(error):
            log.warning("joining again after commit %d, because of etcd: %s", commits, str(error))
            time.sleep(_ETCD_PAUSE)
            return False
        self._move_to(commits)
        timed_out = isinstance(error, StoreTimeoutError) or "timed out" in str(error).lower()
        # The first rank to time out closes its connections, so the rest may see only that.
        last_of_them = overdue and self._timeouts == _ATTEMPTS - 1
        self._rounds += trained
        self._timeouts += trained and (timed_out or last_of_them)
        self._repeats = self._repeats + 1 if roster == self._roster else 1
        self._roster = roster
        if verdict := self._verdict():
            error.add_note(verdict)
            return True
        # The rendezvous reports a death, but knows nothing of a collective's timeout.
        unreported = self._repeats > 1 or timed_out
        (log.warning if unreported else log.info)(
            "regrouping after commit %d: %s", commits, str(error)
        )
        return False

    def _move_to(self, commits: int) -> None:
        if commits != self._commits:
            self._commits = commits
            self._rounds = self._timeouts = self._repeats = 0

    def _verdict(self) -> str | None:
        where = f"at commit {self._commits}"
        if self._repeats >= _ATTEMPTS:
            return (
                f"The same nodes failed {_ATTEMPTS} times {where}. Check that all ranks make the "
                "same collectives and commits, that they can reach one another, and that "
                "`timeout` is long enough."
            )
        if self._timeouts >= _ATTEMPTS:
            return (
                f"{_ATTEMPTS} rounds timed out {where}, each waiting for a rank that was busy or "
                "hung. If one rank has work of its own there, such as an evaluation or a save on "
                "rank 0, make `timeout` longer than that work."
            )
        if self._rounds >= _MOST_ROUNDS:
            return (
                f"{_MOST_ROUNDS} rounds failed {where} without a further commit. Look in the logs "
                "of the nodes that went: the next step may kill or hang whichever rank takes it. "
                "If nodes just go often, commit more often."
            )
        return None
