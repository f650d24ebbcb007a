"""The share of plain DDP's samples that a job keeps with a fault in every period.

README.md, beside this file, gives the method.
"""

import contextlib
import random
import statistics
import sys
from typing import NamedTuple

from tests.benchmarks import pauses
from tests.benchmarks.figures import Findings, Table, Target, duration
from tests.benchmarks.goodput_job import OURS, PLAIN, TORCHFT, TORCHRUN, Job
from tests.benchmarks.goodput_worker import BEST, DEFAULTS, HOSTS, STEPS_PER_CHECKPOINT
from tests.benchmarks.processes import concurrently, now, sleep_until

FAULTS = {"kill": "A kill", "preempt": "A preemption", "silence": "A silent host", "hang": "A hang"}
SEEDS = 5
#: The seconds from one fault to the next, and from the loss of a host until another is started.
PERIOD, REPLACEMENT = 90, 3
#: A whole interval between checkpoints, so that a mean includes their cost.
_TIMED_STEPS = STEPS_PER_CHECKPOINT
_WARM_UP_STEPS, _LIMIT = 3, 3 * 3600


class Fault(NamedTuple):
    kind: str
    #: The victim, among the hosts from the oldest to the newest.
    seniority: int
    #: The steps that the job makes first, which decide how old its last checkpoint is.
    steps: int
    #: How far into the next step it strikes, from 0 to 1.
    phase: float


def schedule(seed):
    """One fault of each kind."""
    chance = random.Random(seed)
    return [
        Fault(
            kind,
            chance.randrange(HOSTS),
            chance.randrange(STEPS_PER_CHECKPOINT),
            chance.random(),
        )
        for kind in chance.sample([*FAULTS], len(FAULTS))
    ]


def goodput(bench):
    if pauses.cannot_run(bench):
        return Findings([], [])
    # In a process of its own, since what it imports would change the other rows.
    [findings] = concurrently([lambda: _measure(bench)], _LIMIT)
    return findings


def _measure(bench):
    import torch._dynamo  # noqa: F401  Or each host's optimizer would import it.

    if bench.baselines:
        sys.path.append(str(pauses.TORCHFT))
        import torchft  # noqa: F401
    systems = [OURS, *[TORCHFT, TORCHRUN] * bench.baselines]
    entries = [(system, setting) for setting in (DEFAULTS, BEST) for system in systems]
    seeds = range(bench.repeats(SEEDS))
    plain, *steps = undisturbed_steps([(PLAIN, DEFAULTS), *entries], len(seeds))
    speeds = {
        entry: [usual / step for usual, step in zip(plain, own, strict=True)]
        for entry, own in zip(entries, steps, strict=True)
    }
    losses = {entry: [seconds_lost(*entry, seed) for seed in seeds] for entry in entries}

    shares = {entry: list(map(_goodput, speeds[entry], losses[entry])) for entry in entries}
    rows = [
        [
            *entry,
            _with_range(shares[entry]),
            _with_range([1 - speed for speed in speeds[entry]]),
            *(f"{statistics.mean(run[kind] for run in losses[entry]):.1f} s" for kind in FAULTS),
        ]
        for entry in entries
    ]
    means = {entry: statistics.mean(each) for entry, each in shares.items()}
    targets = [
        Target(f"Goodput, {setting}", "above torchft", f"{ours:.1%}, {theirs:.1%}", ours > theirs)
        for setting in (DEFAULTS, BEST) * bench.baselines
        for ours, theirs in [(means[OURS, setting], means[TORCHFT, setting])]
    ]
    header = ["", "Settings", "Goodput", "Cost with no fault", *FAULTS.values()]
    note = (
        f"Each figure is the mean of {len(seeds)} seeds, with the lowest and the highest in "
        f"brackets. A step of plain DDP takes {duration(statistics.mean(plain))}. The last four "
        "columns are the training time that a fault and its replacement cost, which is counted "
        f"up to {PERIOD} s."
    )
    return Findings(targets, [Table("Goodput", header, rows, note)])


def _goodput(speed, losses):
    return speed * (1 - statistics.mean(losses.values()) / PERIOD)


def _with_range(shares):
    return f"{statistics.mean(shares):.1%} ({100 * min(shares):.1f} to {100 * max(shares):.1f})"


def undisturbed_steps(entries, repeats):
    """The mean seconds of a step, by entry and repeat.

    The jobs take turns, step by step, so that whatever slows this machine slows them all.
    """
    with contextlib.ExitStack() as stack:
        jobs = []
        for entry in entries:
            jobs.append(stack.enter_context(Job(*entry, in_turns=True)))
            for _ in range(_WARM_UP_STEPS):
                jobs[-1].step()

        def means():
            turns = [[job.step() for job in jobs] for _ in range(_TIMED_STEPS)]
            return [statistics.mean(own) for own in zip(*turns, strict=True)]

        return list(zip(*(means() for _ in range(repeats)), strict=True))


def seconds_lost(system, setting, seed):
    """By the kind of fault. A job that has not recovered within its period is started again."""
    faults, losses = schedule(seed), {}
    while faults:
        with Job(system, setting) as job:
            job.whole_for(_WARM_UP_STEPS)
            rate, recovered = _rate(job.whole_for(_TIMED_STEPS + 1)), True
            while faults and recovered:
                fault = faults.pop(0)
                losses[fault.kind], recovered = _suffer(job, fault, rate)
    print(f"  {system}, {setting}, seed {seed}: {losses}", file=sys.stderr, flush=True)
    return losses


def _suffer(job, fault, rate):
    """Strike. Returns the seconds that are lost, and whether the job has recovered in time."""
    *_, earlier, before = job.whole_for(fault.steps + 2)
    sleep_until(before.time + fault.phase * (before.time - earlier.time))
    victim, end = job.hosts[fault.seniority], before.time + PERIOD
    job.strike(fault.kind, victim)
    if fault.kind == "hang":
        # No outsider knows of a hang before the job shows it, by going on without that host.
        job.wait_for_hang(victim, end)
        if step := job.next_step(end):
            sleep_until(min(step.time + REPLACEMENT, end))
            if not job.has_trained(victim, since=step.time):
                job.replace(victim)
    else:
        sleep_until(now() + REPLACEMENT)
        job.replace(victim)
    recovery = job.whole_for(_WARM_UP_STEPS, end)
    after = recovery[-1] if recovery else job.latest()
    elapsed = after.time - before.time if recovery else PERIOD
    return min(elapsed - (after.samples - before.samples) / rate, PERIOD), bool(recovery)


def _rate(steps):
    return (steps[-1].samples - steps[0].samples) / (steps[-1].time - steps[0].time)
