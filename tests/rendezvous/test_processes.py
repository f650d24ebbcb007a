"""Nodes as real processes, which are killed, paused and interrupted."""

import asyncio
import signal

import pytest

from asyncrdzv import Job
from tests.support import RemoteError, ids, join_all, nobody_listening, node, status_when, waiting

BY_LEASE = {"lifeline": False, "lease_ttl": 3}
# A lease that outlasts the test's own timeout, so that only the lifeline can find a death.
BY_LIFELINE = {"lease_ttl": 3600}


async def gather(spawn, url, names, min_nodes, **options):
    """A first round that the first of `names` coordinates, with ranks in alphabetical order."""
    nodes = await asyncio.gather(*(spawn(url, n, min_nodes, len(names), **options) for n in names))
    nodes[0].send("join()")
    await status_when(url, lambda status: status.coordinator == names[0])
    await asyncio.gather(nodes[0].result(), *(each.join() for each in nodes[1:]))
    if options.get("lifeline", True):
        await asyncio.gather(*(each.run(f"watched_by({min(3, len(names) - 1)})") for each in nodes))
    return {each.node_id: each for each in nodes}


@pytest.mark.slow_except("member-lease", "member-lifeline", "rank 0-lifeline")
@pytest.mark.parametrize("options", [BY_LEASE, BY_LIFELINE], ids=["lease", "lifeline"])
@pytest.mark.parametrize(
    ("victim", "ranks"),
    [
        ("b", {"a": 0, "d": 1, "c": 2}),
        ("a", {"d": 0, "b": 1, "c": 2}),
        ("c", {"a": 0, "b": 1, "d": 2}),
    ],
    ids=["member", "rank 0", "coordinator"],
)
async def test_survivors_regroup_after_sigkill(spawn, url, victim, ranks, options):
    nodes = await gather(spawn, url, "cabd", 2, **options)
    await nodes.pop(victim).kill()
    for each in nodes.values():
        assert await each.run("changed()") == ["died", victim]
        assert await each.run("m.state") == "broken"
    assert await join_all(nodes.values()) == [[2, ranks[name], 3] for name in nodes]


async def test_a_restarted_node_does_not_train_alone(spawn, url):
    nodes = await gather(spawn, url, "ab", 1, **BY_LIFELINE)
    await nodes["b"].kill()
    again = await spawn(url, "b2", 1, 2, last_call=0)
    joining = asyncio.ensure_future(again.join())
    await waiting(url, "b2")
    assert not (await asyncio.wait([joining], timeout=0.5))[0]
    assert (await nodes["a"].join(), await joining) == ([2, 0, 2], [2, 1, 2])


@pytest.mark.slow_except("member")
@pytest.mark.parametrize("hung", ["a", "b"], ids=["coordinator", "member"])
async def test_a_hung_node_is_left_out_until_it_joins_again(spawn, url, hung):
    nodes = await gather(spawn, url, "abc", 1, straggler_timeout=4)
    straggler = nodes.pop(hung)
    assert [size for *_, size in await join_all(nodes.values())] == [2, 2]
    with pytest.raises(RemoteError, match="StaleRoundError"):
        await straggler.run("m.store.set('k', 'v')")
    assert await straggler.run("m.state") == "over"
    assert [size for *_, size in await join_all(nodes.values())] == [2, 2]
    assert (await Job(url, "job").status()).spares == ()
    straggler.send("join()")
    assert await nodes["c"].run("changed()") == ["arrived", hung]
    await join_all(nodes.values())
    assert await straggler.result() == [4, 2, 3]


async def test_a_node_paused_past_its_lease_finds_its_round_over(spawn, url):
    nodes = await gather(spawn, url, "ab", 1, lease_ttl=3)
    a, b = nodes.values()
    a.pause()
    a.send("m.store.set('k', 'v')")
    assert await b.run("changed()") == ["died", "a"]
    a.resume()
    with pytest.raises(RemoteError, match="StaleRoundError"):
        await a.result()
    assert (await a.run("m.state"), await b.run("m.store.check(['k'])")) == ("over", False)
    a.send("join()")
    await waiting(url, "a")
    assert (await b.join(), await a.result()) == ([2, 0, 2], [2, 1, 2])


