"""What a row of the benchmark is given, and what it gives back."""

import statistics
import sys

import attrs

from tests.benchmarks.processes import Failure, now

TIMES = "\N{MULTIPLICATION SIGN}"


@attrs.frozen
class Bench:
    etcd: object
    #: Whether to time torch's backends and stores too.
    baselines: bool
    quick: bool

    def repeats(self, usual):
        return 1 if self.quick else usual


@attrs.define
class Timing:
    """Seconds, and what ended the repeats if one failed."""

    samples: list[float] = attrs.Factory(list)
    failure: str | None = None

    @classmethod
    def of(cls, label, runs, repeats, budget=float("inf")):
        """Take `repeats` from the generator `runs`; fewer if it fails, or `budget` s are spent."""
        timing, start = cls(), now()
        try:
            while len(timing.samples) < repeats and now() - start < budget:
                timing.samples.append(next(runs))
        except Failure as failure:
            timing.failure = str(failure)
        finally:
            runs.close()
        print(f"  {label}: {timing}", file=sys.stderr, flush=True)
        return timing

    def __add__(self, other):
        return Timing(self.samples + other.samples, self.failure or other.failure)

    @property
    def median(self):
        return statistics.median(self.samples) if self.samples else None

    @property
    def sound(self):
        """The median if no repeat failed. asyncrdzv meets no target with less."""
        return None if self.failure else self.median

    def __str__(self):
        if not self.samples:
            return f"failed: {self.failure}"
        then = f", then failed: {self.failure}" if self.failure else ""
        return f"{duration(self.median)} ({len(self.samples)}){then}"


def duration(seconds):
    return f"{number(seconds * 1000)} ms" if seconds < 0.9995 else f"{number(seconds)} s"


def number(value):
    return f"{value:,.0f}" if value >= 99.95 else f"{value:#.3g}" if value else "0"


def size(count):
    power = sum(count >= 1000**power for power in (1, 2, 3))
    return f"{number(count / 1000**power)} {('B', 'kB', 'MB', 'GB')[power]}"


def fastest(timings):
    """The name and median of the quickest, even if it failed in a later repeat."""
    medians = {name: timing.median for name, timing in timings.items() if timing.samples}
    return min(medians.items(), key=lambda pair: pair[1], default=("torch", None))


@attrs.frozen
class Target:
    work: str
    goal: str
    measured: str
    #: `None` if there was nothing to compare with.
    met: bool | None

    @classmethod
    def faster(cls, work, ours, baselines, times):
        name, theirs = fastest(baselines)
        goal = f"{times}{TIMES} faster than torch"
        if not (ours.sound and theirs):
            return cls._without_ratio(work, goal, ours)
        ratio = theirs / ours.sound
        measured = f"{number(ratio)}{TIMES}: {duration(ours.sound)}; {name} {duration(theirs)}"
        return cls(work, goal, measured, ratio >= times)

    @classmethod
    def within(cls, work, ours, other, times, of):
        goal = f"within {times}{TIMES} of {of}"
        if not (ours.sound and other.sound):
            return cls._without_ratio(work, goal, ours)
        ratio = ours.sound / other.sound
        measured = f"{number(ratio)}{TIMES}: {duration(ours.sound)} against {duration(other.sound)}"
        return cls(work, goal, measured, ratio <= times)

    @classmethod
    def _without_ratio(cls, work, goal, ours):
        return cls(work, goal, str(ours), None if ours.sound else False)


@attrs.frozen
class Table:
    title: str
    header: list[str]
    rows: list[list[object]]
    note: str = ""

    @classmethod
    def of(cls, title, columns, note=""):
        """`columns` maps each heading to its cells, by the name of their row."""
        names = dict.fromkeys(name for cells in columns.values() for name in cells)
        rows = [[name, *(cells.get(name, "") for cells in columns.values())] for name in names]
        return cls(title, ["", *columns], rows, note)


@attrs.frozen
class Findings:
    targets: list[Target]
    tables: list[Table]
    #: A panel's title, and its timings by contender.
    panels: dict[str, dict[str, Timing]] = attrs.Factory(dict)
