"""An etcd that is full, or holds what we did not write."""

import asyncio

import pytest

from asyncrdzv import Job, RendezvousError
from asyncrdzv._local import custom_etcd
from tests.support import Raw, form, join_all, logged, node, reaches


async def test_a_full_etcd_names_the_remedy_and_ends_no_round():
    async with custom_etcd(flags=lambda _: ["--quota-backend-bytes=2000000"]) as etcd:
        _, (m,) = await form(etcd.url, "a")

        async def fill():
            while True:
                await m.store.set("filler", bytes(500_000))

        for call in (fill(), node(etcd.url, "b").join()):
            with pytest.raises(RendezvousError, match="is full; run etcdctl compact, defrag"):
                await call
        await asyncio.to_thread(etcd.members[0].restart)  # The node then lists its keys again.
        assert await m.changed(1.5) is None


@pytest.mark.parametrize(
    "value", [b"", b"\xff", b"[]", b"{}", b'{"min_nodes":"1"}', b"[" * 100_000]
)
async def test_a_damaged_run_is_named_and_reset_cures_it(url, value):
    await Raw(url).put("jobs/job/control/run", value)
    for call in (node(url, "a").join(), Job(url, "job").status()):
        with pytest.raises(RendezvousError, match=r"control/run' in etcd is damaged.*reset"):
            await call
    await Job(url, "job").reset()
    assert (await node(url, "a").join()).round == 1


async def test_a_newer_format_asks_for_an_upgrade_and_is_left_alone(url):
    await Raw(url).put("jobs/job/control/run", b'{"format":2}')
    with pytest.raises(RendezvousError, match=r"has format 2.*reads format 1; upgrade"):
        await node(url, "a").join()
    assert list(await Raw(url).list()) == ["jobs/job/control/run"]


async def test_a_damaged_roster_gives_nobody_a_rank(url):
    nodes, members = await form(url, "ab")
    await Raw(url).put("jobs/job/control/round", b'{"number":2,"roster":[[1]]}')
    for each, membership in zip(nodes, members, strict=True):
        await reaches(membership, "over")
        with pytest.raises(RendezvousError, match=r"control/round' in etcd is damaged"):
            await each.join()


async def test_foreign_keys_do_not_stop_a_running_job(url):
    nodes, _ = await form(url, "ab")
    with logged("members/stranger' in etcd is damaged") as warning:
        for key in ("members/stranger", "control/stranger", "left/stranger"):
            await Raw(url).put(f"jobs/job/{key}", b"hello")
        await warning
    assert [m.round for m in await join_all(nodes)] == [2, 2]
    for each in nodes:
        await each.leave()
    with pytest.raises(RendezvousError, match="members/stranger' in etcd is damaged"):
        await nodes[0].join()
