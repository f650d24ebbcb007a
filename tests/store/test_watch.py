"""Following a key."""

import asyncio

import pytest

from asyncrdzv import BlockingStore, StaleRoundError, Store, StoreTimeoutError
from tests.support import Raw, form, start


async def test_it_waits_for_the_key_and_yields_each_kind_of_new_value(url):
    async with Store(url, prefix="p") as store:
        values = store.watch("k")
        first = await start(anext(values))
        await store.multi_set(["k/other", "kk"], ["x", "y"])
        await store.set("k", "1")
        assert await first == b"1"
        large = b"x" * (3 << 20)
        for write, expected in [
            (lambda: store.add("k", 2), b"3"),
            (lambda: store.add("k", 2), b"5"),
            (lambda: store.set("k", large), large),
            (lambda: store.set("k", ""), b""),
            (lambda: store.set("k", ""), b""),
            (lambda: store.append("k", "a"), b"a"),
        ]:
            following = await start(anext(values))
            await write()
            assert await following == expected
        following = await start(anext(values))
        await store.delete_key("k")
        await store.queue_push("k", "an item")
        await store.set("k", "again")
        assert await following == b"again"
        for number in range(5):
            await store.set("k", str(number))
        assert await anext(values) == b"4"


async def test_only_the_first_value_has_a_timeout_so_it_outlasts_an_outage(etcd, proxy_to):
    proxy = await proxy_to(etcd.url)
    async with (
        Store(etcd.url, prefix="p") as writer,
        Store(proxy.url, prefix="p", timeout=0) as reader,
    ):
        with pytest.raises(StoreTimeoutError, match="'k'"):
            await anext(reader.watch("k"))
        await writer.set("k", "before")
        values = reader.watch("k")
        assert await anext(values) == b"before"
        following = await start(anext(values))
        await reader.check(["k"])
        proxy.hold()
        await writer.set("k", "during")
        await Raw(etcd.url).compact()
        proxy.cut()
        proxy.release()
        assert await following == b"during"


async def test_it_ends_with_its_round(url):
    (_, b), (membership, _) = await form(url, "ab")
    await membership.store.set("k", "v")
    values = membership.store.watch("k")
    assert await anext(values) == b"v"
    following = await start(anext(values))
    await b.__aexit__(ValueError, ValueError(), None)
    with pytest.raises(StaleRoundError):
        await following


async def test_the_blocking_twin(url):
    with BlockingStore(url, prefix="p") as store:
        values = store.watch("k")
        for value in b"a", b"b":
            following = await start(asyncio.to_thread(next, values))
            store.set("k", value)
            assert await following == value
