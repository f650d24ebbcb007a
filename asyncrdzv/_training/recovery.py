"""Which state the ranks of a new round go on from. The newest complete commit wins.

A commit is complete if some rank has its snapshot, and each of its shards is with some rank or in
a checkpoint.
"""

from collections.abc import Sequence
from typing import NamedTuple

from asyncrdzv._training.inventory import Checkpoint, CommitId, RankInventory


class Holder(NamedTuple):
    """A live node outside the round, which may hold shards of any commit up to round `token`."""

    token: int
    #: It asks for a rank, and so does the rest of its host.
    ready: bool


class RecoveryProgress(NamedTuple):
    """What etcd says of the job, and how far this recovery has come."""

    #: The last commit that was recorded there.
    recorded: CommitId | None = None
    #: `None` until somebody has looked. Empty once the ranks have waited for `join_timeout`.
    holders: Sequence[Holder] | None = None
    #: The ranks in a host, and whether one more host could not make the round larger.
    host_size: int = 1
    is_full: bool = False
    #: The newest commit that a rank had before a checkpoint was loaded in its place.
    given_up: int = -1
    #: The job has a `checkpoint_dir`, and `FinishCheckpoint` has not been tried.
    may_finish: bool = False


class Restore(NamedTuple):
    """Train from the snapshot of `source`. The ranks in `up_to_date` are at its commit already."""

    commits: int
    source: int
    up_to_date: list[int]
    #: The checkpoint to read the shards from, if the ranks do not hold them all.
    shards_in: str
    warnings: list[str]


class LoadCheckpoint(NamedTuple):
    """Rank 0 reads this checkpoint. Then the plan is made again, from new inventories."""

    name: str
    given_up: int


class WaitForHolders(NamedTuple):
    """A newer commit lacks shards. Look for their holders, and make the plan again."""

    commits: int


class FinishCheckpoint(NamedTuple):
    """The ranks that took shards with them may have saved those. Add the rest, and plan again."""


class WaitForStorage(NamedTuple):
    """Only a checkpoint can have the job's state. Try the storage, and make the plan again."""

    reason: str


class StandAside(NamedTuple):
    """These ranks leave their places to nodes that have the state, and the others join again."""

    ranks: list[int]
    nobody_has_state: bool


class Fail(NamedTuple):
    """The state is lost."""

    reason: str


Plan = (
    Restore
    | LoadCheckpoint
    | WaitForHolders
    | FinishCheckpoint
    | WaitForStorage
    | StandAside
    | Fail
)


def plan_recovery(ranks: Sequence[RankInventory], progress: RecoveryProgress) -> Plan:
    """Decide from each rank's inventory. All ranks come to the same plan, but for its warnings."""
    damaged = {name for each in ranks for name in each.damaged}
    readable = sorted(each for each in ranks[0].checkpoints if each.name not in damaged)
    snapshots = {
        rank: CommitId(each.commits, each.token)
        for rank, each in enumerate(ranks)
        if each.commits is not None
    }
    needed = {each.shard_commit for each in ranks}
    shards_in = {commit: _find_shards(commit, ranks, readable) for commit in needed}
    by_age = sorted(snapshots, key=lambda rank: (snapshots[rank], -rank), reverse=True)
    source = next((r for r in by_age if shards_in[ranks[r].shard_commit] is not None), None)
    commits = -1 if source is None else snapshots[source].number
    newest = snapshots[by_age[0]].number if by_age else -1
    saved = readable[-1].commits if readable else -1

    incomplete = {snapshots[r]: r for r in by_age if snapshots[r].number > max(commits, saved)}
    for rank in incomplete.values():
        if plan := _wait(rank, ranks, progress):
            return plan
    in_memory = source is not None and ranks[source].token and not ranks[source].behind
    if ranks[0].storage_error and not in_memory:
        return WaitForStorage(ranks[0].storage_error)
    if incomplete and progress.may_finish and not ranks[0].storage_error:
        return FinishCheckpoint()
    if saved > max(commits, 0) and readable[-1].name != ranks[0].loaded:
        return LoadCheckpoint(readable[-1].name, max(newest, progress.given_up))
    if commits <= 0 and ranks[0].checkpoints and not readable:
        return Fail(
            f"no checkpoint in {ranks[0].folder} can be read "
            f"({', '.join(each.name for each in ranks[0].checkpoints)}); put back a whole one, or "
            "move them away to train from the start"
        )
    if source is None or commits == 0 < newest:
        cause = "every rank was cut short in a step or while it took another's state"
        cause = _shard_lost(newest) if by_age else cause
        return Fail(f"{cause}, and there is no checkpoint; set checkpoint_dir to survive this")
    if commits == 0 and (spares := [r for r, each in enumerate(ranks) if each.saw_training]):
        return StandAside(spares, nobody_has_state=True)

    trained = (
        r for r in by_age if ranks[r].token and not (ranks[r].loaded or ranks[source].loaded)
    )
    up_to_date = sorted({source, *(r for r in trained if snapshots[r].number == commits)})
    newest = max(newest, progress.given_up)
    warnings = _warnings(commits, newest, bool(ranks[source].loaded), ranks, progress.recorded)
    checkpoint = shards_in[ranks[source].shard_commit] or ""
    return Restore(commits, source, up_to_date, checkpoint, warnings)


