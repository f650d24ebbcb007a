"""What one rank keeps from round to round."""

from collections.abc import Sequence
from typing import Any

from attrs import evolve

from asyncrdzv.torch._state.checkpoint_writer import CheckpointWriter
from asyncrdzv.torch._state.contents import Contents
from asyncrdzv.torch._state.randomness import RandomState, reseed
from asyncrdzv.torch._state.recovery import Recovery
from asyncrdzv.torch._state.shards import Generation


class Holding:
    """This rank's last commit, its own random numbers as of then, and its way to save both."""

    def __init__(
        self, contents: Contents, recovery: Recovery, writer: CheckpointWriter | None
    ) -> None:
        self.contents, self.recovery, self.writer = contents, recovery, writer
        self.shards = contents.ledger.shards
        #: The fencing token of the last round that this state was trained in, or 0.
        self.token = 0
        self._rank = 0
        #: By commit: the last one, and the next if its vote has begun.
        self._random: dict[int, RandomState] = {}
        #: The last commit at which all ranks began a checkpoint together.
        self._saved_together = -1
        #: A commit, and every rank's random numbers at it.
        self._shared: tuple[int, Sequence[Any]] = (-1, [])

    @property
    def commits(self) -> int:
        return self.recovery.commits

    @property
    def shard_commit(self) -> list[int] | None:
        """Which shards belong to the commit, if it has any."""
        return self.recovery.header.get("attached", {}).get("shards")  # type: ignore[no-any-return]

    def begin_round(self, token: int, rank: int) -> None:
        """The live state is the round's, and has been kept."""
        self.token, self._rank = token, rank
        self.shards.keep_only(self.shard_commit)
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

    def save_with_the_others(self, *, is_scribe: bool) -> None:
        """Begin a checkpoint that all ranks know of: one writes it, or each writes its shards."""
        if shards := self.shards.held(self.shard_commit):
            if shards.cut != self.token:  # Nothing is attached yet, so some may be only copies.
                self._save(shards)
            elif shards.duty is not None:
                self._save(evolve(shards, bundles={shards.duty: shards.bundles[shards.duty]}))
            self._saved_together = self.commits
        elif is_scribe and not self.shard_commit:
            self._save(None)

    def save_alone(self, *, others_may_have_died: bool) -> None:
        """Begin to write all that this rank holds of its last commit."""
        if not self.shard_commit:
            self._save(None)
        elif (shards := self.shards.held(self.shard_commit)) and (
            others_may_have_died or self._saved_together != self.commits
        ):
            self._save(shards)

    def park(self) -> None:
        """Leave the attached objects' last commit in the state, for a later `run_elastic`."""
        if "attached" in self.recovery.header and (loan := self.recovery.lend()):
            self.contents.park(loan.packed.tree())
            loan.give_back()

    def _save(self, shards: Generation | None) -> None:
        if not (self.writer and self.token and self.commits > 0):
            return
        commits, streams = self._shared
        if commits != self.commits:
            known = self.commits in self._random
            streams = [None] * self._rank + [self.own_random_numbers()] if known else []
        if loan := self.recovery.lend():
            self.shards.note_loan()
            shards = shards and evolve(shards, bundles=dict(shards.bundles))  # More may come.
            self.writer.start(loan, streams, self.token, shards)

    def wait_until_saved(self) -> None:
        if self.writer:
            self.writer.wait()
