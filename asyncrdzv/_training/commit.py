"""The vote at a commit, and what the ranks do after it."""

from collections.abc import Sequence
from typing import NamedTuple

from asyncrdzv._protocol.records import Settings
from asyncrdzv._training.lifecycle import RoundEnd
from asyncrdzv._training.replicas import Digests, find_differences
from asyncrdzv.errors import ConfigError

#: Training waits for the replicas if no rank has as much as this to send.
LARGE_SHARDS = 10**7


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
    #: It has so many bytes of shards to send to a replica.
    to_send: int = 0
    #: It has the connections on which they would go in the background.
    connected: int = False
    #: The shards of an earlier commit are still on their way, from any rank to any other.
    behind: int = False
    #: This is the round's first commit, or the last that a failed round had made.
    urgent: int = False
    #: It is writing a checkpoint. Before a step: from the live weights, so all must wait.
    writing: int = False


class KeepPlan(NamedTuple):
    """What every rank does with a commit's bytes. By default, it holds them before it goes on."""

    #: Nothing is copied, and the last commit that has reached its replicas stays the one to keep.
    pass_over: bool = False
    #: The shards go on the connections of the background, and training does not wait for them.
    in_background: bool = False
    goes_on: bool = False
    #: Make those connections, for later commits.
    connect: bool = False
    #: The commit may be saved, compared or regrouped from, so compare all of each frozen tensor.
    thorough: bool = False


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


def plan_keeping(votes: Sequence[Vote]) -> KeepPlan:
    """Decide from each rank's vote, before `after_vote`. Whatever that acts on is waited for."""
    asked = any(v.changed or v.leaving or v.checkpoint_due or v.news for v in votes)
    thorough = asked or _differ(votes)
    large, connected = (
        max(v.to_send for v in votes) >= LARGE_SHARDS,
        all(v.connected for v in votes),
    )
    if not (large and connected):
        return KeepPlan(connect=large, thorough=thorough)
    if thorough or any(vote.urgent for vote in votes):
        return KeepPlan(in_background=True, thorough=thorough)
    if any(vote.behind for vote in votes):
        return KeepPlan(pass_over=True)
    return KeepPlan(in_background=True, goes_on=True)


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
    return CommitPlan(
        hand_on_to=keeping_places if regroup and len(keeping_places) < len(votes) else [],
        save=stop or any(vote.checkpoint_due for vote in votes),
        stop=stop,
        regroup=regroup,
        all_leave=not staying,
        compare=_differ(votes),
        same_draws=len(votes) > 1 and {vote.draws for vote in votes} == {votes[0].draws or -1},
    )


def _differ(votes: Sequence[Vote]) -> bool:
    digests = {r: Digests(v.trained, v.shards, v.other, v.part) for r, v in enumerate(votes)}
    return bool(find_differences(digests))
