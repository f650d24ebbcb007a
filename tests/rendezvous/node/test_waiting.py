"""What a node says, and what it costs etcd, when it waits in vain or its peers are lost."""

import asyncio
from datetime import timedelta

import pytest

from asyncrdzv import Job, JoinTimeoutError, Store
from asyncrdzv._rendezvous.coordinator.coordinator import Coordinator
from asyncrdzv._runtime import bridge, handle_of
from asyncrdzv._runtime.time import Deadline
from tests.support import Raw, form, join_all, logged, node, start, status_when, waiting


@pytest.mark.parametrize("huge", [10**400, 1e300, timedelta.max], ids=["int", "float", "timedelta"])
async def test_a_huge_duration_is_a_long_one(url, huge):
    names = "join_timeout", "last_call", "store_timeout", "straggler_timeout", "unreachable_timeout"
    a = node(url, "a", **dict.fromkeys(names, huge))
    membership = await a.join()
    await membership.barrier("b", timeout=huge)
    assert membership.store.timeout == Store(url, prefix="p", timeout=huge).timeout
    assert membership.store.timeout > timedelta(days=30_000)
    await a.finish(linger=huge)
    assert (await Job(url, "job", timeout=huge).status()).state == "finished"


async def test_a_timeout_that_is_too_short_for_any_round_says_so(url, monkeypatch):
    monkeypatch.setattr(Coordinator, "lead", lambda *_: asyncio.Event().wait())
    message = r"has enough nodes \(a\), but their round had not yet formed after 0 s; raise join_t"
    with pytest.raises(JoinTimeoutError, match=message):
        await node(url, "a", join_timeout=0).join()


async def test_only_the_coordinator_lists_all_members_to_explain_a_timeout(url, monkeypatch):
    monkeypatch.setattr("asyncrdzv._rendezvous.node.waiting._MOST_LISTED", 2)
    others = [await start(node(url, name, 9).join()) for name in "abcd"]
    await waiting(url, *"abcd")
    with pytest.raises(JoinTimeoutError, match=r"5 of 9 nodes after 1 s \(a, b and 3 more\)"):
        await node(url, "e", 9, join_timeout=1).join()
    for each in others:
        each.cancel()


@pytest.mark.parametrize("min_nodes", [1, 2], ids=["a round follows", "none can"])
async def test_a_survivor_that_has_rejoined_first_still_logs_the_death(url, min_nodes):
    (a, _), (_, mb) = await form(url, "ab", min_nodes)
    rejoining = await start(a.join())
    assert (await mb.changed()).reason == "rejoined"
    with logged("round 1 of job 'job' is broken: 'b' (rank 1) died") as warning:
        await Raw(url).lapse("jobs/job/members/b")
        await warning
    rejoining.cancel()


async def test_each_of_several_deaths_is_logged_once(url, caplog):
    nodes, members = await form(url, "abc", 1)
    await Raw(url).lapse("jobs/job/members/b")
    await status_when(url, lambda status: status.state == "broken")
    await members[0].changed()
    await nodes[1].leave()  # Or it would log what it hears, too.
    await nodes[2].__aexit__(ValueError, ValueError(), None)
    with logged("'c' (rank 2) died") as last:
        await join_all(nodes[:1])
        await last
    assert caplog.text.count("'c' (rank 2) died") == 1
    assert "'b' (rank 1) died" in caplog.text


async def test_a_node_that_answers_a_challenge_too_late_learns_that_it_is_out(url):
    await form(url, "a")
    joining = await start(node(url, "s", lease_ttl=3600).join())
    await waiting(url, "s")
    raw = Raw(url)
    lease = (await raw.list())["jobs/job/members/s"].lease
    await raw.delete("jobs/job/members/s")
    with logged("'s' has lost its place") as lost:
        await raw.put(f"jobs/job/control/challenge/{lease:x}", b"{}", lease)
        await lost
    await waiting(url, "s")
    joining.cancel()


async def test_a_node_that_has_left_has_no_seniority_in_the_next_run(url):
    (a,), (m,) = await form(url, "a")
    connectivity = handle_of(a)._node.connectivity
    await bridge.call(handle_of(m).connect("b", None, Deadline(60)))
    assert connectivity._seniority == 1
    await a.leave()
    assert connectivity._seniority == 0
