"""How a run ends, how its id is used again, and what it leaves in etcd."""

import asyncio

import pytest

from asyncrdzv import Job, JobFinishedError, JoinTimeoutError, StaleRoundError, list_jobs
from tests.support import Raw, form, join_all, node, start, status_when, waiting


async def test_finish_releases_spares_and_leaves_members_their_store(url):
    (a, b), (ma, mb) = await form(url, "ab")
    s = node(url, "s", 2)
    spare = await start(s.join())
    await waiting(url, "s")
    await a.finish()
    await b.finish()
    assert (await mb.changed()).reason == "finished"
    for joining in (spare, s.join(), a.join(), b.join(), a.join()):
        with pytest.raises(JobFinishedError):
            await joining
    assert (
        await asyncio.gather(ma.all_gather("x", "a"), mb.all_gather("x", "b")) == [[b"a", b"b"]] * 2
    )
    await a.leave()
    await b.leave()
    assert await Raw(url).list() == {}
    with pytest.raises(JobFinishedError):
        await s.join()


async def test_a_late_node_waits_unregistered_and_starts_a_new_run(url):
    (a,), (old,) = await form(url, "a")
    await a.finish()
    with pytest.raises(JoinTimeoutError, match=r"nodes have not left \(a\)"):
        await node(url, "impatient", join_timeout=0.2).join()
    late = await start(node(url, "late", 1, 2).join())
    assert not (await asyncio.wait([late], timeout=0.2))[0]
    assert (await Job(url, "job").status()).spares == ()
    await a.leave()
    new = await late
    assert (new.round, new.fencing_token > old.fencing_token) == (1, True)


async def test_the_same_node_id_replaces_a_finished_holder(url):
    (a,), _ = await form(url, "a")
    await a.finish()
    assert (await node(url, "a").join()).round == 1


async def test_linger_turns_nodes_away_until_it_passes(url):
    (a,), _ = await form(url, "a")
    await a.finish(linger=600)
    await a.leave()
    b = node(url, "b")
    with pytest.raises(JobFinishedError):
        await b.join()
    assert (await Job(url, "job").status()).state == "finished"
    await Raw(url).lapse("jobs/job/linger")
    assert (await b.join()).round == 1


async def test_only_a_node_in_the_job_can_finish_it(url):
    (a, _), (_, mb) = await form(url, "ab")
    await Raw(url).lapse("jobs/job/members/a")
    for outsider in (a, node(url, "x", 2)):
        with pytest.raises(StaleRoundError, match="cannot finish"):
            await outsider.finish()
    assert (await mb.changed()).reason == "died"


async def test_a_run_id_starts_afresh_after_a_crash(url):
    (a, b), _ = await form(url, "ab")
    old, _ = await join_all([a, b])
    await old.store.set("k", "v")
    for name in "ab":
        await Raw(url).lapse(f"jobs/job/members/{name}")
    assert (await Job(url, "job").status()).state == "abandoned"
    new = await node(url, "c").join()
    assert (new.round, await new.store.num_keys()) == (1, 0)
    assert new.fencing_token > old.fencing_token


async def test_when_the_run_itself_lapses_its_nodes_start_another(url):
    nodes, (old, _) = await form(url, "ab")
    await Raw(url).lapse("jobs/job/control/run")
    assert (await old.changed()).reason == "evicted"
    new, _ = await join_all(nodes)
    assert (new.round, new.fencing_token > old.fencing_token) == (1, True)


async def test_old_rounds_are_deleted_and_every_key_has_a_lease(url):
    nodes, members = await form(url, "ab")
    for _ in range(3):
        await members[0].store.set("big", b"x" * 2_000_000)
        await members[0].store.queue_push("q", "item")
        await asyncio.gather(*(m.barrier("b") for m in members))
        assert all(kv.lease for kv in (await Raw(url).list()).values())
        members = await join_all(nodes)
        assert await Raw(url).list("jobs/job/rounds/") == {}


async def test_ids_stay_text_and_apart(url):
    run_ids = ["a", "ab", "a/", "a/members", "a%2F", "A", "my job", "模型 🚀", "..", "a\n#"]
    nodes = [node(url, f"{each}/é", run_id=each) for each in run_ids]
    members = await join_all(nodes)
    assert [job.run_id for job in await list_jobs(url)] == sorted(run_ids)
    assert "jobs/模型 🚀/members/模型 🚀%2Fé" in await Raw(url).list()
    await nodes[0].leave()
    await status_when(url, lambda status: status.state == "absent", "a")
    for run_id, membership in zip(run_ids[1:], members[1:], strict=True):
        assert await membership.store.add("n", 1) == 1
        assert (await membership.nodes())[0].node_id == f"{run_id}/é"
