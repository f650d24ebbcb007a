"""Rounds, states and guarantees, with all nodes in this process."""

import asyncio
import gc
import time

import anyio
import pytest

from asyncrdzv import (
    ConfigError,
    EvictedError,
    Job,
    JoinTimeoutError,
    Node,
    RendezvousError,
    StaleRoundError,
)
from asyncrdzv._etcd import ops
from asyncrdzv._rendezvous.coordinator import election
from asyncrdzv._rendezvous.node import local_node
from tests.support import KEPT, Raw, form, ids, join_all, node, reaches, start, status_when, waiting


def cause(change):
    return change.reason, *ids(change.nodes)


async def test_nodes_agree_and_learn_of_each_other(url):
    nodes = [node(url, name, 3, host=host, meta={"gpu": name}) for name, host in ("ay", "bx", "cx")]
    members = await join_all(nodes)
    assert [(m.rank, m.world_size, m.round, m.state) for m in members] == [
        (rank, 3, 1, "current") for rank in (2, 0, 1)
    ]
    assert len({m.fencing_token for m in members}) == 1
    assert await members[0].changed(0) is None
    await nodes[1].leave()
    assert await members[0].nodes() == [
        Node("b", 0, "x", {"gpu": "b"}),
        Node("c", 1, "x", {"gpu": "c"}),
        Node("a", 2, "y", {"gpu": "a"}),
    ]


async def test_nodes_are_still_named_after_a_compaction(etcd):
    nodes, members = await form(etcd.url, "abc", 1, host="h")
    await nodes[1].leave()
    await members[0].changed()
    await Raw(etcd.url).compact()
    assert [(each.node_id, each.host) for each in await members[0].nodes()] == [
        (name, "h") for name in "abc"
    ]


async def test_a_membership_goes_through_all_four_states(url):
    (a, b, c), (ma, mb, mc) = await form(url, "abc", 1)
    await ma.store.set("k", "v")
    await c.leave()
    assert (mc.state, cause(await mc.changed())) == ("over", ("left", "c"))
    assert cause(await ma.changed()) == ("left", "c")
    assert ma.state == "outdated"
    waiter = await start(ma.store.get("late"))
    await mb.store.set("late", "in time")
    assert await waiter == b"in time"

    waiter = await start(ma.store.get("never"))
    rejoining = await start(b.join())
    with pytest.raises(StaleRoundError, match=r"key 'never'.* is broken: 'b' \(rank 1\) rejoined"):
        await waiter
    assert (ma.state, await ma.store.get("k"), await ma.store.add("n", 1)) == ("broken", b"v", 1)
    assert cause(await ma.changed()) == ("left", "c")

    again = await a.join()
    assert (again.round, again.rank, (await rejoining).rank) == (2, 0, 1)
    assert again.fencing_token > ma.fencing_token
    assert ma.state == mb.state == "over"
    for call in (ma.store.get("k"), ma.store.set("k", ""), ma.store.check([]), ma.barrier("b")):
        with pytest.raises(StaleRoundError, match="is over"):
            await call
    assert await again.store.num_keys() == 0


async def test_an_arrival_outdates_the_round_and_waits_for_it(url):
    a = node(url, "a", 1, 3)
    first = await a.join()
    arriving = await start(node(url, "0", 1, 3).join())
    assert cause(await first.changed()) == ("arrived", "0")
    assert (first.state, arriving.done()) == ("outdated", False)
    assert ((await a.join()).rank, (await arriving).rank) == (0, 1)


async def test_leaving_on_an_exception_breaks_the_round(url):
    (_, b), (ma, _) = await form(url, "ab", 1)
    with pytest.raises(ZeroDivisionError):
        async with b:
            raise ZeroDivisionError
    assert (cause(await ma.changed()), ma.state) == (("died", "b"), "broken")


async def test_a_spare_outwaits_its_timeout_and_takes_the_next_hole(url):
    (a, b), (ma, _) = await form(url, "ab")
    spare = await start(node(url, "s", 2, join_timeout=4).join())
    await waiting(url, "s")
    assert await ma.changed(5) is None
    assert not spare.done()
    await b.leave()
    assert ((await a.join()).rank, (await spare).rank) == (0, 1)


