"""Three members behind a load balancer, and the node's member is cut off from the other two."""

import asyncio
import contextlib
import itertools
import socket
import struct

import pytest

from asyncrdzv import Job
from asyncrdzv._local import custom_etcd
from tests.etcd.relay import Relay, dial
from tests.support import form, has_leader, leads, reaches
from tests.torch.zygote import eventually


class Cluster:
    """Members whose peers reach them through relays, which know each caller by its process."""

    def __init__(self):
        self.etcd = custom_etcd(members=3, flags=lambda i: [f"--listen-peer-urls=unix://real{i}:0"])
        self._relays = [Relay(lambda caller, i=i: self._connect(caller, i)) for i in range(3)]
        #: By process id. The relays still ask while the cluster stops.
        self._members, self._outcast = [], None

    async def start(self, stack):
        starting = asyncio.create_task(stack.enter_async_context(self.etcd))
        self._folder = (await asyncio.to_thread(eventually, lambda: self.etcd._guard)).folder
        for index, relay in enumerate(self._relays):
            await stack.enter_async_context(relay.listening(self._folder / f"member{index}:0"))
        await starting

    def cut_off(self, member):
        self._members, self._outcast = [each.pid for each in self.etcd.members], member.pid
        for index, relay in enumerate(self._relays):
            relay.cut(lambda caller, index=index: self._is_cut(caller, index))

    def _is_cut(self, caller, index):
        with contextlib.suppress(OSError):
            (pid,) = struct.unpack("i", caller.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 4))
            return self._outcast and self._outcast in (pid, self._members[index])

    async def _connect(self, caller, index):
        if self._is_cut(caller, index):
            raise ConnectionRefusedError
        return await asyncio.open_unix_connection(self._folder / f"real{index}:0")


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(socket, "SO_PEERCRED"), reason="needs Linux")
async def test_a_node_connects_again_until_it_reaches_a_member_with_a_leader():
    async with contextlib.AsyncExitStack() as stack:
        cluster = Cluster()
        await cluster.start(stack)
        leader = next(filter(leads, cluster.etcd.members))
        target = ours = next(each for each in cluster.etcd.members if each is not leader)
        balancer = await stack.enter_async_context(Relay(lambda _: dial(target.url)).listening())
        (a, b), (ma, mb) = await form(balancer.url, "ab", lease_ttl=10)

        # The member still accepts connections, so the balancer goes on sending some its way.
        cluster.cut_off(ours)
        await asyncio.to_thread(eventually, lambda: not has_leader(ours))
        assert await ma.changed(2.6) is None  # By now a renewal has been refused.
        target = leader

        # A lone request has no renewal or watch beside it whose failure could move it on.
        order = itertools.chain([ours, ours], itertools.repeat(leader))
        async with Relay(lambda _: dial(next(order).url)).listening() as another:
            assert (await Job(another.url, "job").status()).state == "current"

        assert await ma.changed(7) is None
        await asyncio.gather(ma.barrier("alive", 20), mb.barrier("alive", 20))
        await b.leave()
        await reaches(ma, "outdated")
        await a.leave()
