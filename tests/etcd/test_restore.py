"""etcd goes back to an earlier state, as after a restore from a snapshot. Revisions go back too."""

import asyncio
import contextlib
import shutil

import pytest

from asyncrdzv import Job, Store
from asyncrdzv._local import custom_etcd
from tests.etcd.auth import as_user, enable_auth
from tests.etcd.grpc_proxy import grpc_proxy
from tests.support import Raw, form, ids, logged, start, watchers
from tests.torch.zygote import eventually


class Backup:
    def __init__(self, etcd, folder):
        self.etcd, self._member = etcd, etcd.members[0]
        self._data, self._copy = folder / "member0", folder / "copy"

    async def take(self):
        self._member.kill()
        shutil.copytree(self._data, self._copy)
        await asyncio.to_thread(self._member.restart)

    async def restore(self):
        self._member.kill()
        shutil.rmtree(self._data)
        self._copy.rename(self._data)
        await asyncio.to_thread(self._member.restart)


@pytest.fixture
async def backup(tmp_path):
    async with custom_etcd(data_dir=tmp_path, flags=lambda _: ["--bcrypt-cost=4"]) as etcd:
        yield Backup(etcd, tmp_path)


async def advance(url, revisions):
    for _ in range(revisions):
        await Raw(url).put("tick", b"")


@pytest.mark.parametrize("later_writes", [0, 80], ids=["still behind", "ahead again"])
async def test_events_begin_again_with_a_snapshot(backup, proxy_to, later_writes):
    url, proxy = backup.etcd.url, await proxy_to(backup.etcd.url)
    await backup.take()
    await advance(url, 30)
    async with contextlib.aclosing(Job(proxy.url, "job").events()) as events:
        assert (await anext(events)).kind == "snapshot"
        (a,), _ = await form(url, "a")
        while (last := await anext(events)).kind != "round":
            pass
        proxy.refusing = True
        proxy.cut()
        await a.leave()
        await backup.restore()
        await advance(url, later_writes)
        proxy.refusing = False

        again = await anext(events)
        assert (again.kind, again.status.state) == ("snapshot", "absent")
        assert (again.revision > last.revision) == bool(later_writes)
        (b,), _ = await form(url, "b")
        while (event := await anext(events)).kind != "round":
            assert event.kind != "snapshot"
        assert ids(event.status.nodes) == ["b"]
        await b.leave()


@pytest.mark.slow_except("directly", "behind a proxy")
@pytest.mark.parametrize("way", ["directly", "with a login", "behind a proxy"])
async def test_a_store_waits_and_writes_on(backup, tmp_path, way):
    with contextlib.ExitStack() as stack:
        url = backup.etcd.url
        if way == "with a login":
            await enable_auth(url)
            url = as_user(url)
        elif way == "behind a proxy":
            url = stack.enter_context(grpc_proxy(backup.etcd, tmp_path / "proxy"))
        # No timeout, since a wait looks once more at its end and would find its key then.
        async with Store(url, prefix="p", timeout=None) as store:
            await store.add("count", 1)
            await backup.take()
            for _ in range(40):
                await store.add("count", 1)
            # A token from now on names an entry of etcd's log that the backup does not have.
            Raw(url).connection._login.forget(Raw(url).connection._login.metadata)
            waits = store.get("key"), store.wait(["key"]), store.queue_pop("queue")
            waiting = await start(asyncio.gather(*waits))
            # A proxy merges the two watches of "key", and has two of its own.
            expected = 4 if way == "behind a proxy" else 3
            await asyncio.to_thread(eventually, lambda: watchers(backup.etcd) >= expected)

            with logged("it was restored or wiped") as warning:
                await backup.restore()
                assert await store.add("count", 1) == 2
                await warning
            await store.set("key", "value")
            await store.queue_push("queue", "item")
            assert await waiting == [b"value", None, b"item"]


async def test_an_update_that_read_before_the_restore_does_not_undo_a_write_after_it(
    backup, proxy_to
):
    url, proxy = backup.etcd.url, await proxy_to(backup.etcd.url)
    async with Store(url, prefix="p") as other, Store(proxy.url, prefix="p") as store:
        await store.set("unrelated", "so that its marker is in the backup")
        await other.set("key", "old")
        await backup.take()
        await advance(url, 30)
        proxy.hold_from(b"old+mine")
        appending = await start(store.append("key", "+mine"))
        await proxy.holds(b"old+mine")
        proxy.refusing = True
        proxy.cut()
        await backup.restore()
        await other.set("key", "new")
        proxy.refusing = False
        await appending
        assert await other.get("key") == b"new+mine"
