"""Node processes on a three-member cluster, under a seeded schedule of overlapping faults."""

import asyncio
import contextlib
import itertools
import json
import math
import random
import signal
import sys
import time
from collections import Counter
from pathlib import Path

from asyncrdzv import LocalEtcd, RendezvousError
from tests.faults import checker
from tests.faults.proxy import Proxy
from tests.support import Raw, leads

NODES, MIN_NODES, MAX_NODES, TTL = 5, 2, 4, 3
OPTIONS = {"run_id": "job", "min_nodes": MIN_NODES, "max_nodes": MAX_NODES, "lease_ttl": TTL}
OPTIONS |= {"last_call": 0.1, "straggler_timeout": 2}
#: How often each fault comes in one shuffled deck. The last three stop all progress for seconds.
DECK = {
    "kill_node": 7,
    "pause_node": 4,
    "cancel_join": 9,
    "compact": 4,
    "cut": 7,
    "stall": 5,
    "lose_reply": 11,
    "kill_leader": 1,
    "pause_leader": 1,
    "restart_cluster": 1,
}
RECOVERY_SECONDS = 90
#: For so long after its end, a fault may still cost a node its place.
AFTERMATH = TTL + OPTIONS["straggler_timeout"]


class Harness:
    def __init__(self, etcd, proxies, group, seed):
        self.etcd, self.proxies, self.group = etcd, proxies, group
        self.rng = random.Random(seed)
        self.history = []
        self.named = []
        #: The processes that have started up and are not paused, by name.
        self.nodes = {}
        self.processes = set()
        self.news = asyncio.Condition()
        self.etcd_is_whole = asyncio.Lock()

    def record(self, op, **fields):
        self.history.append({"op": op, "time": time.monotonic(), **fields})

    @contextlib.contextmanager
    def harming(self, names=None):
        """Tell the checker that the block may cost these nodes their place, or else any node."""
        begin = time.monotonic()
        yield
        names = self.named if names is None else names  # That list goes on growing.
        self.record("harm", time=begin, until=time.monotonic() + AFTERMATH, nodes=names)

    async def until(self, holds):
        async with self.news:
            await self.news.wait_for(holds)

    async def notify(self):
        async with self.news:
            self.news.notify_all()

    async def spawn(self, name, command, options):
        return await asyncio.create_subprocess_exec(
            *command, json.dumps(options), stdout=asyncio.subprocess.PIPE
        )

    async def start_node(self):
        name, url = f"n{len(self.named)}", ",".join(proxy.address for proxy in self.proxies)
        self.named.append(name)
        command = [sys.executable, Path(__file__).with_name("worker.py"), url, name]
        # Some nodes have no lifeline, so that deaths are found both ways.
        process = await self.spawn(name, command, OPTIONS | {"lifeline": len(self.named) % 4 != 0})
        self.processes.add(process)
        await process.stdout.readline()
        self.nodes[name] = process
        self.group.create_task(self.listen(name, process))
        await self.notify()

    async def listen(self, name, process):
        async for line in process.stdout:
            self.history.append(json.loads(line))
            await self.notify()
        if await process.wait() != -signal.SIGKILL:
            self.record("crash", node=name)
        self.processes.discard(process)

    async def take_node(self, rng):
        await self.until(lambda: self.nodes)
        name = rng.choice(sorted(self.nodes))
        return name, self.nodes.pop(name)

    @contextlib.asynccontextmanager
    async def borrow_node(self, rng):
        name, process = await self.take_node(rng)
        with contextlib.suppress(ProcessLookupError):
            yield name, process
        self.nodes[name] = process
        await self.notify()

    @contextlib.asynccontextmanager
    async def breaking_etcd(self):
        """In the middle of a regroup, that can make a straggler of any node."""
        async with self.etcd_is_whole:
            with self.harming():
                yield

    async def leader(self):
        found = await asyncio.to_thread(lambda: list(filter(leads, self.etcd.members)))
        return (found or self.etcd.members)[0]

    async def kill_node(self, rng):
        name, process = await self.take_node(rng)
        self.record("harm", until=math.inf, nodes=[name])
        with contextlib.suppress(ProcessLookupError):
            process.kill()
        await self.start_node()

    async def pause_node(self, rng):
        async with self.borrow_node(rng) as (name, process):
            seconds = rng.choice([0.2, 1, TTL + 1])
            with self.harming([name] if seconds >= 1 else []):
                process.send_signal(signal.SIGSTOP)
                await asyncio.sleep(seconds)
                process.send_signal(signal.SIGCONT)

    async def cancel_join(self, rng):
        async with self.borrow_node(rng) as (name, process):
            with self.harming([name]):
                process.send_signal(signal.SIGUSR1)

    async def compact(self, rng):
        async with self.etcd_is_whole:
            with contextlib.suppress(RendezvousError):  # A repeated compaction is refused.
                await Raw(self.etcd.url).compact()

    async def cut(self, rng):
        rng.choice(self.proxies).cut()

    async def stall(self, rng):
        proxy, seconds = rng.choice(self.proxies), rng.choice([0.2, 1, TTL])
        with self.harming(None if seconds == TTL else []):
            proxy.hold()
            await asyncio.sleep(seconds)
            proxy.release()

    async def lose_reply(self, rng):
        """Cut between a write and its reply: a store's, a member's or a commit's."""
        text = rng.choice([b"applied", b"applied", b'"gave_up"', b'"roster"'])
        for proxy in self.proxies:
            proxy.lose_reply_to(text)
        waits = [asyncio.create_task(proxy.holds_a_reply()) for proxy in self.proxies]
        await asyncio.wait(waits, timeout=1, return_when=asyncio.FIRST_COMPLETED)
        for proxy, wait in zip(self.proxies, waits, strict=True):
            proxy.disarm()
            proxy.release() if wait.cancel() else proxy.cut()

    async def kill_leader(self, rng):
        async with self.breaking_etcd():
            leader = await self.leader()
            leader.kill()
            await asyncio.sleep(rng.uniform(0, 2))
            await asyncio.to_thread(leader.restart)

    async def pause_leader(self, rng):
        async with self.breaking_etcd():
            leader = await self.leader()
            leader.pause()
            await asyncio.sleep(rng.choice([1.5, TTL + 1]))
            leader.resume()

    async def restart_cluster(self, rng):
        async with self.breaking_etcd():
            for member in self.etcd.members:
                member.kill()
            await asyncio.gather(*(asyncio.to_thread(m.restart) for m in self.etcd.members))

    async def inject(self, kinds):
        async with asyncio.TaskGroup() as faults:
            for kind in kinds:
                self.record("fault", kind=kind)
                faults.create_task(getattr(self, kind)(random.Random(self.rng.random())))
                await asyncio.sleep(self.rng.uniform(0, 0.9))

    async def await_recovery(self):
        self.record("calm", nodes=list(self.nodes))
        rounds, writes, adding, read = [], set(), {}, 0
        calm = self.history[-1]["time"]

        def recovered():
            nonlocal read
            for each in self.history[read:]:
                if each["op"] == "round":
                    rounds.append((each["roster"], each["token"]))
                elif each["op"] == "add" and each["time"] > calm:
                    adding[each["node"]] = each["token"]
                elif each["op"] == "added" and each["total"] and each["node"] in adding:
                    writes.add((adding[each["node"]], each["node"]))
            read = len(self.history)
            return checker.recovered(rounds[-20:], writes, self.nodes, MAX_NODES)

        with contextlib.suppress(TimeoutError):  # The checker reports it.
            await asyncio.wait_for(self.until(recovered), RECOVERY_SECONDS)


def schedule(seed, count, deck):
    rng, deck = random.Random(seed), list(Counter(deck).elements())
    decks = (rng.sample(deck, len(deck)) for _ in itertools.count())
    return itertools.islice(itertools.chain.from_iterable(decks), count)


async def run(seed, count, make=Harness, deck=DECK, address="127.0.0.1"):
    """Returns the history, and the violations in it. The nodes find etcd at `address`."""
    async with LocalEtcd(members=3) as etcd, contextlib.AsyncExitStack() as stack:
        proxies = [await stack.enter_async_context(Proxy(m.url, address)) for m in etcd.members]
        async with asyncio.TaskGroup() as group:
            harness = make(etcd, proxies, group, seed)
            try:
                await asyncio.gather(*(harness.start_node() for _ in range(NODES)))
                await harness.inject(schedule(seed, count, deck))
                await harness.await_recovery()
            finally:
                for process in harness.processes:
                    with contextlib.suppress(ProcessLookupError):
                        process.kill()
    return harness.history, checker.violations(harness.history, MIN_NODES, MAX_NODES)
