"""One etcd, behind a proxy that loses, delays and cuts."""

import asyncio

import pytest

from asyncrdzv import EtcdConnectionError, Job, OutcomeUnknownError, StaleRoundError, Store
from asyncrdzv._etcd import connect, parse_url
from tests.support import (
    Raw,
    form,
    ids,
    join_all,
    logged,
    nobody_listening,
    node,
    reaches,
    start,
    status_when,
)

WRITES = {
    "add": (("once", 5), 6),
    "append": (("once", "5"), None),
    "compare_set": (("once", "1", "2"), b"2"),
    "delete_key": (("once",), True),
    "queue_push": (("once", "third"), None),
    "queue_pop": (("once",), b"first"),
}


async def contents(store):
    items = [await store.queue_pop("once") for _ in range(await store.queue_len("once"))]
    return await store.check(["once"]) and await store.get("once"), items


@pytest.mark.parametrize("method", WRITES)
async def test_a_write_whose_reply_is_lost_applies_once(url, proxy_to, method):
    proxy = await proxy_to(url)
    arguments, result = WRITES[method]
    disturbed, reference = Store(proxy.url, prefix="p"), Store(url, prefix="reference")
    for store in (disturbed, reference):
        await store.set("once", "1")
        await store.queue_push("once", "first")
        await store.queue_push("once", "second")
    proxy.lose_reply_to(b"applied")
    writing = await start(getattr(disturbed, method)(*arguments))
    await proxy.holds_a_reply()
    proxy.cut()
    assert await writing == await getattr(reference, method)(*arguments) == result
    assert await contents(disturbed) == await contents(reference)


async def test_a_repeated_add_returns_the_total_of_its_own_moment(url, proxy_to):
    proxy = await proxy_to(url)
    proxy.lose_reply_to(b"applied")
    adding = await start(Store(proxy.url, prefix="p").add("n", 1))
    await proxy.holds_a_reply()
    assert await Store(url, prefix="p").add("n", 10) == 11
    proxy.cut()
    assert await adding == 1


@pytest.mark.parametrize("trouble", ["compaction", "outage", "lapse"])
async def test_a_lost_reply_that_cannot_be_recovered_is_owned_up_to(etcd, proxy_to, trouble):
    proxy, raw = await proxy_to(etcd.url), Raw(etcd.url)
    store = Store(proxy.url, prefix="p")
    await store.add("n", 1)
    await store.set_timeout(1 if trouble == "outage" else None)
    proxy.lose_reply_to(b"applied")
    adding = await start(store.add("n", 1))
    await proxy.holds_a_reply()
    proxy.refusing = trouble == "outage"
    if trouble == "compaction":
        await raw.compact()
    elif trouble == "lapse":
        await raw.lapse(next(iter(await raw.list("stores/p/writers/"))))
    proxy.cut()
    with pytest.raises(OutcomeUnknownError):
        await adding
    assert await Store(etcd.url, prefix="p").get("n") == b"2"


async def strand_a_write(proxy):
    """A store, its `set` whose first try is stuck in the proxy, and what delivers that try."""
    store = Store(proxy.url, prefix="p")
    await store.set("k", "first")
    proxy.hold()
    writing = await start(store.set("k", "second"))
    await proxy.holds(b"second")
    return store, writing, proxy.abandon()


async def test_a_write_that_arrives_late_does_not_undo_a_later_one(url, proxy_to):
    store, writing, deliver_late = await strand_a_write(await proxy_to(url))
    await writing
    await store.set("k", "third")
    await deliver_late()
    assert await store.get("k") == b"third"


async def test_a_cancelled_write_does_not_undo_the_next(url, proxy_to):
    store, cancelled, deliver_late = await strand_a_write(await proxy_to(url))
    cancelled.cancel()
    await asyncio.wait([cancelled])
    await store.set("k", "next")
    await deliver_late()
    assert await store.get("k") == b"next"


async def test_a_write_applies_once_after_a_cancelled_one_that_has_landed(url, proxy_to):
    proxy = await proxy_to(url)
    store = Store(proxy.url, prefix="p")
    await store.add("n", 1)
    proxy.lose_reply_to(b"applied")
    cancelled = await start(store.add("n", 10))
    await proxy.holds_a_reply()
    cancelled.cancel()
    await asyncio.wait([cancelled])
    proxy.cut()
    assert await store.check(["n"])  # Reconnects, so that the next write has no doubts.
    assert await store.add("n", 100) == 111


