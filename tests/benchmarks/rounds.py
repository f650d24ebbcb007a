"""First rounds and regroups, a process a node."""

import contextlib
import functools
import time

from tests.benchmarks.contenders import TORCH, Floor, Handler, Plain, Plan
from tests.benchmarks.figures import Findings, Table, Target, Timing
from tests.benchmarks.processes import (
    SETTLE,
    call_all,
    check_world,
    concurrently,
    forked,
    now,
    results,
    sleep_until,
    starting_gun,
)

OURS, PLAIN = "asyncrdzv", "asyncrdzv, plain `join()`"
FLOOR, LONE_FLOOR = "floor, a process a node", "floor, one process"

_FIRST_LIMIT, _REGROUP_LIMIT = 15, 70


def first(bench):
    columns, targets = {}, []
    for size, turns, repeats in ((8, 7, 9), (64, 3, 5)):
        contenders = {
            OURS: ((Handler, "asyncrdzv", {}), size),
            PLAIN: ((Plain,), size),
            FLOOR: ((Floor, True), size),
            LONE_FLOOR: ((Floor, False), 1),
        }
        column = columns[f"{size} nodes"] = {name: Timing() for name in contenders}
        # They take turns, since a shared machine's speed drifts by more than they differ.
        for _ in range(bench.repeats(turns)):
            for name, (node, processes) in contenders.items():
                runs = _first_rounds(bench.etcd.url, node, size, processes)
                column[name] += Timing.of(f"{name}, {size}", runs, bench.repeats(repeats))
        torch = {}
        for name, backend in TORCH.items() if bench.baselines else ():
            runs = _first_rounds(bench.etcd.url, (Handler, *backend), size, size)
            torch[name] = Timing.of(f"{name}, {size}", runs, bench.repeats(3), budget=10)
        column |= torch
        work, joining = f"First round, {size} nodes", "The same, by plain `join()`"
        targets += [
            Target.faster(work, column[OURS], torch, 20),
            Target.within(
                "The same", column[OURS], column[LONE_FLOOR], 2, "the floor in one process"
            ),
            Target.within(
                joining, column[PLAIN], column[LONE_FLOOR], 2, "the floor in one process"
            ),
            Target.within(
                joining, column[PLAIN], column[FLOOR], 2, "the floor with a process a node"
            ),
        ]
    panels = {f"First round, {heading}": column for heading, column in columns.items()}
    return Findings(targets, [Table.of("First round", columns)], panels)


def regroup(bench):
    def timing(name, node, repeats, victim=_ordinary):
        return Timing.of(name, _regroups(bench.etcd.url, node, victim), bench.repeats(repeats))

    handler = (Handler, "asyncrdzv", {})
    ours = {
        OURS: timing(OURS, handler, 15),
        (zero := f"{OURS}, rank 0 dies"): timing(zero, handler, 15, _rank_zero),
        (head := f"{OURS}, coordinator dies"): timing(head, handler, 15, _coordinator),
        (plain := f"{OURS}, `changed()` then `join()`"): timing(plain, (Plain,), 15),
    }
    torch = {}
    if bench.baselines:
        # These spend their time asleep, waiting for a heartbeat to be missed.
        sleepers = [
            functools.partial(timing, name, (Handler, backend, conf), 3 if conf else 1, _guest)
            for name, (backend, conf) in TORCH.items()
        ]
        torch = dict(zip(TORCH, concurrently(sleepers, limit=600), strict=True))
    work = "SIGKILL of 1 of 8 to the next round"
    targets = [
        Target.faster(work, ours[OURS], torch, 50),
        Target.within("The same, rank 0 dies", ours[zero], ours[OURS], 2, "that"),
        Target.within("The same, the coordinator dies", ours[head], ours[OURS], 2, "that"),
    ]
    table = Table.of("Regroup", {work: ours | torch})
    return Findings(targets, [table], {work: ours | torch})


def _first_rounds(url, node, size, processes):
    with _warm(url, node, processes) as nodes:
        while True:
            _prepare(nodes, Plan(url, size, size))
            start = starting_gun(processes)
            yield span(call_all(nodes, "join", start, limit=_FIRST_LIMIT), size, start)
            call_all(nodes, "leave", limit=_FIRST_LIMIT)


def _regroups(url, node, choose, size=8):
    while True:
        with _warm(url, node, size) as nodes:
            _prepare(nodes, Plan(url, size - 1, size))
            replies = call_all(nodes, "join", starting_gun(size), limit=_FIRST_LIMIT)
            span(replies, size, 0)
            by_rank = {seat.rank: each for [seat], each in zip(replies, nodes, strict=True)}
            victim = choose(by_rank, nodes[0])
            survivors = [each for each in nodes if each is not victim]
            time.sleep(SETTLE)
            moment = starting_gun(size)
            for each in survivors:
                each.send("regroup", moment)
            sleep_until(moment - 0.001)  # Or the survivors, once awake, would delay the kill.
            start = now()
            victim.kill()
            seconds = span(results(survivors, _REGROUP_LIMIT), size - 1, start)
            if choose is not _guest:
                call_all(survivors, "leave")
        yield seconds


def _rank_zero(by_rank, first):
    return by_rank[0]


def _coordinator(by_rank, first):
    return by_rank[first.call("coordinators_rank")]


def _ordinary(by_rank, first):
    """From the middle, so that a survivor has to change its rank."""
    return by_rank[4 if first.call("coordinators_rank") == 3 else 3]


def _guest(by_rank, first):
    """Never the first node, since c10d cannot outlive the host of its store."""
    return by_rank[4 if by_rank[3] is first else 3]


@contextlib.contextmanager
def _warm(url, node, count):
    """Processes that have each been through a job of two, and so have their own memory pages."""
    make, *args = node
    with forked(make, [args] * count) as nodes:
        for pair in range(0, count, 2):
            _prepare(nodes[pair : pair + 2], Plan(url, 2, 2))
        call_all(nodes, "join", 0)
        call_all(nodes, "leave")
        yield nodes


def _prepare(nodes, plan):
    nodes[0].call("prepare", plan, 0)  # c10d's others would retry until its store is there.
    for index, each in enumerate(nodes[1:], 1):
        each.send("prepare", plan, index)
    results(nodes[1:])


def span(replies, size, start):
    """From `start` until the last node had its seat, if they make one world of `size`."""
    seats = [seat for reply in replies for seat in reply]
    check_world([(seat.rank, seat.world_size) for seat in seats], size)
    return max(seat.moment for seat in seats) - start
