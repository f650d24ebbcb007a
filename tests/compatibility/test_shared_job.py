"""Released nodes and today's share a job, whichever of them coordinates."""

import asyncio

import pytest

from asyncrdzv import Job
from tests.support import Raw, RemoteError, ids, status_when, waiting

#: Longer than a test may take, so that only the lifeline can find a kill in time.
LEASE_TTL = 600


async def everyone(nodes, expression):
    return await asyncio.gather(*(each.run(expression) for each in nodes))


@pytest.fixture(params=["the release coordinates", "today's code coordinates"])
async def nodes(request, url, spawn, any_release):
    """Four nodes in round 1. `a` coordinates, `c` runs the same code, and `b` and `d` the other."""
    sides = [any_release, None] if "release" in request.param else [None, any_release]
    options = {"lease_ttl": LEASE_TTL, "min_nodes": 1, "max_nodes": 4}
    nodes = await asyncio.gather(
        *(spawn(url, name, release=sides[i % 2], **options) for i, name in enumerate("abcd"))
    )
    nodes[0].send("join()")
    await status_when(url, lambda status: status.coordinator == "a")
    assert await everyone(nodes[1:], "join()") == [[1, 1, 4], [1, 2, 4], [1, 3, 4]]
    assert await nodes[0].result() == [1, 0, 4]
    return nodes


async def work_together(nodes):
    """Use each kind of key in a round, from every side."""
    names, size = sorted(ids(nodes)), len(nodes)
    assert await everyone(nodes, "sorted(n.node_id for n in m.nodes())") == [names] * size
    for _ in range(3):  # Each use of a name sweeps up an earlier one.
        await everyone(nodes, "m.barrier('again')")
        gathered = "sorted(value.decode() for value in m.all_gather('again', r.node_id))"
        assert await everyone(nodes, gathered) == [names] * size
    assert sorted(await everyone(nodes, "m.store.add('count', 1)")) == list(range(1, size + 1))
    await everyone(nodes, "m.store.set(r.node_id, r.node_id * 1_100_000)")
    read = f"m.store.multi_get({names}) == [name.encode() * 1_100_000 for name in {names}]"
    assert all(await everyone(nodes, read))
    await everyone(nodes, "m.store.append('letters', r.node_id)")
    assert await everyone(nodes, "sorted(m.store.get('letters').decode())") == [names] * size
    await everyone(nodes, f"m.store.barrier('met', {size})")
    for each in nodes:
        await each.run("m.store.queue_push('queue', r.node_id)")
    popped = [await each.run("m.store.queue_pop('queue').decode()") for each in reversed(nodes)]
    assert popped == ids(nodes)


@pytest.mark.slow_except("latest-today's code coordinates")
async def test_rounds_and_their_stores_through_kills_to_the_finish(url, nodes):
    a, b, c, d = nodes
    await work_together(nodes)

    await d.kill()
    assert await everyone([a, b, c], "changed()") == [["died", "d"]] * 3
    assert await everyone([a, b, c], "join()") == [[2, 0, 3], [2, 1, 3], [2, 2, 3]]
    assert await everyone([a, b, c], "m.store.num_keys()") == [0] * 3
    await work_together([a, b, c])

    await c.kill()
    assert await everyone([a, b], "changed()") == [["died", "c"]] * 2
    assert await everyone([a, b], "join()") == [[3, 0, 2], [3, 1, 2]]
    await work_together([a, b])

    # The other side has to notice this, and to take over.
    await a.kill()
    assert await b.run("changed()") == ["died", "a"]
    assert await b.join() == [4, 0, 1]
    await b.run("r.finish()")
    await b.run("r.leave()")
    assert await Raw(url).list() == {}


@pytest.mark.slow_except("latest-the release coordinates")
async def test_an_eviction_an_arrival_and_a_finish(url, nodes, spawn, released):
    a, b, c, d = nodes
    spares = [await spawn(url, "e", 1, 4, release=released), await spawn(url, "f", 1, 4)]
    for spare in spares:
        spare.send("join()")
    await waiting(url, "e", "f")

    await Job(url, "job").evict("c")
    released.python("-m", "asyncrdzv._cli", "--url", url, "evict", "job", "d")
    for evicted in (c, d):
        with pytest.raises(RemoteError, match="EvictedError"):
            await evicted.join()
    assert await everyone([a, b], "changed()[0]") == ["evicted"] * 2
    assert await everyone([a, b], "join()") == [[2, 0, 4], [2, 1, 4]]
    assert [await spare.result() for spare in spares] == [[2, 2, 4], [2, 3, 4]]
    await work_together([a, b, *spares])

    await b.run("r.finish()")
    assert await everyone([a, *spares], "changed()") == [["finished"]] * 3
    for each in (a, b, *spares):
        with pytest.raises(RemoteError, match="JobFinishedError"):
            await each.join()
        await each.run("r.leave()")
    assert await Raw(url).list() == {}
