import asyncio

import pytest

from asyncrdzv import ConfigError, StaleRoundError, StoreTimeoutError
from tests.support import Raw, form, start


async def test_names_are_reusable_and_leave_no_trail(url):
    _, members = await form(url, "abc")

    async def rank(m):
        for step in range(20):
            assert await m.all_gather("x", f"{step}.{m.rank}") == [
                b"%d.%d" % (step, r) for r in range(3)
            ]
            await m.barrier("x")

    await asyncio.gather(*map(rank, members))
    assert {
        key.split("#")[1][:2] for key in await Raw(url).list("jobs/job/rounds/") if "#" in key
    } == {"19"}
    assert await members[0].store.num_keys() == 0


async def test_a_timeout_names_the_missing_ranks_and_can_be_retried(url):
    _, members = await form(url, "abc")
    with pytest.raises(StoreTimeoutError, match=r"ranks 0 \('a'\), 2 \('c'\) at barrier 'x'"):
        await members[1].barrier("x", timeout=0.05)
    await asyncio.gather(*(m.barrier("x") for m in members))


async def test_a_leaver_only_matters_to_a_barrier_that_misses_it(url):
    (_, _, c), (ma, mb, mc) = await form(url, "abc", 1)
    first = await start(ma.all_gather("x", "a"))
    with pytest.raises(StoreTimeoutError):
        await mc.all_gather("x", "c", timeout=0)
    await c.leave()
    await mb.changed()
    assert await mb.all_gather("x", "b") == await first == [b"a", b"b", b"c"]
    with pytest.raises(StaleRoundError, match=r"rank 2 \('c'\) has left"):
        await ma.barrier("y", timeout=None)


async def test_a_second_leaver_ends_a_wait_in_an_outdated_round(url):
    (_, b, c), (ma, _, mc) = await form(url, "abc", 1)
    with pytest.raises(StoreTimeoutError):
        await mc.barrier("x", timeout=0)
    await c.leave()
    await ma.changed()
    waiter = await start(ma.barrier("x", timeout=None))
    assert not (await asyncio.wait([waiter], timeout=0.1))[0]
    await b.leave()
    with pytest.raises(StaleRoundError, match=r"rank 1 \('b'\) has left"):
        await waiter


async def test_a_death_ends_every_kind_of_wait(url):
    _, (ma, _) = await form(url, "ab", store_timeout=None)
    store = ma.store
    waits = ma.barrier("x"), store.get("k"), store.wait(["k"]), store.queue_pop("q")
    tasks = [await start(each) for each in (*waits, store.barrier("b", 2), store.multi_get(["k"]))]
    await Raw(url).lapse("jobs/job/members/b")
    for task in tasks:
        with pytest.raises(StaleRoundError, match=r"'b' \(rank 1\) died"):
            await task


async def test_the_limit_on_a_gathered_value(url):
    _, (m,) = await form(url, "a")
    assert await m.all_gather("x", bytes(1 << 20)) == [bytes(1 << 20)]
    with pytest.raises(ConfigError, match="1 MiB"):
        await m.all_gather("x", bytes((1 << 20) + 1))


async def test_a_timeout_covers_the_wait_for_an_earlier_call_of_the_same_name(url):
    _, (ma, mb) = await form(url, "ab")
    earlier = await start(ma.all_gather("x", "first", timeout=None))
    with pytest.raises(StoreTimeoutError, match="earlier call of all_gather 'x'"):
        await ma.all_gather("x", "second", timeout=0.05)
    assert await mb.all_gather("x", "b") == await earlier == [b"first", b"b"]
