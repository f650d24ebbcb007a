"""`make soak`: many rounds and adds, faults, training under faults and load, and a killed job."""

import argparse
import asyncio
import contextlib
import json
import logging
import os
import sys
import tempfile
import time
from collections import Counter

from asyncrdzv import Job, LocalEtcd
from tests.faults import footprint, harness, on_hosts, saturation, training
from tests.hosts.namespace import obstacle
from tests.support import Process, Raw, join_all

#: What memory may grow by, for the allocator's and gRPC's pools.
SLACK = {"keys": 0, "tasks": 0, "sockets": 0, "objects": 500, "MB": 5}


def faults(arguments):
    def one(seed):
        if obstacle():
            history, violations = asyncio.run(harness.run(seed, arguments.faults))
        else:
            history, violations = on_hosts.run(seed, arguments.faults)
        kinds = Counter(each["kind"] for each in history if each["op"] == "fault")
        ends = Counter(each.get("error", "applied") for each in history if each["op"] == "added")
        print(f"seed {seed}: {kinds.total()} faults {dict(kinds)}\nadds {dict(ends)}")
        return _passed(history, violations)

    return all(list(map(one, arguments.seeds)))


def weights(arguments, **settings):
    def one(seed):
        history, violations = training.run(seed, arguments.training_faults, **settings)
        kinds = Counter(each["name"] for each in history if each["op"] == "fault")
        steps = max((each["step"] for each in history if each["op"] == "step"), default=0)
        print(f"seed {seed}: {kinds.total()} faults {dict(kinds)}\n{steps} steps")
        return _passed(history, violations)

    return all(list(map(one, arguments.seeds)))


def nccl(arguments):
    """`weights`, on NCCL's stand-in."""
    return weights(arguments, nccl=True)


def load(arguments):
    history, violations, measured = saturation.run(arguments.seconds, arguments.busy_loops)
    print(f"{arguments.seconds} s with {arguments.busy_loops} busy loops: {measured}")
    return _passed(history, violations)


def _passed(history, violations):
    rounds = {each["token"] for each in history if each["op"] == "round"}
    print(f"{len(rounds)} rounds, {len(violations)} violations", flush=True)
    if violations:
        with tempfile.NamedTemporaryFile("w", suffix=".json", delete=False) as file:
            json.dump(history, file)
        print(*violations[:20], f"the history is in {file.name}", sep="\n")
    return not violations


async def growth(arguments):
    steady = True
    async with LocalEtcd() as etcd:
        for work, count in ((footprint.after_rounds, 1000), (footprint.after_adds, 100_000)):
            few, many = await work(f"{etcd.url}/{count}", count)
            print(f"{work.__name__}: 10: {few}\n{work.__name__}: {count}: {many}")
            steady &= all(many[name] - few[name] <= slack for name, slack in SLACK.items())
    return steady


async def expiry(arguments):
    async with LocalEtcd() as etcd:
        nodes = [await Process.start(etcd.url, name, 3, lease_ttl=10) for name in "abc"]
        await join_all(nodes)
        await nodes[0].run("m.store.set('k', bytes(3_000_000)), m.store.queue_push('q', 'item')")
        await Job(etcd.url, "job").evict("c")
        keys = len(await Raw(etcd.url).list())
        for each in nodes:
            each.pause()
        await asyncio.gather(*(each.kill() for each in nodes))
        killed = time.monotonic()
        async with contextlib.aclosing(Job(etcd.url, "job").events()) as events:
            while (await asyncio.wait_for(anext(events), 300)).kind != "ended":
                pass
        left = await Raw(etcd.url).list()
        print(f"{time.monotonic() - killed:.0f} s after SIGKILL, {len(left)} of {keys} keys remain")
        return not left


def main():
    # Growth goes first, since the memory that the faults' history leaves free would hide it.
    parts = {part.__name__: part for part in (growth, faults, weights, nccl, load, expiry)}
    parser = argparse.ArgumentParser(prog="python -m tests.faults.soak", description=__doc__)
    add = parser.add_argument
    add("--only", nargs="+", choices=parts, default=list(parts), help="these parts")
    add("--seeds", nargs="+", type=int, default=[1, 2, 3], help="for the parts with faults")
    add("--faults", type=int, default=340, help="for each seed of `faults`")
    add("--training-faults", type=int, default=len(training.DECK), help="likewise, for training")
    add("--seconds", type=int, default=60, help="how long `load` lasts")
    add("--busy-loops", type=int, default=2 * os.cpu_count(), help="how many `load` runs")
    arguments = parser.parse_args()
    logging.basicConfig(level=logging.ERROR)
    if reason := obstacle():
        print(f"{reason}\nSo `faults` runs on loopback, and the training is skipped.")
        del parts["weights"], parts["nccl"], parts["load"]
    failed = []
    for name, part in parts.items():
        if name in arguments.only:
            print(f"== {name}", flush=True)
            result = part(arguments)
            if not (asyncio.run(result) if asyncio.iscoroutine(result) else result):
                failed.append(name)
    sys.exit(f"the soak has failed in: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
