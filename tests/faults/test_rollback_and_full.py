"""Nodes on an etcd that is restored from a snapshot, or full."""

import asyncio
import contextlib
import shutil

import pytest
from aetcd import rpc

from asyncrdzv import RendezvousError
from asyncrdzv._etcd import FullError
from asyncrdzv._etcd.link import Link
from asyncrdzv._local import custom_etcd
from asyncrdzv._runtime import handle_of
from tests.support import Raw, form, join_all, logged, reaches, start

#: Restored leases must not have to lapse first.
FOR_EVER = {"lease_ttl": 3600}


@pytest.mark.parametrize(
    "since", ["a store's write", "a rejoin", "two rounds", "a new registration", "other writers"]
)
async def test_nodes_regroup_on_a_restored_snapshot(tmp_path, proxy_to, since):
    async with custom_etcd(data_dir=tmp_path / "data") as etcd:
        proxy, (server,) = await proxy_to(etcd.url), etcd.members
        nodes, members = await form(proxy.url, "abc", **FOR_EVER)
        await members[0].store.set("k", "old")
        server.pause()
        shutil.copytree(tmp_path / "data", tmp_path / "snapshot")
        server.resume()
        joining = {}
        if since == "a store's write":
            await members[0].store.set("k", "lost")
        elif since == "a rejoin":
            joining[0] = await start(nodes[0].join())
            await members[1].changed()
        elif since == "a new registration":
            await nodes[2].leave()
            members = await join_all(nodes)
        else:
            await join_all(nodes)
            members = await join_all(nodes)
        proxy.refusing = True
        server.kill()
        shutil.rmtree(tmp_path / "data")
        (tmp_path / "snapshot").rename(tmp_path / "data")
        await asyncio.to_thread(server.restart)
        for _ in range(50 if since == "other writers" else 0):  # The revision passes its old value.
            await Raw(etcd.url).put("other", b"")
        proxy.refusing = False
        for each in members:
            await reaches(each, "over")
        new = await asyncio.gather(*(joining.get(i) or each.join() for i, each in enumerate(nodes)))
        assert sorted((m.round, m.rank) for m in new) == [(1, 0), (1, 1), (1, 2)]
        assert await new[0].store.num_keys() == 0


async def fill(raw):
    with contextlib.suppress(FullError):
        while True:
            await raw.put("filler", bytes(500_000))


async def make_room(raw):
    """The remedy that the error names."""
    deleted = await raw.call("kv", "DeleteRange", rpc.DeleteRangeRequest(key=raw.root + b"filler"))
    await raw.call(
        "kv", "Compact", rpc.CompactionRequest(revision=deleted.header.revision, physical=True)
    )
    await raw.call("maintenance", "Defragment", rpc.DefragmentRequest())
    listed = await raw.call("maintenance", "Alarm", rpc.AlarmRequest(action=rpc.AlarmRequest.GET))
    for each in listed.alarms:
        disarm = rpc.AlarmRequest(
            action=rpc.AlarmRequest.DEACTIVATE, memberID=each.memberID, alarm=each.alarm
        )
        await raw.call("maintenance", "Alarm", disarm)


@pytest.fixture
async def small_etcd(monkeypatch):
    monkeypatch.setattr(
        Link,
        "maintenance",
        property(lambda link: rpc.MaintenanceStub(link._channel)),
        raising=False,
    )
    async with custom_etcd(flags=lambda _: ["--quota-backend-bytes=2000000"]) as etcd:
        yield etcd


@pytest.mark.parametrize("dead", "ab")
async def test_a_survivor_waits_for_the_remedy_when_etcd_is_full(small_etcd, dead):
    raw = Raw(small_etcd.url)
    nodes, members = await form(small_etcd.url, "ab", 1, **FOR_EVER)
    await fill(raw)
    lease = handle_of(members[0]).roster["ab".index(dead)].registration
    await raw.call("leases", "LeaseRevoke", rpc.LeaseRevokeRequest(ID=lease))
    with logged("waits, for at most join_timeout: etcd at") as error:
        rejoining = await start(nodes[dead == "a"].join())
        assert "run etcdctl compact, defrag and alarm disarm" in await error
    await make_room(raw)
    assert ((await rejoining).round, (await rejoining).world_size) == (2, 1)


async def test_that_wait_ends_at_join_timeout(small_etcd):
    (a,), _ = await form(small_etcd.url, "a", join_timeout=2)
    await fill(Raw(small_etcd.url))
    with pytest.raises(RendezvousError, match="is full"):
        await a.join()
