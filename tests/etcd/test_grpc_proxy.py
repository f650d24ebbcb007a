"""Behind `etcd grpc-proxy`."""

import asyncio
import re
import subprocess

import pytest

from asyncrdzv import EvictedError, Job, JobFinishedError, Store, list_jobs
from asyncrdzv._local.binary import find_etcd
from tests.etcd.auth import as_user, enable_auth
from tests.etcd.grpc_proxy import grpc_proxy
from tests.support import Raw, form, ids, join_all, start, status_when


def checks_renewals():
    printed = subprocess.check_output([find_etcd(), "--version"], text=True)
    minor, patch = map(int, re.search(r"Version: 3\.(\d+)\.(\d+)", printed).groups())
    return patch >= {4: 42, 5: 28, 6: 9}.get(minor, 0)


@pytest.mark.parametrize("login", [False, True], ids=["open", "with a login"])
async def test_a_job_lives_its_whole_life(etcd, tmp_path, login):
    if login and checks_renewals():
        pytest.skip("this etcd wants a token with each renewal, and its proxy passes none on")
    if login:
        await enable_auth(etcd.url)
    with grpc_proxy(etcd, tmp_path) as url:
        url = as_user(url) if login else url
        (a, b, c), members = await form(url, "abc", 1, lease_ttl=3)
        assert await members[0].changed(4) is None
        gathered = await asyncio.gather(*(m.all_gather("ranks", str(m.rank)) for m in members))
        assert gathered == [[b"0", b"1", b"2"]] * 3
        waiting = await start(asyncio.gather(*(m.store.get("large") for m in members)))
        await members[0].store.set("large", b"x" * 3_000_000)
        assert await waiting == [b"x" * 3_000_000] * 3
        assert await members[1].store.add("n", 2) == 2

        await Job(url, "job").evict("c")
        with pytest.raises(EvictedError):
            await c.join()
        await join_all([a, b])
        assert ids((await status_when(url, lambda status: status.round == 2)).nodes) == ["a", "b"]
        async with Store(url, prefix="p") as store:
            await store.queue_push("queue", "item")
            assert await store.queue_pop("queue") == b"item"
        await Job(url, "job").finish()
        for each in (a, b):
            with pytest.raises(JobFinishedError):
                await each.join()
            await each.leave()
        assert await list_jobs(url) == []


async def test_a_lease_that_has_gone_is_reported_as_such(etcd, tmp_path):
    with grpc_proxy(etcd, tmp_path) as url:
        (a,), (membership,) = await form(url, "a", lease_ttl=3)
        await Raw(url).lapse("jobs/job/members/a")
        assert (await membership.changed()).reason == "evicted"
        assert (await a.join()).fencing_token > membership.fencing_token
        await a.leave()