async def test_a_barrier_that_has_counted_does_not_claim_to_have_written_nothing(url, proxy_to):
    proxy = await proxy_to(url)
    waiter = await start(Store(proxy.url, prefix="p").barrier("b", 2, timeout=3))
    await Store(url, prefix="p").wait(["b"])
    proxy.refusing = True
    proxy.cut()
    with pytest.raises(OutcomeUnknownError):
        await waiter


async def test_a_deposed_coordinators_commit_is_refused(url, proxy_to):
    proxy = await proxy_to(url)
    deposed = await start(node(proxy.url, "a", 2, lifeline=False).join())
    await status_when(url, lambda status: status.coordinator == "a")
    proxy.hold_from(b'"roster"')
    b = await start(node(url, "b", 2).join())
    await proxy.holds(b'"roster"')
    proxy.refusing = True
    deliver_late = proxy.abandon()
    await Raw(url).lapse("jobs/job/members/a")
    c = await node(url, "c", 2).join()
    await b
    await deliver_late()
    status = await Job(url, "job").status()
    assert (status.fencing_token, ids(status.nodes)) == (c.fencing_token, ["b", "c"])
    deposed.cancel()


async def test_a_node_that_is_cut_off_cannot_write_once_it_is_out(url, proxy_to):
    proxy = await proxy_to(url)
    a, b = node(proxy.url, "a", 1, 2, last_call=600), node(url, "b", 1, 2, last_call=600)
    ma, mb = await join_all([a, b])
    proxy.hold()
    writing = await start(ma.store.set("k", "zombie"))
    await proxy.holds(b"zombie")
    await Raw(url).lapse("jobs/job/members/a")
    await mb.changed()
    assert ma.state == "current"
    await proxy.abandon()()
    with pytest.raises(StaleRoundError):
        await writing
    assert not await mb.store.check(["k"])
    rejoining = await start(a.join())
    await status_when(url, lambda status: status.spares)
    assert ((await b.join()).rank, (await rejoining).rank) == (0, 1)


@pytest.mark.parametrize("text", [b'"gave_up":0', b'"roster"'], ids=["registration", "commit"])
async def test_a_round_forms_although_a_reply_is_lost(url, proxy_to, text):
    proxy = await proxy_to(url)
    proxy.lose_reply_to(text)
    joining = await start(node(proxy.url, "a").join())
    await status_when(url, lambda status: status.spares or status.round)
    await proxy.holds_a_reply()
    proxy.cut()
    assert (await joining).round == 1


async def test_a_watch_catches_up_across_a_compaction(etcd, proxy_to):
    proxy = await proxy_to(etcd.url)
    a, b = node(proxy.url, "a", 2), node(etcd.url, "b", 2)
    ma, mb = await join_all([a, b])
    waiter = await start(ma.store.get("k"))
    proxy.refusing = True
    proxy.cut()
    await mb.store.set("k", "v")
    await b.leave()
    await Raw(etcd.url).compact()
    proxy.refusing = False
    assert (await waiter, (await ma.changed()).reason) == (b"v", "left")


@pytest.mark.slow
async def test_a_connection_that_goes_silent_is_replaced_before_the_lease_lapses(url, proxy_to):
    proxy = await proxy_to(url)
    (a, _), (ma, mb) = await form(proxy.url, "ab", lease_ttl=6)
    with logged("connected to etcd at") as reconnected:
        proxy.hold()
        await reconnected
    assert await ma.changed(5) is None
    await a.leave()
    await reaches(mb, "outdated")


async def test_with_nobody_listening_a_warning_comes_first_and_then_the_error():
    with nobody_listening() as address:
        with logged(f"cannot reach etcd at {address} (Connection refused)") as warning:
            joining = await start(node(address, "a", join_timeout=None).join())
            await warning
            joining.cancel()
        for call in (
            node(address, "a", join_timeout=0.3).join(),
            Store(address, prefix="p", timeout=0.3).set("k", "v"),
            Store(address, prefix="p", timeout=0.3).get("k"),
            Job(address, "job", timeout=0.3).status(),
            anext(Job(address, "job", timeout=0.3).events()),
        ):
            with pytest.raises(
                EtcdConnectionError, match=f"no answer from etcd at {address} in 0.3 s"
            ):
                await call


async def test_a_dead_endpoint_in_the_list_is_passed_over(shared_etcd):
    live = shared_etcd.url.replace("etcd://127.0.0.1", "localhost")
    with nobody_listening() as one, nobody_listening() as two:
        url = f"{one}, {two}, {live}"
        for _ in range(3):
            assert (await Job(url, "none", timeout=0).status()).state == "absent"
        assert str(connect(parse_url(url).cluster)._link.endpoint) == live
