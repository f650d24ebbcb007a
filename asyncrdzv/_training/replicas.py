"""Which ranks' states differ, and whether a majority outvotes them."""

from collections import Counter
from collections.abc import Mapping, Sequence
from enum import IntEnum
from typing import Literal, NamedTuple

#: The tensors that optimizers step, with those optimizers' state; a rank's shards; and all else
#: but buffers.
Kind = Literal["trained", "shards", "other"]


class Checking(IntEnum):
    """What the ranks compare. A round does the least that any of its ranks asks for."""

    NOTHING = 0
    #: The ranks train apart by design, as under local SGD.
    OTHER_ONLY = 1
    ALL = 2


class Digests(NamedTuple):
    """One rank's checksums of each kind: of its whole state, or of the part that a vote covers."""

    trained: int = 0
    shards: int = 0
    other: int = 0
    #: Only ranks with the same part have the same shards.
    part: int = 0


class Difference(NamedTuple):
    """Some `ranks` differ from `reference`, which has the commonest state."""

    kind: Kind
    reference: int
    ranks: list[int]
    #: They are to take the majority's state.
    outvoted: bool = False


def find_differences(digests: Mapping[int, Digests]) -> list[Difference]:
    """Compare the ranks in `digests`. None is outvoted unless there is a majority in everything."""
    parts: dict[int, list[int]] = {}
    for rank, each in digests.items():
        parts.setdefault(each.part, []).append(rank)
    groups: list[tuple[Kind, Sequence[int]]] = [("trained", [*digests]), ("other", [*digests])]
    groups += [("shards", ranks) for ranks in parts.values()]
    found, decided = [], True
    for kind, ranks in groups:
        sums = {rank: getattr(digests[rank], kind) for rank in ranks}
        if len(counts := Counter(sums.values())) > 1:
            ((usual, count),) = counts.most_common(1)
            reference = next(rank for rank in ranks if sums[rank] == usual)
            found.append(Difference(kind, reference, [r for r in ranks if sums[r] != usual]))
            decided &= kind == "other" or 2 * count > len(ranks)
    return [each._replace(outvoted=decided and each.kind != "other") for each in found]
