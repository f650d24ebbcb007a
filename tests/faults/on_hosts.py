"""The harness with a host for each node, and the faults of the network between them."""

import asyncio
import functools
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

from tests.faults import harness
from tests.faults.harness import TTL
from tests.hosts.namespace import enter
from tests.hosts.network import Network

DECK = harness.DECK | {"unplug": 4, "cut_link": 4, "firewall": 3, "lose_packets": 3, "outage": 1}


class HostHarness(harness.Harness):
    def __init__(self, network, *arguments):
        super().__init__(*arguments)
        self.network, self.hosts = network, {}
        #: The nodes that have set `unreachable_timeout`.
        self.watchful = []

    async def spawn(self, name, command, options):
        self.hosts[name] = host = await asyncio.to_thread(self.network.host, name)
        if options["lifeline"] and len(self.hosts) % 2:
            self.watchful.append(name)
            options = options | {"unreachable_timeout": 1}
        return await super().spawn(name, host.command(*command), options)

    async def listen(self, name, process):
        await super().listen(name, process)
        await asyncio.sleep(TTL)  # Until then its kernel refuses those who watched it.
        await asyncio.to_thread(self.hosts[name].close)

    async def suffer(self, rng, fault, *arguments):
        made = await asyncio.to_thread(fault, *arguments)
        await asyncio.sleep(rng.choice([0.2, 1.5, TTL + 1]))
        await asyncio.to_thread(made.heal)

    async def unplug(self, rng):
        async with self.borrow_node(rng) as (name, _):
            with self.harming([name]):
                await self.suffer(rng, self.network.unplug, self.hosts[name])

    # A node that its peers cannot reach is safe only while it answers through etcd, which the
    # proxies' faults can keep it from. That concerns only those that have asked for it.

    async def cut_link(self, rng):
        await self.until(lambda: len(self.nodes) >= 2)
        ends = rng.sample(sorted(self.nodes), 2)
        with self.harming([name for name in ends if name in self.watchful]):
            await self.suffer(rng, self.network.cut, *(self.hosts[name] for name in ends))

    async def firewall(self, rng):
        await self.until(lambda: self.nodes)
        fault = rng.choice([self.network.firewall, self.network.isolate])
        with self.harming(self.watchful):
            await self.suffer(rng, fault, self.hosts[rng.choice(sorted(self.nodes))])

    async def lose_packets(self, rng):
        await self.suffer(rng, self.network.lose, 2)

    async def outage(self, rng):
        async with self.breaking_etcd():
            for member in self.etcd.members:
                member.kill()
            await asyncio.sleep(TTL + 1)
            await asyncio.gather(*(asyncio.to_thread(m.restart) for m in self.etcd.members))


def run(seed, count, deck=DECK):
    """Like `harness.run`, in a new process, which moves to etcd's host to serve the proxies."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_run, seed, count, deck).result()


def _run(seed, count, deck):
    with Network() as network:
        enter(network.etcd_host.pid)
        make = functools.partial(HostHarness, network)
        return asyncio.run(harness.run(seed, count, make, deck, network.etcd_host.address))
