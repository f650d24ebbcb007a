"""A job's history, with nodes that do not train."""

import asyncio
import contextlib
import re

import attrs
import pytest
from aetcd import rpc

from asyncrdzv import Ending, Job, RendezvousError
from asyncrdzv._etcd import Span, ops
from asyncrdzv._protocol.keys import HistoryKeys
from asyncrdzv._runtime import handle_of
from tests.support import Raw, form, join_all, node, start, status_when


async def story(url):
    rounds = (await Job(url, "job").history()).rounds
    return [(each.round, each.world_size, *map(str, each.endings)) for each in rounds]


async def stored(url):
    root = handle_of(Job(url, "job")).history_keys.root
    return (await Raw(url)._run(ops.get(Span.under(root)))).by_key()


async def test_it_says_why_each_round_ended_and_outlasts_the_job(url):
    names = "abcdef"
    nodes = [node(url, n, 1, 6, host=n.upper(), last_call=600, straggler_timeout=1) for n in names]
    a, b, _, d, e, _ = nodes
    await join_all(nodes)
    await Job(url, "job").evict("f")
    await join_all(nodes[:5])
    await e.leave()
    await join_all(nodes[:4])
    await d.__aexit__(KeyError, KeyError("\udc80"), None)
    await join_all(nodes[:3])
    await join_all([a, b])
    await join_all([a, b])
    await Raw(url).lapse("jobs/job/members/b")
    await a.join()
    await a.finish()
    await a.leave()
    *rounds, rejoined, died, last = await story(url)
    assert rounds == [
        (1, 6, "'f' on F was evicted"),
        (2, 5, "'e' on E left"),
        (3, 4, "'d' on D raised an error"),
        (4, 3, "'c' on C hung"),
    ]
    assert rejoined[2] in ("'a' on A rejoined", "'b' on B rejoined")
    assert (died, last) == ((6, 2, "'b' on B died"), (7, 1, "the run finished"))
    history = await Job(url, "job").history()
    assert history.failing_hosts == {"D": 1, "C": 1, "B": 1}
    assert history.rounds[3].seconds_lost > 0.9
    assert not any(each.running for each in history.rounds)
    assert await Raw(url).list() == {}


async def test_a_new_coordinator_knows_the_host_of_those_that_died_with_the_last(url):
    hosts = {"a": "127.0.0.2", "b": "127.0.0.2", "c": "127.0.0.3"}
    nodes = [node(url, name, 1, 3, host=host, last_call=600) for name, host in hosts.items()]
    first = await start(nodes[0].join())
    await status_when(url, lambda status: status.coordinator == "a")
    await asyncio.gather(first, join_all(nodes[1:]))
    raw = Raw(url)
    keys = [
        raw.root + b"jobs/job/" + key
        for key in (b"members/a", b"members/b", b"control/coordinator")
    ]
    await raw._run(*map(ops.delete, keys))
    await nodes[2].join()
    assert (await story(url))[0] == (1, 3, "'a' on 127.0.0.2 died", "'b' on 127.0.0.2 died")
    assert (await Job(url, "job").history()).failing_hosts == {"127.0.0.2": 1}


async def test_it_is_kept_for_a_week_after_a_crash_and_goes_on_in_the_next_run(url):
    await form(url, "a")
    raw = Raw(url)
    await raw.lapse("jobs/job/members/a")
    await raw.lapse("jobs/job/control/run")
    (crashed,) = (await Job(url, "job").history()).rounds
    assert (crashed.ended, crashed.running, crashed.endings) == (None, False, ())
    (lease,) = {kv.lease for kv in (await stored(url)).values()}
    left = await raw.call("leases", "LeaseTimeToLive", rpc.LeaseTimeToLiveRequest(ID=lease))
    assert 7 * 86_400 < left.TTL <= 7 * 86_400 + 3600
    await form(url, "bc")
    assert await story(url) == [(1, 1), (1, 2)]


