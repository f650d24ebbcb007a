"""What etcd 3.6 and 3.7 do differently, by their source, played by an interposer on a real etcd."""

import asyncio

import grpc
import pytest
from aetcd import rpc

from asyncrdzv import (
    EtcdConnectionError,
    EvictedError,
    Job,
    JobFinishedError,
    JoinTimeoutError,
    RendezvousError,
    Store,
    StoreTimeoutError,
    list_jobs,
)
from tests.etcd.interposer import Interposer, Refusal
from tests.support import Raw, form, node, reaches


@pytest.fixture
def interposer(url):
    with Interposer(url) as interposer:
        yield interposer


def ranges(request, reply):
    """Each range of a transaction that was reached, with its result."""
    parts = request.success if reply.succeeded else request.failure
    for part, result in zip(parts, reply.responses, strict=True):
        if part.HasField("request_range"):
            yield part.request_range, result.response_range
        elif part.HasField("request_txn"):
            yield from ranges(part.request_txn, result.response_txn)


def editing_ranges(edit):
    def after(method, request, reply):
        if method != "Txn":
            return reply
        reply = rpc.TxnResponse.FromString(reply)
        for asked, found in ranges(rpc.TxnRequest.FromString(request), reply):
            for kv in found.kvs:
                edit(asked, kv)
        return reply.SerializeToString()

    return after


async def test_a_learner_is_passed_over(url, interposer):
    """3.6 changed the code in ErrGRPCNotSupportedForLearner, in api/v3rpc/rpctypes/error.go."""
    refused = []

    def refuse(method, context):
        refused.append(method)
        raise Refusal(
            grpc.StatusCode.FAILED_PRECONDITION, "etcdserver: rpc not supported for learner"
        )

    interposer.before = refuse
    with pytest.raises(EtcdConnectionError, match="not supported for learner"):
        await Job(interposer.url, "job", timeout=0).status()

    refused.clear()
    _, members = await form(interposer.ahead_of(url), "ab")
    await asyncio.gather(*(each.barrier("met") for each in members))
    assert refused


async def test_a_list_of_keys_only_need_not_have_leases(interposer):
    """3.7 serves it from its index: see FastKeysOnly in server/storage/mvcc/kvstore_txn.go."""

    def drop_lease(asked, kv):
        kv.lease = 0 if asked.keys_only else kv.lease

    interposer.after = editing_ranges(drop_lease)
    url = interposer.url
    (a, b, c), (ma, _, mc) = await form(url, "abc", 1)
    await ma.store.set("key", "value")
    assert await ma.store.list_keys() == ["key"]
    assert [job.run_id for job in await list_jobs(url)] == ["job"]
    await Job(url, "job").evict("b")
    with pytest.raises(EvictedError):
        await b.join()
    await Job(url, "job").finish()
    with pytest.raises(JobFinishedError):
        await a.join()
    await Job(url, "job").reset(force=True)
    await reaches(mc, "over")
    with pytest.raises(EvictedError, match="reset"):
        await c.join()
    assert await Raw(url).list() == {}


async def test_a_loop_that_can_never_win_ends_at_its_timeout(url, interposer):
    """Whatever a later etcd changes: here no key is ever the one that was just read."""
    await form(url, "ab")

    def falsify(asked, kv):
        kv.lease, kv.create_revision, kv.mod_revision = kv.lease + 1, 1, 1

    await Store(url, prefix="p").set("key", "value")
    interposer.after = editing_ranges(falsify)
    job = Job(interposer.url, "job", timeout=0.1)
    for call in (job.evict("a"), job.finish(), job.reset(force=True)):
        with pytest.raises(RendezvousError, match=r"gave up .* after 0\.1 s"):
            await call
    with pytest.raises(JoinTimeoutError):
        await node(interposer.url, "a", 2, join_timeout=0.1).join()
    async with Store(interposer.url, prefix="p", timeout=0.1) as store:
        with pytest.raises(StoreTimeoutError):
            await store.append("key", "more")


async def test_a_read_whose_history_is_always_gone_ends_at_its_timeout(url, interposer):
    keys = [str(number) for number in range(200)]
    await Store(url, prefix="p").multi_set([*keys, "large"], [*keys, bytes(1_100_000)])
    await Store(url, prefix="p").queue_push("queue", bytes(1_100_000))

    def compact_first(method, request, reply):
        if method == "Txn":
            asked = [each.request_range for each in rpc.TxnRequest.FromString(request).success]
            if any(each.revision for each in asked):
                raise Refusal(grpc.StatusCode.OUT_OF_RANGE, "required revision has been compacted")
        return reply

    interposer.after = compact_first
    async with Store(interposer.url, prefix="p", timeout=0.1) as store:
        for call in (
            *(store.multi_get(keys), store.get("large")),
            *(store.append("large", "x"), store.queue_pop("queue")),
        ):
            with pytest.raises(StoreTimeoutError):
                await call
