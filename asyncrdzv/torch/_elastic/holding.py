"""What one rank keeps from round to round."""

from collections.abc import Sequence
from typing import Any

from asyncrdzv.torch._state.checkpoint_writer import CheckpointWriter
from asyncrdzv.torch._state.contents import Contents
from asyncrdzv.torch._state.randomness import RandomState, reseed
from asyncrdzv.torch._state.recovery import Recovery


class Holding:
    """This rank's last commit, its own random numbers as of then, and its way to save both."""

    def __init__(
        self, contents: Contents, recovery: Recovery, writer: CheckpointWriter | None
    ) -> None:
        self.contents, self.recovery, self.writer = contents, recovery, writer
        #: The fencing token of the last round that this state was trained in, or 0.
        self.token = 0
        self._rank = 0
        #: By commit: the last one, and the next if its vote has begun.
        self._random: dict[int, RandomState] = {}
        #: A commit, and every rank's random numbers at it.
        self._shared: tuple[int, Sequence[Any]] = (-1, [])

    @property
    def commits(self) -> int:
        return self.recovery.commits

    def begin_round(self, token: int, rank: int) -> None:
        """The live state is the round's, and has been kept."""
        self.token, self._rank = token, rank
        self._random = {self.commits: RandomState.capture()}

    def begin_commit(self) -> None:
        """Before the vote, which may succeed for the others and fail for this rank."""
        self._random[self.commits + 1] = RandomState.capture()

    def commit(self) -> None:
        self.contents.ledger.commits += 1
        self.recovery.keep()
        self.contents.note_commit()
        self._random = {self.commits: self._random[max(self._random)]}

    def resume_random_numbers(self, commits: int, *unique: int) -> None:
        """Go back to where they were at that commit. A rank that was not there gets new ones."""
        if commits in self._random:
            self._random[commits].restore()
        else:
            reseed(commits, *unique)

    def own_random_numbers(self) -> Any:
        return self._random[self.commits].dump()

    def note_random_numbers(self, of_all_ranks: Sequence[Any]) -> None:
        self._shared = self.commits, of_all_ranks

    def checkpoint_is_due(self) -> bool:
        return self.writer is not None and self.writer.due and self.recovery.prepare_loan()

    def save(self) -> None:
        """Begin to write the last commit, if there is a folder and this rank has trained."""
        if not (self.writer and self.token and self.commits > 0):
            return
        commits, streams = self._shared
        if commits != self.commits:
            known = self.commits in self._random
            streams = [None] * self._rank + [self.own_random_numbers()] if known else []
        if loan := self.recovery.lend():
            self.writer.start(loan, streams, self.token)

    def wait_until_saved(self) -> None:
        if self.writer:
            self.writer.wait()
