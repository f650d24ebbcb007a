"""When failed rounds have become a loop, and when their commit must be saved."""

from collections.abc import Iterable, Mapping
from enum import Enum, auto

from asyncrdzv._training.inventory import FailureCounts

_ATTEMPTS = 3
_MOST_ROUNDS = 10
_DEATHS_TO_SAVE = 2


class FailureKind(Enum):
    """The kinds of error that end only a round."""

    ETCD = auto()
    TIMEOUT = auto()
    PEER = auto()


class RetryBudget:
    """Counts the rounds that have failed since the last commit, and the deaths in them.

    The ranks pool their counts at the start of each round, so the counts outlast any one node.
    A roster maps each node's registration to its host. The nodes of one host die as one.
    """

    def __init__(self) -> None:
        self.counts = FailureCounts()
        #: Failures in a row, at any point of a round, with the nodes in `_roster`.
        self.repeats = 0
        self._roster: Mapping[int, int] = {}
        self._failed_in_train = False

    @property
    def must_save(self) -> bool:
        """Whether the next step may kill whichever rank takes it."""
        return self.counts.deaths >= _DEATHS_TO_SAVE

    def begin_round(self, roster: Mapping[int, int]) -> None:
        """Count the nodes of a failed round that have not come to this one."""
        if self._failed_in_train:
            dead = {host for node, host in self._roster.items() if node not in roster}
            self.counts = self.counts._replace(deaths=self.counts.deaths + len(dead))
        self._failed_in_train = False

    def pool(self, commits: int, others: Iterable[FailureCounts]) -> None:
        self._move_to(commits)
        for each in others:
            if each.commits == commits:
                self.counts = FailureCounts(*map(max, self.counts, each))

    def note(
        self,
        failure: FailureKind,
        commits: int,
        roster: Mapping[int, int],
        *,
        in_train: bool,
        overdue: bool,
    ) -> str | None:
        """Count a failed round. Returns the reason to give up, if it is time to.

        `overdue` says that it had gone without a commit for as long as a collective may wait.
        """
        if failure is FailureKind.ETCD:
            return None
        self._move_to(commits)
        _, rounds, timeouts, deaths = self.counts
        # The first rank to time out closes its connections, so the rest may see only that.
        timed_out = failure is FailureKind.TIMEOUT or (overdue and timeouts == _ATTEMPTS - 1)
        if in_train:
            self.counts = FailureCounts(commits, rounds + 1, timeouts + timed_out, deaths)
        self.repeats = self.repeats + 1 if roster.keys() == self._roster.keys() else 1
        self._roster, self._failed_in_train = roster, in_train
        return self._reason_to_give_up()

    def _move_to(self, commits: int) -> None:
        if commits != self.counts.commits:
            self.counts, self.repeats = FailureCounts(commits), 0

    def _reason_to_give_up(self) -> str | None:
        where = f"at commit {self.counts.commits}"
        if self.repeats >= _ATTEMPTS:
            return (
                f"The same nodes failed {_ATTEMPTS} times {where}. Check that all ranks make the "
                "same collectives and commits, that they can reach one another, and that "
                "`timeout` is long enough."
            )
        if self.counts.timeouts >= _ATTEMPTS:
            return (
                f"{_ATTEMPTS} rounds timed out {where}, each waiting for a rank that was busy or "
                "hung. If one rank has work of its own there, such as an evaluation or a save on "
                "rank 0, make `timeout` longer than that work."
            )
        if self.counts.rounds >= _MOST_ROUNDS:
            return (
                f"{_MOST_ROUNDS} rounds failed {where} without a further commit. Look in the logs "
                "of the nodes that went: the next step may kill or hang whichever rank takes it. "
                "If nodes just go often, commit more often."
            )
        return None
