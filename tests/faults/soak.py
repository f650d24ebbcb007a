"""`make soak`: many faults, many rounds, many adds, and a job that is killed outright."""

import argparse
import asyncio
import contextlib
import json
import logging
import sys
import tempfile
import time
from collections import Counter

from asyncrdzv import Job, LocalEtcd
from tests.faults import footprint, harness
from tests.support import Process, Raw, join_all

#: What memory may grow by, for the allocator's and gRPC's pools.
SLACK = {"keys": 0, "tasks": 0, "sockets": 0, "objects": 500, "MB": 5}


async def faults(arguments):
    history, violations = await harness.run(arguments.seed, arguments.faults)
    kinds = Counter(each["kind"] for each in history if each["op"] == "fault")
    ends = Counter(each.get("error", "applied") for each in history if each["op"] == "added")
    rounds = {each["token"] for each in history if each["op"] == "round"}
    print(f"seed {arguments.seed}: {kinds.total()} faults {dict(kinds)}")
    print(f"{len(rounds)} rounds, adds {dict(ends)}, {len(violations)} violations")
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


if __name__ == "__main__":
    # Growth goes first, since the memory that the faults' history leaves free would hide it.
    parts = {part.__name__: part for part in (growth, faults, expiry)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts)
    parser.add_argument("--faults", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=1)
    arguments = parser.parse_args()
    logging.basicConfig(level=logging.ERROR)
    chosen = [parts[arguments.only]] if arguments.only else parts.values()
    passed = [asyncio.run(part(arguments)) for part in chosen]
    sys.exit(0 if all(passed) else "the soak has failed")