def _find_shards(
    commit: CommitId | None, ranks: Sequence[RankInventory], readable: Sequence[Checkpoint]
) -> str | None:
    """Empty if the ranks hold all shards, else a checkpoint's name. `None` if some are missing."""
    found = [shards for each in ranks for shards in each.shards if shards.commit == commit]
    parts = {part for shards in found for part in shards.parts}
    if commit is None or (parts and parts == {part for shards in found for part in shards.held}):
        return ""
    names = {shards.checkpoint for shards in found}
    return next((each.name for each in readable if each.name in names), None)


def _wait(rank: int, ranks: Sequence[RankInventory], progress: RecoveryProgress) -> Plan | None:
    """How to get the shards that the snapshot of `rank` lacks. `None` if they will not come."""
    commits, commit, size = ranks[rank].commits, ranks[rank].shard_commit, progress.host_size
    assert commit and commits is not None  # noqa: PT018
    if progress.holders is None:
        return WaitForHolders(commits)
    holders = [holder for holder in progress.holders if holder.token >= commit.token]
    needed = {rank // size} | {
        r // size for r, each in enumerate(ranks) if commit in (s.commit for s in each.shards)
    }
    others = [r for r in range(len(ranks)) if r // size not in needed]
    if others and progress.is_full and any(holder.ready for holder in holders):
        return StandAside(others, nobody_has_state=False)
    return WaitForHolders(commits) if holders else None


def _warnings(
    commits: int,
    newest: int,
    loaded: bool,
    ranks: Sequence[RankInventory],
    recorded: CommitId | None,
) -> list[str]:
    """Each way in which going on from `commits` is, or may be, a step back."""
    found = []
    if error := ranks[0].storage_error:
        found.append(f"going on from memory, with no look at the checkpoints: {error}")
    if newest > commits:
        to = f"{'the checkpoint of ' * loaded}commit {commits}"
        found.append(f"{_shard_lost(newest)}, so all of the state goes back to {to}")
    saved = max(ranks[0].checkpoints, default=None)
    if loaded and saved and saved.commits > commits and saved.name != ranks[0].loaded:
        found.append(
            f"going back from commit {saved.commits}, whose checkpoint is damaged, to commit "
            f"{commits}"
        )
    if recorded and all(each.token != recorded.token for each in ranks):
        if recorded.number > commits:
            found.append(
                f"it had reached at least commit {recorded.number}, and no node or checkpoint has "
                f"that state; going back to commit {commits}"
            )
        elif recorded.number < commits and loaded:
            # A commit tells etcd nothing, so the record is behind even the checkpoint.
            found.append(
                "the nodes that trained it have gone, and with them any commit after the "
                f"checkpoint; going back to its commit {commits}"
            )
    return found


def _shard_lost(commits: int) -> str:
    return f"a shard of commit {commits} has gone together with its copy"
