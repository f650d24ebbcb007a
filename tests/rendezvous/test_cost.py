"""What a job costs etcd, by etcd's own metrics."""

import asyncio

import pytest

from asyncrdzv import Job, Store
from tests.support import counting, form, join_all, node, start, waiting


@pytest.mark.parametrize("size", [8, 128])
async def test_rounds_and_barriers_cost_each_node_a_constant(etcd, size):
    with counting(etcd) as first:
        nodes, members = await form(etcd.url, [f"{i:03}" for i in range(size)], size - 2)
    with counting(etcd) as barrier:
        await asyncio.gather(*(m.barrier("x") for m in members))
    coordinator_id = (await Job(etcd.url, "job").status()).coordinator
    [coordinator] = [each for each in nodes if each.node_id == coordinator_id]
    leaver, *others = [each for each in nodes if each is not coordinator]
    with counting(etcd) as regroup:
        await leaver.leave()
        await join_all([coordinator, *others])
    with counting(etcd) as takeover:
        await coordinator.leave()
        await join_all(others)
    # One request a node, and a few for the coordinator. A barrier is a write, and up to two reads.
    assert size <= first["requests"] <= size + 4
    assert size - 1 <= regroup["requests"] <= size + 6
    # The longer the first candidates take to succeed the coordinator, the more nodes try too.
    assert size - 2 <= takeover["requests"] <= 2 * size + 6
    assert size <= barrier["requests"] <= 3 * size
    assert first["events"] <= 5 * size + 4
    assert regroup["events"] <= 5 * size + 4
    assert barrier["events"] <= size
    assert first["events"] >= size


async def test_an_idle_job_sends_only_keep_alives(etcd):
    _, (ma, _) = await form(etcd.url, "ab", lease_ttl=4)
    spare = await start(node(etcd.url, "s", 2, lease_ttl=4, join_timeout=1).join())
    await waiting(etcd.url, "s")
    assert await ma.changed(1) is None
    with counting(etcd) as idle:
        assert await ma.changed(4) is None
    assert (idle["requests"], idle["events"], spare.done()) == (0, 0, False)
    assert idle["renewals"] >= 3
    spare.cancel()


async def test_concurrent_adders_make_one_request_each(etcd):
    stores = [Store(etcd.url, prefix="p") for _ in range(64)]
    with counting(etcd) as cost:
        totals = await asyncio.gather(*(store.add("n", 1) for store in stores))
    assert (sorted(totals), cost["requests"]) == (list(range(1, 65)), 64)