async def test_the_lifeline_spares_a_paused_node(spawn, url):
    nodes = await gather(spawn, url, "abc", 1, **BY_LIFELINE)
    nodes["b"].pause()
    assert await nodes["a"].run("m.changed(1)") is None
    nodes["b"].resume()
    assert await nodes["b"].run("m.store.add('n', 1)") == 1


@pytest.mark.slow
async def test_a_node_that_nobody_can_reach_stays_until_its_lease_lapses(spawn, url):
    hidden, watcher = await spawn(url, "a", 1, 2, lease_ttl=4), await spawn(url, "b", 1, 2)
    with nobody_listening() as address:
        await hidden.run(f"advertise({address!r})")
        await join_all([hidden, watcher])
        assert await watcher.run("handle_of(m).roster[0].lifeline") == address
        assert await watcher.run("m.changed(1)") is None
        await hidden.kill()
        assert await watcher.run("changed()") == ["died", "a"]


@pytest.mark.parametrize("names", ["bc", "bcd"])
async def test_neighbours_die_at_once(spawn, url, names):
    nodes = await gather(spawn, url, f"{names}aef", 1, **BY_LIFELINE)
    victims = [nodes.pop(name) for name in names]
    for each in victims:
        each.pause()
    await asyncio.gather(*(each.kill() for each in victims))
    assert await join_all(nodes.values()) == [[2, 0, 3], [2, 1, 3], [2, 2, 3]]


async def test_a_whole_host_dies(spawn, url):
    hosts = dict.fromkeys("abc", "127.0.0.2") | dict.fromkeys("def", "127.0.0.3")
    nodes = await asyncio.gather(
        *(spawn(url, name, 1, 6, host=host, **BY_LIFELINE) for name, host in hosts.items())
    )
    await join_all(nodes)
    await asyncio.gather(*(each.run("watched_by(3)") for each in nodes))
    for each in nodes[:3]:
        each.pause()
    await asyncio.gather(*(each.kill() for each in nodes[:3]))
    assert [size for *_, size in await join_all(nodes[3:])] == [3] * 3


async def test_a_dead_spare_takes_no_hole_and_a_live_one_sees_the_only_member_die(spawn, url):
    only = (await gather(spawn, url, "a", 1, **BY_LIFELINE))["a"]
    dead = await spawn(url, "b", **BY_LIFELINE)
    await dead.run("join_in_background()")
    await waiting(url, "b")
    await dead.run("watched_by(1)")
    await dead.kill()
    await status_when(url, lambda status: not status.spares)
    assert await only.run("m.state") == "current"
    joining = asyncio.ensure_future(node(url, "c", **BY_LIFELINE).join())
    await waiting(url, "c")
    await only.run("watched_by(1)")
    await only.kill()
    assert ((await joining).round, (await joining).rank) == (2, 0)


async def test_a_forked_worker_that_outlives_its_parent_hides_nothing(spawn, url):
    nodes = await gather(spawn, url, "ab", 1, **BY_LIFELINE)
    await nodes["b"].run("fork_a_worker()")
    nodes["b"].process.kill()
    assert await nodes["a"].run("changed()") == ["died", "b"]


@pytest.mark.parametrize("call", ["m.changed()", "m.store.get('k')", "m.barrier('x')", "join()"])
async def test_ctrl_c_ends_a_blocking_call(spawn, url, call):
    nodes = await gather(spawn, url, "ab", 1, straggler_timeout=None, store_timeout=None)
    await nodes["a"].run("interrupt_the_next_call()")
    with pytest.raises(RemoteError, match="KeyboardInterrupt"):
        await nodes["a"].run(call)
    if call == "join()":
        await status_when(url, lambda status: ids(status.nodes) == ["b"])
    else:
        assert await nodes["a"].run("m.store.add('n', 1)") == 1


@pytest.mark.parametrize(("how", "reason"), [("eof", "left"), ("crash", "died")])
async def test_a_process_that_exits_without_leaving(spawn, url, how, reason):
    nodes = await gather(spawn, url, "ab", 1, lifeline=False, lease_ttl=3600)
    if how == "eof":
        nodes["b"].process.stdin.close()
    else:
        nodes["b"].process.send_signal(signal.SIGINT)
    assert await nodes["a"].run("changed()") == [reason, "b"]
