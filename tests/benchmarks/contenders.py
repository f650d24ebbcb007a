"""The ways to form a round. Each has `prepare` (before the clock), `join` and `leave`."""

import asyncio
import json
import secrets

import aetcd
import attrs
from torch.distributed.elastic.rendezvous import RendezvousParameters
from torch.distributed.elastic.rendezvous.registry import get_rendezvous_handler

from asyncrdzv import BlockingRendezvous, Job
from asyncrdzv._runtime import bridge
from tests.benchmarks.processes import free_port, now, sleep_until

TIGHT = {"last_call_timeout": 1, "keep_alive_interval": 1, "keep_alive_max_attempt": 2}

#: By name: the backend and its `--rdzv-conf`.
TORCH = {
    f"{backend}, {setting}": (backend, conf)
    for backend in ("c10d", "etcd-v2", "etcd")
    for setting, conf in (("defaults", {}), ("tight", TIGHT))
}


@attrs.frozen
class Plan:
    """One job."""

    url: str
    min_nodes: int
    max_nodes: int
    run_id: str = attrs.Factory(lambda: secrets.token_hex(4))
    #: Where c10d's first node serves its store.
    port: int = attrs.Factory(free_port)

    def endpoint(self, backend):
        return f"127.0.0.1:{self.port}" if backend == "c10d" else self.url.partition("://")[2]


@attrs.frozen
class Seat:
    rank: int
    world_size: int
    moment: float = attrs.Factory(now)


def aetcd_client(url):
    host, port = url.partition("://")[2].split(":")
    return aetcd.Client(host, int(port), options={"grpc.enable_http_proxy": 0})


def disconnect():
    """Close what earlier jobs left open, so that connecting is timed, as it is for the floor."""
    for close in list(bridge.connections):
        bridge.block(close())


class Handler:
    """A node behind torch's `RendezvousHandler`, for any backend."""

    def __init__(self, backend, conf):
        self._backend, self._conf = backend, conf

    def prepare(self, plan, index):
        disconnect()
        self._plan, self._index = plan, index
        own = {"is_host": index == 0} if self._backend == "c10d" else {}
        parameters = RendezvousParameters(
            self._backend,
            plan.endpoint(self._backend),
            plan.run_id,
            plan.min_nodes,
            plan.max_nodes,
            local_addr="127.0.0.1",
            **self._conf | own,
        )
        self._handler = get_rendezvous_handler(parameters)

    def join(self, start):
        sleep_until(start)
        info = self._handler.next_rendezvous()
        assert info.bootstrap_store_info.master_port
        return [Seat(info.rank, info.world_size)]

    regroup = join

    def coordinators_rank(self):
        status = bridge.block(Job(self._plan.url, self._plan.run_id).status())
        return next(node.rank for node in status.nodes if node.node_id == status.coordinator)

    def leave(self):
        self._handler.shutdown()


class Plain(Handler):
    """A `BlockingRendezvous`, which nobody tells of a death."""

    def __init__(self):
        pass

    def prepare(self, plan, index):
        disconnect()
        self._plan, self._membership = plan, None
        self._rendezvous = BlockingRendezvous(
            plan.url, run_id=plan.run_id, min_nodes=plan.min_nodes, max_nodes=plan.max_nodes
        )

    def join(self, start):
        sleep_until(start)
        self._membership = membership = self._rendezvous.join()
        return [Seat(membership.rank, membership.world_size)]

    def regroup(self, start):
        self._membership.changed()
        return self.join(start)

    def leave(self):
        self._rendezvous.leave()


class Floor:
    """The least that a round needs of etcd, in plain aetcd, for one node or for all."""

    def __init__(self, alone):
        self._alone, self._loop = alone, asyncio.new_event_loop()
        asyncio.set_event_loop(self._loop)

    def prepare(self, plan, index):
        self._plan, self._clients = plan, []
        self._indices = [index] if self._alone else range(plan.max_nodes)

    def join(self, start):
        sleep_until(start)
        return self._loop.run_until_complete(asyncio.gather(*map(self._node, self._indices)))

    def leave(self):
        self._loop.run_until_complete(asyncio.gather(*(each.close() for each in self._clients)))

    async def _node(self, index):
        root = f"/floor/{self._plan.run_id}/".encode()
        members, me = root + b"members/", f"node-{index}"
        client = aetcd_client(self._plan.url)
        self._clients.append(client)
        await client.connect()
        watch = await (client.watch(root + b"round") if index else client.watch_prefix(members))
        lease = await client.lease(3600)  # It must not expire during a later measurement.
        await client.put(members + me.encode(), me.encode(), lease)
        if index:
            roster = json.loads((await anext(aiter(watch))).kv.value)
        else:
            names, events = {kv.value for kv in await client.get_prefix(members)}, aiter(watch)
            while len(names) < self._plan.max_nodes:
                names.add((await anext(events)).kv.value)
            roster = sorted(name.decode() for name in names)
            await client.put(root + b"round", json.dumps(roster).encode(), lease)
        return Seat(roster.index(me), len(roster))