async def test_its_size_is_bounded(url, monkeypatch):
    monkeypatch.setattr(HistoryKeys, "SLOTS", 3)
    (a,), _ = await form(url, "a")
    for _ in range(7):
        await a.join()
    assert [each[0] for each in await story(url)] == [6, 7, 8]
    assert (await story(url))[-1] == (8, 1)
    assert len(await stored(url)) == 8


async def test_reset_deletes_it_and_the_next_run_begins_another(url):
    (a,), _ = await form(url, "a")
    with pytest.raises(RendezvousError, match="is live"):
        await Job(url, "job").reset()
    await a.leave()
    assert await story(url) == [(1, 1, f"'a' on {handle_of(a).config.host} left")]
    await Job(url, "job").reset()
    assert await stored(url) == {}
    await form(url, "b")
    assert await story(url) == [(1, 1)]


async def test_a_damaged_key_hides_no_other_round(url):
    (a,), _ = await form(url, "a")
    await a.join()
    first = next(key for key in await stored(url) if key.endswith(b"000/round"))
    await Raw(url)._run(ops.put(first, b"junk", 0))
    assert await story(url) == [(2, 1)]


async def test_version_1_opens(url):
    """Add to these bytes, and never change them."""
    root = handle_of(Job(url, "job")).history_keys.root
    assert root.endswith(b"/history/v1/job/")
    ending = '{"reason":"died","node_id":"b","host":"h","detail":""}'
    for key, value in {
        "499/round": '{"run":5,"number":1,"began":100.0,"size":2}',
        "499/training": '{"commit":0,"after":0,"seconds_lost":0,"commits_lost":0}',
        "499/end": '{"at":190.0,"endings":[' + ending + "]}",
        "000/round": '{"run":5,"number":2,"began":191.0,"size":1}',
        "000/training": '{"commit":70,"after":TOKEN,"seconds_lost":10,"commits_lost":2}',
        "000/last": '{"at":200.0,"endings":'
        '[{"reason":"finished","node_id":"","host":"","detail":""}]}',
    }.items():
        token = (await stored(url)).get(root + b"499/round")
        value = value.replace("TOKEN", str(token and token.mod_revision))
        await Raw(url)._run(ops.put(root + key.encode(), value.encode(), 0))
    history = await Job(url, "job").history()
    assert [attrs.astuple(each, recurse=False)[2:] for each in history.rounds] == [
        (2, 100, 190, False, 0, (Ending("died", "b", "h"),), 10, 2),
        (1, 191, 200, False, 70, (Ending("finished"),), None, None),
    ]
    assert (history.training_share, history.failing_hosts) == (0.9, {"h": 1})


async def test_a_nodes_text_stays_text_in_a_notebook(url):
    a = node(url, "<b>", host="<u>")
    with contextlib.suppress(ValueError):
        async with a:
            await a.join()
            raise ValueError("<script>$x$")
    await status_when(url, lambda status: status.state == "absent")
    await a.leave()  # Waits for the hasty leave to end.
    page = (await Job(url, "job").history())._repr_html_()
    assert "&lt;script&gt;$x$" in page
    assert not {"<script>", "<b>", "<u>"} & set(re.findall(r"<\w+>", page))


async def test_a_node_that_does_not_listen_for_a_drain_is_not_said_to_drain(url):
    await form(url, "a")
    with pytest.raises(RendezvousError, match=r"cannot be drained.*or evict it"):
        await Job(url, "job").drain("a")
    with pytest.raises(RendezvousError, match="has no node 'b'; its nodes are a"):
        await Job(url, "job").drain("b")


async def test_a_new_coordinator_keeps_the_time_at_which_a_round_began_to_end(url):
    first, second = (node(url, name, 1, 2, last_call=600, straggler_timeout=1) for name in "ab")
    joining = asyncio.create_task(first.join())
    await status_when(url, lambda status: status.coordinator == "a")
    await asyncio.gather(joining, second.join())
    await second.join()  # The coordinator leaves itself out, as a straggler.
    assert (await Job(url, "job").history()).rounds[0].seconds_lost > 0.9
