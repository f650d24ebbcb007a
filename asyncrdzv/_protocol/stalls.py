"""Who keeps the others waiting in a collective, from what each rank says of itself.

A Python stack does not always show a wait: DDP waits inside `backward`, and NCCL wherever a result
is needed. So each rank also counts the collectives that it has begun in each group. A rank that has
begun fewer than a waiting one has not come.
"""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple, Self

from attrs import asdict, frozen

#: In a collective; in a send or a receive; in a call that may hide a collective; anywhere else.
WaitKind = Literal["collective", "message", "perhaps", "elsewhere"]
#: Before the round's first commit; after it; in work that is exempt; done with `train`.
RankActivity = Literal["starting", "working", "busy", "returned"]

MOST_NAMED = 32
WAITS_FROM_NOW_ON = (
    "so from now on it waits the full `timeout` for an idle rank; put long work inside "
    "`with state.busy():`, or set hang_timeout"
)


@frozen
class RankReport:
    """`rounds/<number>/stall/<rank>`: where one rank is."""

    #: The revision of the question that this answers, or 0.
    question: int
    phase: RankActivity
    place: WaitKind
    #: The name of the collective, if its stack shows one.
    operation: str
    #: How many collectives it has begun, by the name of their group.
    counts: Mapping[str, int]
    #: Seconds for which it has not moved, and for which it has not been busy.
    still_for: float
    free_for: float
    #: The innermost line comes last.
    stack: str = ""
    #: It has long shown no sign of work, and has no `hang_timeout` that says what to do then.
    idle: bool = False

    def dump(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def load(cls, fields: Any) -> Self:
        counts = {str(name): int(count) for name, count in fields["counts"].items()}
        return cls(
            int(fields["question"]),
            fields["phase"],
            fields["place"],
            str(fields["operation"]),
            counts,
            float(fields["still_for"]),
            float(fields["free_for"]),
            str(fields["stack"]),
            fields.get("idle") is True,
        )


@frozen
class Finding:
    """`control/stall/finding`: the ranks that hold up the round with `token`."""

    token: int
    #: `"hung"` or `"mismatch"`.
    reason: str
    #: By `time.time()` on the node that found it.
    since: float
    #: Each with its host, and with its stack, which is empty if it does not answer.
    ranks: tuple[tuple[int, str, str], ...]

    def dump(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def load(cls, fields: Any) -> Self:
        ranks = tuple((int(rank), str(host), str(stack)) for rank, host, stack in fields["ranks"])
        return cls(int(fields["token"]), str(fields["reason"]), float(fields["since"]), ranks)


@frozen
class Patience:
    """`control/patience`: how the run has fared with leaving out idle ranks."""

    #: The commit at which it has last done so.
    commits: int = 0
    #: That was a mistake, so from now on it waits for the collectives' timeout.
    full: bool = False

    def dump(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def load(cls, fields: Any) -> Self:
        return cls(int(fields["commits"]), fields["full"] is True)

    def is_repeat(self, commits: int) -> bool:
        """Whether a stall is in the same step. A loop may commit before its step, and not after."""
        return commits <= self.commits + 1


class Diagnosis(NamedTuple):
    """A dict maps a rank to the seconds for which it has waited, or has kept others waiting."""

    hung: dict[int, float]
    silent: dict[int, float]
    #: One rank for each of the different places in which they wait.
    mismatched: dict[int, float]
    #: All that have not come, the busy ones too. Any of them may yet prove to be hung.
    absent: set[int]


def diagnose(reports: Mapping[int, RankReport], silent: set[int]) -> Diagnosis:
    """`reports` are those of the ranks that have answered, and `silent` those that should have."""
    fewest: dict[str, int] = {}
    for report in reports.values():
        for group, count in report.counts.items():
            fewest[group] = min(count, fewest.get(group, count))
    ahead = {
        rank
        for rank, report in reports.items()
        if any(count > fewest[group] for group, count in report.counts.items())
    }
    # If no rank that answers is behind, those in `backward` may well wait for a silent one.
    suspects = set(reports) if silent and not ahead else ahead
    waiting = {
        rank: report
        for rank, report in reports.items()
        if report.place in ("collective", "message")
        or (report.place == "perhaps" and rank in suspects)
    }
    waits = _Waits([each for each in waiting.values() if each.phase in ("starting", "working")])
    absent = {rank: report for rank, report in reports.items() if rank not in waiting}
    # A rank that has returned from `train` waits only for the others to return.
    absent |= {rank: report for rank, report in reports.items() if report.phase == "returned"}
    awaited = {rank: seconds for rank, each in absent.items() if (seconds := waits.for_rank(each))}
    if not awaited and not silent:
        # gloo counts messages as well, so a rank that has sent many may not seem to be behind.
        awaited = {rank: secs for rank, each in absent.items() if (secs := waits.for_peer(each))}
    hung = {
        rank: min(seconds, reports[rank].free_for)
        for rank, seconds in awaited.items()
        if reports[rank].phase != "busy"
    }
    quiet = dict.fromkeys(silent, waits.longest) if waits.longest else {}
    explained = awaited or quiet or not waits.longest
    mismatched = {} if explained else _mismatched(reports, waiting, ahead)
    return Diagnosis(hung, quiet, mismatched, {*awaited, *silent})


def only_idle_ranks(reports: Mapping[int, RankReport], found: Diagnosis) -> list[int]:
    """The hung ranks if all are idle, and all others wait. An idle one may wait for a busy one."""
    idle = {rank for rank in found.hung if reports[rank].idle}
    others_wait = all(
        each.place != "elsewhere" and each.phase in ("starting", "working")
        for rank, each in reports.items()
        if rank not in idle
    )
    return sorted(idle) if idle == found.absent and others_wait else []


class _Waits:
    """How long the waiting ranks have waited, by what they wait for."""

    def __init__(self, waiting: list[RankReport]) -> None:
        self._by_count: defaultdict[str, dict[int, float]] = defaultdict(dict)
        self._in_collectives = [each for each in waiting if each.place == "collective"]
        self.longest = max((each.still_for for each in waiting), default=0)
        # The peer of a message is not known, and messages are not counted alike on both sides.
        self._for_anyone = max((r.still_for for r in waiting if r.place == "message"), default=0)
        for report in waiting:
            for group, count in report.counts.items():
                waits = self._by_count[group]
                waits[count] = max(report.still_for, waits.get(count, 0))

    def for_rank(self, report: RankReport) -> float:
        waits = (
            seconds
            for group, own in report.counts.items()
            for count, seconds in self._by_count[group].items()
            if count > own
        )
        return max(self._for_anyone, max(waits, default=0))

    def for_peer(self, report: RankReport) -> float:
        """The longest wait in a collective that this rank must be part of, whatever its counts."""
        if report.place == "perhaps":
            return 0
        groups = report.counts.keys()
        waits = (each.still_for for each in self._in_collectives if each.counts.keys() <= groups)
        return max(waits, default=0)


def _mismatched(
    reports: Mapping[int, RankReport], waiting: Mapping[int, RankReport], ahead: set[int]
) -> dict[int, float]:
    """Nothing, if some collective has all of its ranks, and so is only slow."""
    # Nobody is behind these, so they are all in the same collective, or should be.
    level = {
        rank: report
        for rank, report in reports.items()
        if rank not in ahead and report.place in ("collective", "perhaps")
    }
    operations = defaultdict(set)
    for report in level.values():
        operations[frozenset(report.counts)].add(report.operation)
    if level and all(len(each) == 1 for each in operations.values()):
        return {}
    places: dict[object, int] = {}
    for rank, report in sorted((level or waiting).items()):
        places.setdefault((report.operation, frozenset(report.counts.items())), rank)
    seconds = min(reports[rank].still_for for rank in places.values())
    return dict.fromkeys(places.values(), seconds) if len(places) > 1 else {}
