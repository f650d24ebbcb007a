"""The records that ranks exchange at the start of a round. They travel as JSON."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

#: Names the collectives that ranks make in a recovery and at a commit. Raise it with any change to
#: them. The first two releases had no number, and count as 0.
PROTOCOL = 2


class CommitId(NamedTuple):
    """A commit's count, and the fencing token of the last round that had it. Newer is greater."""

    number: int
    token: int


class HeldShards(NamedTuple):
    """What one rank holds of the shards of one commit."""

    commit: CommitId
    #: All parts of that commit, and those of them that are in this rank's memory.
    parts: Sequence[int] = ()
    held: Sequence[int] = ()
    #: The name of a checkpoint that has all parts, or empty.
    checkpoint: str = ""


class Checkpoint(NamedTuple):
    """A checkpoint in the job's folder. They sort from old to new."""

    commits: int
    #: Above 0 if the name was taken, as it is by a damaged checkpoint of the same commit.
    repeat: int
    name: str


class FailureCounts(NamedTuple):
    """What has gone wrong in `train` since the commit with the number `commits`."""

    commits: int = 0
    rounds: int = 0
    timeouts: int = 0
    deaths: int = 0


class RankInventory(NamedTuple):
    """All that one rank can bring to a recovery."""

    #: The number of the commit in its snapshot, or `None` if it has no snapshot.
    commits: int | None
    #: The fencing token of the last round in which it has trained, or 0.
    token: int = 0
    #: The commit whose shards belong to that snapshot. `None` if nothing in it is sharded.
    shard_commit: CommitId | None = None
    shards: Sequence[HeldShards] = ()
    #: The checkpoint that the snapshot was read from, until the rank trains on it.
    loaded: str = ""
    votes_before_step: bool = False
    #: The `Checking` of replicas that it asks for.
    checking: int = 0
    #: It has stood by while others trained, so the run must not begin anew.
    saw_training: bool = False
    failures: FailureCounts = FailureCounts()
    #: Its `checkpoint_dir`, the checkpoints in it (from rank 0), and those that cannot be read.
    folder: str | None = None
    checkpoints: Sequence[Checkpoint] = ()
    damaged: Sequence[str] = ()
    #: From rank 0: why it cannot list or read them now, if it cannot.
    storage_error: str = ""
    #: The job has gone on without it, as far as it has heard.
    behind: bool = False

    @classmethod
    def load(cls, fields: Any) -> Self:
        raw = cls(*fields)
        return raw._replace(
            shard_commit=raw.shard_commit and CommitId(*raw.shard_commit),
            shards=[HeldShards(CommitId(*each[0]), *each[1:]) for each in raw.shards],
            failures=FailureCounts(*raw.failures),
            checkpoints=[Checkpoint(*each) for each in raw.checkpoints],
        )


def foreign_ranks(protocols: Sequence[tuple[int, int]]) -> list[int]:
    """The ranks that must leave, given each rank's protocol and the last round that it trained in.

    The job's protocol is that of whoever has trained last, and otherwise the oldest. Ranks with
    protocol 0 do not say whether they have trained, so they stay unless another rank has.
    """
    kept, _ = max(protocols, key=lambda each: (each[1], -each[0]))
    return [rank for rank, (protocol, _) in enumerate(protocols) if protocol != kept]
