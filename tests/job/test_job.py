import asyncio
import contextlib
import re

import pytest

from asyncrdzv import EvictedError, Job, JobFinishedError, RendezvousError, list_jobs
from tests.support import Raw, form, ids, join_all, node, reaches, start, status_when, waiting


async def take(events, count):
    taken = [await anext(events) for _ in range(count)]
    return [each.kind + (f" {each.node.node_id}" if each.node else "") for each in taken]


async def test_status_shows_who_is_where(url):
    job = Job(url, "job")
    assert (await job.status()).state == "absent"
    (a, _, c), (ma, _, _) = await form(url, "abc", 2)
    spare = await start(node(url, "s", 2, 3).join())
    status = await waiting(url, "s")
    assert (status.state, status.round, status.fencing_token) == ("current", 1, ma.fencing_token)
    assert (ids(status.nodes), status.waiting_for, status.max_nodes) == (["a", "b", "c"], (), 3)
    await c.leave()
    await ma.changed()
    rejoining = await start(a.join())
    await status_when(url, lambda status: status.state == "broken")
    status = await job.status()
    assert [ids(each) for each in (status.gone, status.waiting_for)] == [["c"], ["b"]]
    assert status.change.reason == "left"
    await job.evict("b")
    assert ((await rejoining).rank, (await spare).rank) == (0, 1)


async def test_events_begin_with_a_snapshot_and_tell_the_whole_story(url):
    async with contextlib.aclosing(Job(url, "job").events()) as events:
        assert await take(events, 1) == ["snapshot"]
        a, b = node(url, "a", 1, 2), node(url, "b", 1, 2)
        first = await a.join()
        arriving = await start(b.join())
        await first.changed()
        await a.join()
        second = await arriving
        await Raw(url).lapse("jobs/job/members/a")
        await second.changed()
        await b.finish()
        await b.leave()
        assert await take(events, 12) == [
            *("started", "arrived a", "round", "arrived b", "changed", "rejoined a", "round"),
            *("died a", "changed", "finished", "left b", "ended"),
        ]


async def test_events_miss_nothing_in_a_reconnect_and_own_up_to_a_compaction(etcd, proxy_to):
    proxy = await proxy_to(etcd.url)
    (a,), _ = await form(etcd.url, "a")

    @contextlib.contextmanager
    def cut_off():
        proxy.refusing = True
        proxy.cut()
        yield
        proxy.refusing = False

    async with contextlib.aclosing(Job(proxy.url, "job").events()) as events:
        assert await take(events, 1) == ["snapshot"]
        with cut_off():
            await a.join()
            await a.join()
        assert await take(events, 4) == ["rejoined a", "round"] * 2
        with cut_off():
            await a.join()
            await Raw(etcd.url).compact()
        event = await anext(events)
        assert (event.kind, event.status.round) == ("snapshot", 4)


async def test_eviction_is_for_good_and_reaches_a_spare_at_once(url):
    (a, b), (ma, mb) = await form(url, "ab", 1, lease_ttl=3600)
    spare = await start(node(url, "s", 1, 2, lease_ttl=3600).join())
    await waiting(url, "s")
    job = Job(url, "job")
    await job.evict("s")
    with pytest.raises(EvictedError, match="an operator has evicted it"):
        await spare
    await job.evict("b")
    assert (await ma.changed()).reason == "evicted"
    await reaches(mb, "over")
    with pytest.raises(EvictedError):
        await b.join()
    assert (await a.join()).world_size == 1
    with pytest.raises(RendezvousError, match="has no node 'b'; its nodes are a"):
        await job.evict("b")


async def test_an_operator_finishes_and_resets(url):
    job = Job(url, "job")
    with pytest.raises(RendezvousError, match="has no nodes"):
        await job.finish()
    (a, _), (ma, _) = await form(url, "ab")
    await job.finish(linger=600)
    assert (await ma.changed()).reason == "finished"
    with pytest.raises(JobFinishedError):
        await a.join()
    with pytest.raises(RendezvousError, match=r"is live \(a, b\)"):
        await job.reset()
    assert await ma.store.add("n", 1) == 1
    await job.reset(force=True)
    await reaches(ma, "over")
    assert await Raw(url).list() == {}
    assert (await node(url, "c").join()).round == 1


async def test_a_forced_reset_stops_waiting_nodes(url):
    joining = await start(node(url, "a", 2).join())
    await waiting(url, "a")
    await Job(url, "job").reset(force=True)
    with pytest.raises(EvictedError, match="reset"):
        await joining


async def test_many_jobs_in_one_loop(url):
    names = [f"job{index:02}" for index in range(30)]
    members = await join_all([node(url, n, 2, run_id=name) for name in names for n in "ab"])
    await Raw(url).put("jobs/stray", b"")
    statuses = await asyncio.gather(*(job.status() for job in await list_jobs(url)))
    assert [(each.run_id, each.fencing_token) for each in statuses] == [
        (name, m.fencing_token) for name, m in zip(names, members[::2], strict=True)
    ]


async def test_tables_escape_users_text(url):
    m = await node(url, "<b>", run_id="<i>", host="<u>", meta={"<k>": "&"}).join()
    shown = m, await Job(url, "<i>").status()
    membership, status = (re.sub(' style="[^"]*"', "", each._repr_html_()) for each in shown)
    for table in (membership, status):
        assert "Job &lt;i&gt;: current, round 1" in table
        assert "<td>0</td><td>&lt;b&gt;</td>" in table
    assert "<td>&lt;u&gt;</td><td>member</td><td>&lt;k&gt;=&amp;</td>" in status
