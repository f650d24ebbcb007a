import asyncio
import random
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from threading import current_thread

import pytest

from asyncrdzv import (
    BlockingStore,
    ConfigError,
    QueueEmptyError,
    RendezvousError,
    Store,
    StoreTimeoutError,
)
from tests.support import Raw, start

MIB = 1 << 20


@pytest.fixture
async def store(url):
    async with Store(url, prefix="p") as opened:
        yield opened


def noise(size, seed=0):
    return random.Random(seed).randbytes(size)


async def test_keys_stay_until_clear_and_nothing_else_does(url):
    async with Store(url, prefix="p") as first, Store(url, prefix="p/q") as other:
        await first.set("a/b c", "text")
        await first.queue_push("q", noise(2 * MIB))
        await other.set("k", "v")
    stored = await Raw(url).list("stores/p/values/a")
    assert {key: (kv.value, kv.lease) for key, kv in stored.items()} == {
        "stores/p/values/a/b c#value": (b"raw:text", 0)
    }
    async with Store(url, prefix="p") as second:
        assert await second.get("a/b c") == b"text"
        await second.clear()
    assert list(await Raw(url).list()) == ["stores/p%2Fq/values/k#value"]


async def test_awkward_keys_stay_apart(store):
    keys = ["", "a", "a#", "a#value", "a#value+1", "a%23", "a ", "a/", "a\0", "é🚀", "k" * 8191]
    await store.multi_set([*keys, b"\xff"], [*map(str, range(len(keys))), "raw"])
    assert await store.add("a", 10) == 11
    assert await store.delete_key("a")
    keys.remove("a")
    assert sorted(await store.list_keys()) == sorted([*keys, "\udcff"])
    assert await store.multi_get([*keys[:3], b"\xff"]) == [b"0", b"2", b"3", b"raw"]


@pytest.mark.parametrize("write", ["set", "add", "append", "compare_set", "multi_set"])
async def test_each_kind_of_write_ends_a_wait(store, write):
    waits = [await start(each) for each in (store.get("k"), store.wait(["k"]))]
    assert not (await asyncio.wait(waits, timeout=0.05))[0]
    arguments = {"add": ("k", 7), "compare_set": ("k", "", "7"), "multi_set": (["k"], ["7"])}
    await getattr(store, write)(*arguments.get(write, ("k", "7")))
    assert await asyncio.gather(*waits) == [b"7", None]


async def test_timeouts(store):
    await store.set("there", "v")
    await store.set_timeout(timedelta(0))
    clone = await store.clone()
    await clone.set_timeout(None)
    assert (store.timeout, clone.timeout) == (timedelta(0), None)
    assert await store.get("there") == b"v"
    with pytest.raises(StoreTimeoutError, match="waited 0 s for keys 'a', 'b';"):
        await store.multi_get(["a", "there", "b"])
    with pytest.raises(TimeoutError, match=r"waited 0\.05 s for key 'a'"):
        await clone.wait(["a"], 0.05)


@pytest.mark.slow
async def test_batches_past_etcds_limits(store):
    keys = [f"{index}" + "#" * 8000 * (index < 70) for index in range(500)]
    values = [noise(30_000 if index % 3 else 10, index) for index in range(500)]
    reading = await start(store.multi_get(keys))
    await store.multi_set(keys, values)
    assert await reading == values
    assert (await store.check(keys), await store.check([*keys, "x"])) == (True, False)


async def test_large_values_leave_no_pieces_behind(store, url):
    value = noise(16 * MIB)
    reading = await start(store.get("k"))
    await store.set("k", value)
    assert await reading == value
    assert await store.compare_set("k", value, value[:MIB]) == value[:MIB]
    await store.append("k", b"x")
    assert await store.get("k") == value[:MIB] + b"x"
    await store.queue_push("k", value[: 3 * MIB])
    await store.set("k", "small")
    assert await store.queue_pop("k") == value[: 3 * MIB]
    await store.close()
    assert list(await Raw(url).list()) == ["stores/p/values/k#value"]


