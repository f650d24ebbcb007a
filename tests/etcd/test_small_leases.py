"""For a user who is not root, a round's keys lie on small leases: see store_leases.py.

The benchmark's row `role` has the cost that this saves.
"""

import asyncio
from collections import Counter

import pytest
from aetcd import rpc

from tests.etcd.auth import as_user
from tests.support import Raw, form, join_all, status_when


@pytest.fixture
def url(etcd_with_users):
    return as_user(etcd_with_users.url)


async def keys_by_lease(url):
    return Counter(kv.lease for kv in (await Raw(url).list("jobs/job/rounds/")).values())


async def leases(url):
    root = Raw(url.replace("trainer", "root"))
    return {
        each.ID
        for each in (await root.call("leases", "LeaseLeases", rpc.LeaseLeasesRequest())).leases
    }


@pytest.mark.slow
async def test_no_lease_grows_with_the_round_and_no_key_is_without_one(url):
    nodes, members = await form(url, "abcd")

    async def write(m):
        await m.store.multi_set([f"{m.rank}/many/{i}" for i in range(600)], [""] * 600)
        await asyncio.gather(*(m.store.set(f"{m.rank}/at once/{i}", "") for i in range(150)))
        await m.store.set(f"{m.rank}/large", bytes(1_100_000))
        for i in range(40):
            await m.store.add(f"counter/{i}", 1)
            await m.store.queue_push("queue", "")
            await m.barrier(f"barrier/{i}")
            await m.all_gather(f"gather/{i}", "")

    await asyncio.gather(*map(write, members))
    sizes = await keys_by_lease(url)
    assert sizes.total() > 3_600
    assert 0 not in sizes
    assert max(sizes.values()) <= 64
    assert await members[0].store.multi_get([f"counter/{i}" for i in range(40)]) == [b"4"] * 40

    await join_all(nodes)
    assert not await keys_by_lease(url)


@pytest.mark.slow
async def test_a_small_round_takes_no_lease_and_a_busy_one_uses_its_leases_again(url):
    _, members = await form(url, "ab")
    before = await leases(url)

    async def work(m, steps):
        for _ in range(steps):
            await m.barrier("step")
            await m.store.add("steps", 1)
            await m.store.queue_push(f"queue {m.rank}", "")
            await m.store.queue_pop(f"queue {m.rank}")

    await asyncio.gather(*(work(m, 3) for m in members))
    assert await leases(url) == before
    await asyncio.gather(*(work(m, 100) for m in members))
    assert len(await leases(url) - before) == 2


@pytest.mark.slow
async def test_the_keys_of_ranks_that_have_gone_stay_until_the_last_rank_dies(url, spawn):
    hurry = "setattr(sys.modules['asyncrdzv._rendezvous.store_leases'], 'PERIOD', 0.2)"
    options = {"min_nodes": 1, "max_nodes": 3, "lease_ttl": 2}
    a, b, c = nodes = await asyncio.gather(*(spawn(url, name, **options) for name in "abc"))
    for each in nodes:
        await each.run(hurry)
    await asyncio.gather(*(each.join() for each in nodes))
    for each in nodes:
        await each.run("m.store.multi_set([f'{m.rank}/{i}' for i in range(180)], [''] * 180)")
        await each.run("m.store.add('count', 1)")
    assert len(await keys_by_lease(url)) >= 9

    await c.run("r.leave()")
    await b.kill()
    await a.run("threading.Event().wait(7.5)")  # The leases last 6 s.
    assert await a.run("[m.store.num_keys(), m.store.add('count', 1)]") == [541, 4]

    await a.kill()
    run = (await Raw(url).list("jobs/job/control/run"))["jobs/job/control/run"].lease
    while set(await keys_by_lease(url)) - {run}:
        await asyncio.sleep(0.2)


@pytest.mark.parametrize("names", ["ab", "ba"], ids=["as coordinator", "as follower"])
async def test_a_round_with_a_released_node_keeps_to_the_runs_lease(url, spawn, released, names):
    """That node could be the last one left, and would not renew anybody's leases."""
    nodes = {"a": await spawn(url, "a", 2, release=released), "b": await spawn(url, "b", 2)}
    nodes[names[0]].send("join()")
    await status_when(url, lambda status: status.coordinator == names[0])
    await nodes[names[1]].join()
    await nodes[names[0]].result()
    await nodes["b"].run("m.store.multi_set(map(str, range(200)), [''] * 200)")
    run = (await Raw(url).list("jobs/job/control/run"))["jobs/job/control/run"].lease
    assert set(await keys_by_lease(url)) == {run}