async def test_a_spare_times_out_once_the_members_have_left(url):
    nodes, _ = await form(url, "ab")
    spare = await start(node(url, "s", 2, join_timeout=4).join())
    await waiting(url, "s")
    for each in nodes:
        await each.leave()
    with pytest.raises(JoinTimeoutError, match="1 of 2 nodes"):
        await spare


async def test_a_node_that_missed_a_whole_term_of_office_stands_again(url, monkeypatch):
    (a,), _ = await form(url, "a")

    def lose_an_election(key, *args):
        monkeypatch.undo()
        return ops.get(key)

    monkeypatch.setattr(election, "put", lose_an_election)
    await Raw(url).delete("jobs/job/control/coordinator")
    assert (await a.join()).round == 2


async def test_a_survivor_beyond_node_unit_becomes_a_spare(url):
    (a, b, c, d), old = await form(url, "abcd", 2, node_unit=2)
    await b.leave()
    demoted = await start(d.join())
    ma, mc = await join_all([a, c])
    assert (ma.rank, mc.rank, ma.world_size) == (0, 1, 2)
    await reaches(old[3], "over")
    returning = await start(b.join())
    await ma.changed()
    await join_all([a, c])
    assert ((await returning).rank, (await demoted).rank) == (2, 3)


async def test_too_few_nodes(url):
    other = await start(node(url, "a", 3).join())
    await waiting(url, "a")
    message = r"2 of 3 nodes after 1 s \(a, b\); start 1 more or lower min_nodes"
    with pytest.raises(JoinTimeoutError, match=message):
        await node(url, "b", 3, join_timeout=1).join()
    assert ids((await Job(url, "job").status()).spares) == ["a"]
    other.cancel()


async def test_a_long_wait_says_what_it_waits_for(url, monkeypatch, caplog):
    monkeypatch.setattr(local_node, "FIRST_REPORT", 0.01)
    with pytest.raises(JoinTimeoutError):
        await node(url, "a", 2, join_timeout=2).join()
    assert "still waiting: job 'job' has 1 of 2 nodes (a); start 1 more" in caplog.text


async def test_a_hung_majority_is_named_and_not_thrown_out(url):
    (a, _, _), (_, mb, _) = await form(url, "abc", 1, straggler_timeout=0, join_timeout=3)
    with pytest.raises(JoinTimeoutError, match=r"waits for b, c to rejoin after 3 s.* evict"):
        await a.join()
    assert await mb.store.add("n", 1) == 1


@pytest.mark.parametrize("how", ["asyncio", "anyio"])
async def test_a_cancelled_join_is_a_leave(url, how):
    a = node(url, "a", 2)
    if how == "asyncio":
        joining = await start(a.join())
        await waiting(url, "a")
        joining.cancel()
        await asyncio.wait([joining])
    else:
        async with anyio.create_task_group() as group:
            group.start_soon(a.join)
            await waiting(url, "a")
            group.cancel_scope.cancel()
    await status_when(url, lambda status: status.state == "absent")
    assert [m.round for m in await join_all([a, node(url, "b", 2)])] == [1, 1]


async def test_a_join_cancelled_at_any_point_leaves_nothing(url):
    a = node(url, "a")
    for microseconds in range(0, 20_000, 500):
        joining = await start(a.join())
        await asyncio.wait([joining], timeout=microseconds / 1e6)
        if not joining.cancel():
            await a.leave()
        await asyncio.wait([joining])
        await status_when(url, lambda status: not status.nodes + status.spares)
    assert (await a.join()).world_size == 1


async def test_join_twice_at_once_and_leave_during_join(url):
    a = node(url, "a", 2)
    joining = await start(a.join())
    await waiting(url, "a")
    with pytest.raises(RendezvousError, match=r"in join\(\) already"):
        await a.join()
    await a.leave()
    with pytest.raises(RendezvousError, match=r"leave\(\) was called"):
        await joining
    assert await Raw(url).list() == {}


@pytest.mark.slow
async def test_a_blocked_user_loop_costs_no_lease(url):
    _, members = await form(url, "ab", lease_ttl=4)
    time.sleep(3 * 4)  # The block under test.
    await asyncio.gather(*(m.barrier("alive") for m in members))
    assert [m.state for m in members] == ["current"] * 2


