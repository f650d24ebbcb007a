"""Changing the range of a live job."""

import asyncio
import json
from contextlib import aclosing

import pytest

from asyncrdzv import ConfigError, Job, JobFinishedError, RendezvousError
from asyncrdzv._runtime import handle_of
from tests.cli.command import run
from tests.support import form, ids, join_all, node, start, status_when, waiting


async def test_surplus_ranks_become_spares_and_come_back(url):
    (a, b, c), first = await form(url, "abc", 1)
    job = Job(url, "job")
    async with aclosing(job.events()) as events:
        await anext(events)
        await job.resize(max_nodes=2)
        event = await anext(events)
    assert (event.kind, event.status.min_nodes, event.status.max_nodes) == ("resized", 1, 2)
    change = await first[0].changed()
    assert (first[0].state, change.reason, ids(change.nodes)) == ("outdated", "resized", ["c"])
    assert handle_of(first[0]).latest_resize()[1:] == (1, 2)

    spare = await start(c.join())
    second = await join_all([a, b])
    assert [each.world_size for each in second] == [2, 2]
    assert (handle_of(second[0]).settings.max_nodes, handle_of(second[0]).latest_resize()) == (
        2,
        None,
    )
    status = await waiting(url, "c")
    assert str(status.last_change) == "the job was resized"

    old_flags = await start(node(url, "d", 1, 3, last_call=600).join())
    await waiting(url, "c", "d")
    await job.resize(min_nodes=2, max_nodes=4)
    assert (await second[0].changed()).reason == "arrived"
    third = await asyncio.gather(a.join(), b.join(), spare, old_flags)
    assert [(each.rank, each.world_size) for each in third] == [(n, 4) for n in range(4)]
    with pytest.raises(ConfigError, match="node_unit is 2 here"):
        await node(url, "e", 2, 4, node_unit=2).join()


async def test_the_range_outlasts_the_coordinator(url):
    nodes, _ = await form(url, "abc", 1)
    job = Job(url, "job")
    await job.resize(max_nodes=1)
    name = (await job.status()).coordinator
    await job.evict(name)
    joins = [await start(each.join()) for each in nodes if each.node_id != name]
    assert (await joins[0]).world_size == 1
    joins[1].cancel()


async def test_a_job_that_waits_for_nodes_starts_once_its_minimum_is_lowered(url):
    join = await start(node(url, "a", 2).join())
    await waiting(url, "a")
    await Job(url, "job").resize(min_nodes=1)
    assert (await join).world_size == 1


async def test_what_cannot_work_is_refused_and_changes_nothing(url):
    job = Job(url, "job")
    with pytest.raises(RendezvousError, match="has no nodes"):
        await job.resize(max_nodes=2)
    (a, _), memberships = await form(url, ["a", "b" * 200], node_unit=2)
    for arguments, message in [
        ({}, "needs min_nodes, max_nodes or both"),
        ({"max_nodes": 0}, "integer from 1"),
        ({"max_nodes": "4"}, "integer from 1"),
        ({"min_nodes": 4}, r"above max_nodes \(2\)"),
        ({"max_nodes": 3}, "multiples of node_unit"),
        ({"max_nodes": 16_384}, "too long for the roster"),
    ]:
        with pytest.raises(ConfigError, match=message):
            await job.resize(**arguments)
    assert ((await job.status()).max_nodes, memberships[0].state) == (2, "current")
    await a.finish()
    with pytest.raises(JobFinishedError):
        await job.resize(max_nodes=4)


async def test_an_earlier_release_bars_a_resize_and_can_still_read_one(url, spawn, latest_release):
    old = await spawn(url, "old", 1, 3, release=latest_release)
    old.send("join()")
    nodes = [node(url, name, 1, 3, last_call=600) for name in "ab"]
    await join_all(nodes)
    job = Job(url, "job")
    with pytest.raises(RendezvousError, match=r"earlier asyncrdzv \(old\)"):
        await job.resize(max_nodes=1)
    await job.evict("old")
    await join_all(nodes)
    await job.resize(max_nodes=1)
    await status_when(url, lambda status: status.state == "outdated")
    command = "-m", "asyncrdzv._cli", "--url", url, "--json", "status", "job"
    seen = json.loads(latest_release.python(*command))
    assert (seen["state"], seen["max_nodes"]) == ("outdated", 1)


async def test_the_command(url, monkeypatch):
    monkeypatch.setenv("ASYNCRDZV_URL", url)
    await form(url, "a")
    assert (await run("resize", "job", "--max-nodes=8")).out == "job 'job' now takes 1 to 8 nodes\n"
    done = json.loads((await run("resize", "job", "--min-nodes=2", "--json")).out)
    assert done == {"run_id": "job", "min_nodes": 2, "max_nodes": 8}
    bad = await run("resize", "job")
    assert (bad.code, "--max-nodes" in bad.err) == (2, True)