async def test_racing_large_values_are_never_mixed(store):
    values = [noise(2 * MIB + 1, seed) for seed in range(3)]

    async def write_and_read(value):
        for _ in range(3):
            await store.set("k", value)
            assert await store.get("k") in values

    await asyncio.gather(*map(write_and_read, values))


async def test_bad_input_loses_nothing(store):
    await store.set("k", "text")
    for error, message, call in [
        (ConfigError, "not an integer", store.add("k", 1)),
        (ConfigError, "64-bit", store.add("n", 2**63)),
        (ConfigError, "16 MiB", store.set("k", bytes(16 * MIB + 1))),
        (ConfigError, "16 MiB", store.append("k", bytes(16 * MIB))),
        (ConfigError, "8,191 bytes", store.multi_set(["k", "é" * 4096], ["a", "b"])),
        (ConfigError, "2 keys and 1 values", store.multi_set(["k", "l"], ["a"])),
        (TypeError, "not int", store.set("k", 5)),
        (TypeError, "list of keys", store.wait("k")),
    ]:
        with pytest.raises(error, match=message):
            await call
    assert (await store.list_keys(), await store.get("k")) == (["k"], b"text")


async def test_a_counter_of_many_amounts_stays_exact_and_small(store, url):
    async def add_all(amounts):
        return [(await store.add("n", amount), amount) for amount in amounts]

    parts = await asyncio.gather(*(add_all(range(first, 401, 8)) for first in range(1, 9)))
    total = 0
    for after, amount in sorted(pair for part in parts for pair in part):
        total += amount
        assert after == total
    assert await store.add("n", -total) == 0
    assert len(await Raw(url).list("stores/p/values/")) <= 9


async def test_contended_appends_swaps_and_pops_each_apply_once(store):
    letters = "abcdefghijkl"
    await asyncio.gather(*(store.append("log", each) for each in letters))
    assert sorted((await store.get("log")).decode()) == list(letters)
    assert len(set(await asyncio.gather(*(store.compare_set("c", "", x) for x in letters)))) == 1
    pops = [await start(store.queue_pop("q")) for _ in letters]
    await asyncio.gather(*(store.queue_push("q", each) for each in letters))
    assert sorted(b"".join(await asyncio.gather(*pops)).decode()) == list(letters)
    with pytest.raises(QueueEmptyError):
        await store.queue_pop("q", block=False)


async def test_a_barrier_holds_until_the_last_caller(store):
    early = [await start(store.barrier("b", 4)) for _ in range(3)]
    assert not (await asyncio.wait(early, timeout=0.1))[0]
    await asyncio.gather(store.barrier("b", 4), *early)
    with pytest.raises(StoreTimeoutError, match="1 of 2 have reached"):
        await store.barrier("other", 2, 0)


async def test_a_writer_whose_lease_lapsed_takes_another(store, url):
    await store.add("n", 1)
    await Raw(url).lapse(next(iter(await Raw(url).list("stores/p/writers/"))))
    assert await store.add("n", 1) == 2


async def test_a_foreign_value_is_named_and_can_be_replaced(store, url):
    await Raw(url).put("stores/p/values/k#value", b"somebody else's")
    for call in (store.get("k"), store.add("k", 1)):
        with pytest.raises(RendezvousError, match=r"values/k#value' in etcd is damaged.* set or"):
            await call
    await store.set("k", "v")
    assert await store.get("k") == b"v"


async def test_a_generator_of_keys_runs_in_the_callers_thread(store):
    await store.multi_set((name for name in "a"), values=(current_thread().name for _ in "a"))
    assert await store.get("a") == current_thread().name.encode()


def test_the_blocking_twin_has_every_method_and_serves_threads(url):
    assert {name for name in vars(Store) if name[0] != "_"} <= set(vars(BlockingStore))
    with BlockingStore(url, prefix="p") as store, ThreadPoolExecutor(8) as pool:
        assert sorted(pool.map(store.add, ["n"] * 40, [1] * 40)) == list(range(1, 41))
        assert store.clone().get("n") == b"40"
