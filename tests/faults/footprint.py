"""What a job holds, in etcd and in its process, after little work and after much."""

import asyncio
import ctypes
import gc

import psutil

from asyncrdzv._etcd import renew
from asyncrdzv._rendezvous.lifeline import lifeline
from asyncrdzv._runtime import bridge
from tests.support import Raw, form, join_all, start, waiting

ADDERS = 10


class MallocInfo(ctypes.Structure):
    _fields_ = (("before", ctypes.c_int * 8), ("free", ctypes.c_int), ("after", ctypes.c_int))


def bytes_in_use():
    """Resident memory, less what glibc keeps for later, which takes many rounds to level off."""
    mallinfo = ctypes.CDLL(None).mallinfo
    mallinfo.restype = MallocInfo
    return psutil.Process().memory_info().rss - mallinfo().free


async def measure(url):
    async def count_tasks():
        await asyncio.sleep(1.5 * lifeline._OVERLAP)  # Old lifelines close on a timer.
        return len(asyncio.all_tasks())

    # Renewals have a connection of their own, which the first one opens.
    await bridge.call(renew(Raw(url).connection, [1], 5))
    tasks = await bridge.call(count_tasks())
    keys = len(await Raw(url).list())
    gc.collect()
    return {
        "keys": keys,
        "tasks": tasks,
        "sockets": len(psutil.Process().net_connections()),
        "objects": len(gc.get_objects()),
        "MB": round(bytes_in_use() / 1e6, 1),
    }


async def after_rounds(url, count):
    """Footprints after 10 rounds and after `count`. In each, a node leaves and comes back."""
    nodes, members = await form(url, "abc")
    found = []
    for number in range(2, count + 1):
        await asyncio.gather(*(m.store.add("n", m.rank) for m in members))
        await asyncio.gather(*(m.barrier("b") for m in members))
        leaver = nodes[number % 3]
        await leaver.leave()
        returning = await start(leaver.join())
        await waiting(url, leaver.node_id)
        members = [*await join_all(set(nodes) - {leaver}), await returning]
        if number in (10, count):
            found.append(await measure(url))
    assert members[0].round == count
    return found


async def after_adds(url, count):
    """Footprints after 10 adds and after `count`, by ten adders at once."""
    _, (membership,) = await form(url, "a")

    async def adder(times):
        for _ in range(times):
            await membership.store.add("n", 1)

    async def together(times):
        await asyncio.gather(*(adder(times) for _ in range(ADDERS)))

    found = []
    for times in (1, count // ADDERS - 1):
        # Each concurrent writer has a key. On the loop, all begin before any can end.
        await bridge.call(together(times))
        found.append(await measure(url))
    assert await membership.store.get("n") == b"%d" % count
    return found
