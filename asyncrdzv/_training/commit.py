"""The vote at a commit, and what the ranks do after it."""

from collections.abc import Sequence
from typing import NamedTuple

from asyncrdzv._protocol.records import Settings
from asyncrdzv._training.lifecycle import RoundEnd
from asyncrdzv._training.replicas import Digests, find_differences
from asyncrdzv.errors import ConfigError


class Vote(NamedTuple):
    """One rank's part in a vote. It travels as a row of integers."""

    #: It has heard that the round is not current.
    changed: int = False
    #: It has had SIGTERM.
    leaving: int = False
    checkpoint_due: int = False
    #: This is no commit's vote, but the one before an optimizer's step.
    stepping: int = False
    #: It has heard of a resize or has an operator's request, which a gather will then share.
    news: int = False
    #: A checksum of the random numbers that it has drawn since the last commit, or 0.
    draws: int = 0
    #: The fields of `Digests`, for the part of the state that this commit compares.
    trained: int = 0
    shards: int = 0
    other: int = 0
    part: int = 0


class CommitPlan(NamedTuple):
    """What every rank does once a commit is published, in this order."""

    #: The ranks that must have all shards between them. Empty if all keep their places, or none.
    hand_on_to: list[int]
    save: bool
    #: Too few ranks stay to form a round, so `on_stop` is called.
    stop: bool
    regroup: bool
    all_leave: bool
    #: The ranks' fingerprints differ, so all of the state is compared before anything else.
    compare: bool
    same_draws: bool

    def end(self, leaving: bool) -> RoundEnd:
        """How the regroup ends the round for a rank."""
        if not leaving:
            return RoundEnd.REGROUP
        if self.all_leave:
            return RoundEnd.ALL_STOPPED
        return RoundEnd.STOPPED if self.stop else RoundEnd.HANDED_OVER


def check_in_step(votes: Sequence[Vote]) -> None:
    if len({bool(vote.stepping) for vote in votes}) > 1:
        raise ConfigError(
            "some ranks have called optimizer.step() and others have not; with "
            "copy_weights=False all must step together"
        )


def after_vote(votes: Sequence[Vote], settings: Settings) -> CommitPlan:
    """Decide from each rank's vote. All ranks come to the same plan."""
    size = settings.nodes_per_host or 1
    staying = [rank for rank, vote in enumerate(votes) if not vote.leaving]
    broken_hosts = {rank // size for rank, vote in enumerate(votes) if vote.leaving}
    going_on = [rank for rank in staying if rank // size not in broken_hosts]
    stop = bool(broken_hosts) and settings.usable(len(going_on)) < settings.min_nodes
    regroup = bool(broken_hosts) or any(vote.changed for vote in votes)
    # Beyond a maximum that was lowered, the highest ranks become spares.
    keeping_places = going_on[: settings.max_nodes] or staying
    digests = {r: Digests(v.trained, v.shards, v.other, v.part) for r, v in enumerate(votes)}
    return CommitPlan(
        hand_on_to=keeping_places if regroup and len(keeping_places) < len(votes) else [],
        save=stop or any(vote.checkpoint_due for vote in votes),
        stop=stop,
        regroup=regroup,
        all_leave=not staying,
        compare=bool(find_differences(digests)),
        same_draws=len(votes) > 1 and {vote.draws for vote in votes} == {votes[0].draws or -1},
    )