async def test_dropping_the_last_reference_leaves(url):
    (a, b), (ma, mb) = await form(url, "ab", 1)
    store = mb.store
    KEPT.clear()
    gc.disable()
    try:
        del b, mb
        await store.set("k", "the store keeps its node")
        assert ma.state == "current"
        del store
        assert cause(await ma.changed()) == ("left", "b")
    finally:
        gc.enable()
    assert (await a.join()).world_size == 1


async def test_a_node_id_in_use_replaces_its_holder_for_good(url):
    (a, b), (ma, mb) = await form(url, "ab")
    second = node(url, "b", 2)
    replacing = await start(second.join())
    assert cause(await ma.changed()) == cause(await mb.changed()) == ("evicted", "b")
    await reaches(mb, "over")
    assert ((await a.join()).round, (await replacing).rank) == (2, 1)
    await b.leave()
    assert await (await replacing).store.add("n", 1) == 1
    await second.leave()
    await a.leave()
    for _ in range(2):
        with pytest.raises(EvictedError, match="same node_id"):
            await b.join()


async def test_a_lapsed_node_cannot_write_and_comes_back_as_a_newcomer(url):
    (a, b), (ma, mb) = await form(url, "ab", 1)
    await Raw(url).lapse("jobs/job/members/a")
    with pytest.raises(StaleRoundError):
        await ma.store.set("k", "late")
    assert (ma.state, await mb.store.check(["k"])) == ("over", False)
    alone = await b.join()
    returning = await start(a.join())
    await alone.changed()
    assert ((await b.join()).rank, (await returning).rank, (await returning).round) == (0, 1, 3)


async def test_a_lapsed_node_does_not_oust_its_successor(url):
    (a, b), (ma, _) = await form(url, "ab")
    await Raw(url).lapse("jobs/job/members/a")
    _, successor = await join_all([b, node(url, "a", 2)])
    await reaches(ma, "over")
    with pytest.raises(EvictedError):
        await a.join()
    assert await successor.store.add("n", 1) == 1


async def test_different_settings_are_refused_and_disturb_nobody(url):
    _, (ma, _) = await form(url, "ab")
    before = {key: kv.mod_revision for key, kv in (await Raw(url).list()).items()}
    with pytest.raises(ConfigError, match="max_nodes is 4 here and 2 there"):
        await node(url, "a", 2, 4).join()
    assert {key: kv.mod_revision for key, kv in (await Raw(url).list()).items()} == before
    assert await ma.store.add("n", 1) == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"min_nodes": 3, "max_nodes": 2}, r"min_nodes \(3\) is above max_nodes \(2\)"),
        ({"min_nodes": 0}, "min_nodes must be an integer from 1"),
        ({"min_nodes": "2"}, "min_nodes must be an integer"),
        ({"max_nodes": 16_385}, "to 16,384"),
        ({"min_nodes": 2, "max_nodes": 3, "node_unit": 2}, "multiples of node_unit"),
        ({"run_id": ""}, "run_id must be a string that is not empty"),
        ({"run_id": "\ud800"}, "valid Unicode"),
        ({"run_id": "x" * 1025}, "1,024 bytes"),
        ({"node_id": " "}, "node_id must be"),
        ({"lease_ttl": 1}, "the least that etcd grants"),
        ({"last_call": -1}, "last_call must be 0 or more"),
        ({"join_timeout": float("nan")}, "join_timeout must be"),
        ({"meta": {"gpus": 8}}, "strings to strings"),
        ({"meta": {"k": "x" * 4096}}, "4,096 bytes"),
        ({"lifeline": 70_000}, "port from 1 to 65535"),
        ({"unreachable_timeout": 0.1}, "unreachable_timeout must be at least 0.5"),
        ({"unreachable_timeout": "1"}, "unreachable_timeout must be 0 or more"),
        ({"unreachable_timeout": 1, "lifeline": False}, "remove lifeline=False"),
        ({"lease_ttl": 10**400}, "to 86,400 s"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(ConfigError, match=message):
        node("etcd://127.0.0.1:1", **{"node_id": "a"} | options)


async def test_an_id_too_long_for_the_largest_roster(url):
    with pytest.raises(ConfigError, match="bytes too long for the roster"):
        await node(url, "x" * 100, 1, 16_384).join()
    assert (await node(url, None, 1, 16_384).join()).world_size == 1
