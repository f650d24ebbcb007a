"""Rounds of 128 and 1,024 nodes, what they cost etcd, and what follows for the largest job."""

import asyncio
import statistics
import time

from asyncrdzv import Rendezvous
from asyncrdzv._etcd import parse_url
from asyncrdzv._protocol.keys import JobKeys
from asyncrdzv._rendezvous.config import MAX_NODES
from asyncrdzv._runtime import bridge
from tests.benchmarks.contenders import Plan, Seat, aetcd_client, disconnect
from tests.benchmarks.figures import Findings, Table, Target, Timing, duration, number, size
from tests.benchmarks.processes import (
    SETTLE,
    call_all,
    forked,
    now,
    results,
    sleep_until,
    starting_gun,
)
from tests.benchmarks.rounds import span
from tests.support import counting

SMALL, LARGE = 128, 1024
PER_PROCESS = 64
PHASES = FIRST, LED, REGROUP = "first round", "first round, one node ahead", "regroup"

#: Counts per node are "the same" if they grow by no more than this from SMALL to LARGE.
_SAME = 1.1


class Crowd:
    """Many nodes in one process."""

    def __init__(self):
        self._loop = asyncio.new_event_loop()
        asyncio.set_event_loop(self._loop)

    def prepare(self, plan, count):
        disconnect()
        options = {"run_id": plan.run_id, "min_nodes": plan.min_nodes, "max_nodes": plan.max_nodes}
        self._nodes = [Rendezvous(plan.url, **options) for _ in range(count)]
        self._memberships, self._ahead = {}, {}

    def send_one_ahead(self, plan):
        """Begin the run before the others start."""
        first = self._nodes[0]
        self._ahead[first] = self._loop.create_task(first.join())
        self._loop.run_until_complete(bridge.call(_has_coordinator(plan)))

    def join(self, start):
        sleep_until(start)
        return self._each(self._join)

    def join_as_a_follower(self, plan):
        """A node with a process to itself would be the first, and so the coordinator."""
        bridge.block(_has_coordinator(plan))
        return self.join(0)

    def regroup(self):
        return self._each(self._regroup)

    def leave(self):
        self._each(Rendezvous.leave)

    def _each(self, work):
        return self._loop.run_until_complete(asyncio.gather(*map(work, self._nodes)))

    async def _join(self, node):
        membership = self._memberships[node] = await (self._ahead.pop(node, None) or node.join())
        return Seat(membership.rank, membership.world_size)

    async def _regroup(self, node):
        await self._memberships[node].changed()
        return await self._join(node)


async def _has_coordinator(plan):
    key = JobKeys(parse_url(plan.url).prefix, plan.run_id).coordinator
    async with aetcd_client(plan.url) as client:
        watch = await client.watch(key)
        if await client.get(key) is None:
            await anext(aiter(watch))


def scale(bench):
    timings, costs = {}, {}
    for nodes, repeats in ((SMALL, 9), (LARGE, 5)):
        runs = []
        label = f"{nodes} nodes, regroup"
        regroup = Timing.of(label, _runs(bench.etcd, nodes, runs), bench.repeats(repeats))
        for phase in PHASES:
            timings[phase, nodes] = Timing([run[phase]["seconds"] for run in runs], regroup.failure)
            costs[phase, nodes] = {
                name: statistics.median(run[phase][name] for run in runs) / nodes
                for name in (("requests", "events", "bytes") if runs else ())
            }

    targets, rows, complete = [], [], all(costs.values())
    for phase in PHASES:
        work = f"{LARGE:,} nodes, {phase}"
        large, small = timings[phase, LARGE], timings[phase, SMALL]
        if phase != LED:  # That one is only there for its counts.
            targets.append(Target.within(work, large, small, 10, f"{SMALL} nodes"))
        if complete:
            targets.append(_same_counts(work, costs[phase, LARGE], costs[phase, SMALL]))
        for nodes in (SMALL, LARGE):
            cost = costs[phase, nodes]
            cells = [(size if name == "bytes" else number)(cost[name]) for name in cost]
            rows.append([f"{nodes:,} nodes, {phase}", timings[phase, nodes], *(cells or [""] * 3)])
    header = ["", "Time", "KV requests a node", "Watch events a node", "Bytes from etcd a node"]
    tables = [Table("Many nodes", header, rows)]
    if complete:
        tables.append(_largest(costs[REGROUP, SMALL], costs[REGROUP, LARGE]))
    return Findings(targets, tables)


def _runs(etcd, nodes, runs):
    """Yields each regroup's seconds, and adds the figures of all phases to `runs`."""
    # The node to be killed needs a process of its own.
    counts = [PER_PROCESS] * (nodes // PER_PROCESS - 1) + [PER_PROCESS - 1, 1]
    while True:
        with forked(Crowd, [()] * len(counts)) as crowds:
            *survivors, victim = crowds
            for crowd, count in zip(crowds, counts, strict=True):
                crowd.send("prepare", Plan(etcd.url, min(count, 4), min(count, 4)), min(count, 4))
            results(crowds)
            call_all(crowds, "join", 0)
            call_all(crowds, "leave")
            led = _first_round(etcd, crowds, counts, one_ahead=True)
            call_all(crowds, "leave")
            first = _first_round(etcd, crowds, counts, one_ahead=False)
            for crowd in survivors:
                crowd.send("regroup")
            time.sleep(SETTLE)
            with counting(etcd) as regroup:
                start = now()
                victim.kill()
                regroup["seconds"] = span(results(survivors), nodes - 1, start)
                time.sleep(SETTLE)
            call_all(survivors, "leave")
        runs.append({FIRST: first, LED: led, REGROUP: regroup})
        yield regroup["seconds"]


def _first_round(etcd, crowds, counts, *, one_ahead):
    nodes = sum(counts)
    plan = Plan(etcd.url, nodes - 1, nodes)
    for crowd, count in zip(crowds, counts, strict=True):
        crowd.send("prepare", plan, count)
    results(crowds)
    with counting(etcd) as cost:
        if one_ahead:
            crowds[0].call("send_one_ahead", plan)
        start = starting_gun(len(crowds))
        for crowd in crowds[:-1]:
            crowd.send("join", start)
        crowds[-1].send("join_as_a_follower", plan)
        cost["seconds"] = span(results(crowds), nodes, start)
        time.sleep(SETTLE)
    return cost


def _same_counts(work, large, small):
    names = ("requests", "events")
    measured = "; ".join(f"{number(large[n])} {n} against {number(small[n])}" for n in names)
    met = all(large[name] <= _SAME * small[name] for name in names)
    return Target(work, f"counts a node as at {SMALL}, within {_SAME - 1:.0%}", measured, met)


def _largest(small, large):
    """Bytes a node are a constant plus the roster, so two sizes give both."""
    per_seat = (large["bytes"] - small["bytes"]) / (LARGE - SMALL)
    per_node = large["bytes"] + per_seat * (MAX_NODES - LARGE)
    total = per_node * MAX_NODES
    rows = [
        ["KV requests", number(large["requests"] * MAX_NODES)],
        ["Watch events", number(large["events"] * MAX_NODES)],
        [f"Roster, at {size(per_seat)} a node", size(per_seat * MAX_NODES)],
        ["Bytes from etcd to all nodes", size(total)],
        ["Time to send those at 10 Gbit/s", duration(total * 8 / 10e9)],
        ["The same at 100 Gbit/s", duration(total * 8 / 100e9)],
    ]
    return Table(f"Extrapolated to {MAX_NODES:,} nodes", ["", "One regroup"], rows)
