"""`async_group`, and `process_group` in `async with`."""

import asyncio
import signal
import threading

import pytest
import torch
import torch.distributed as dist

from asyncrdzv import ConfigError, Job, Rendezvous, StaleRoundError
from asyncrdzv._rendezvous import RoundHandle
from asyncrdzv._rendezvous.reach import Route
from asyncrdzv.torch import async_group, process_group
from asyncrdzv.torch._c10d import async_group as module
from asyncrdzv.torch._c10d import gloo_thread
from tests.support import form, node, start
from tests.torch.nodes import LONG, die, starter, total


async def on_each(memberships, work, **options):
    """Runs `work(group)` for each rank, all on this one event loop. Errors are results."""

    async def rank(membership):
        async with async_group(membership, **options) as group:
            return await work(group)

    return await asyncio.gather(*map(rank, memberships), return_exceptions=True)


def tensors_of(rank):
    return [
        torch.nn.Parameter(torch.full((2, 3), rank + 0.5)),
        torch.tensor(rank == 1),
        torch.full((3, 5), rank, dtype=torch.bfloat16).t(),
        torch.empty(0),
        torch.tensor([rank + 1j]),
        torch.arange(8)[::2] * rank,
    ]


async def test_several_groups_of_several_jobs_share_one_loop(url):
    async def work(group):
        summed, received = torch.full((2, 2), group.rank + 1.0).t(), tensors_of(group.rank)
        _, _, gathered = await asyncio.gather(
            group.all_reduce(summed),
            group.broadcast(iter(received), src=1),
            group.all_gather(torch.tensor(group.rank)),
        )
        await group.broadcast([], 0)
        await group.barrier()
        assert all(map(torch.equal, received, tensors_of(1)))
        return summed.unique().item(), [each.item() for each in gathered]

    (_, three), (_, two) = await form(url, "abc"), await form(url, "ab", run_id="other")
    results = await asyncio.gather(on_each(three, work), on_each(three, work), on_each(two, work))
    assert results == [[(6, [0, 1, 2])] * 3] * 2 + [[(3, [0, 1])] * 2]
    assert not dist.is_initialized()


async def test_it_uses_the_interface_that_reaches_the_peers_and_waits_for_a_late_one(
    url, monkeypatch
):
    async def connect(*_):
        return Route("lo")

    async def work(group):
        await asyncio.sleep(2.5 * group.rank)  # Longer than gloo had to connect.
        return await group.all_gather(torch.tensor(group.rank))

    _, memberships = await form(url, "ab")
    monkeypatch.delenv("GLOO_SOCKET_IFNAME", raising=False)
    monkeypatch.setattr(RoundHandle, "connect", connect)
    assert await on_each(memberships, work) == [[0, 1]] * 2


async def test_mistakes_are_errors_on_every_rank_and_change_no_tensor(url):
    _, memberships = await form(url, "ab")
    tensors = [torch.ones(2), torch.ones(2000)]
    for work, message in [
        (lambda group: group.all_reduce(tensors[group.rank]), "other shapes"),
        (lambda group: group.broadcast(tensors[0], group.rank), "another call"),
        (lambda group: group.broadcast(tensors[0], 2), "src must be a rank from 0 to 1"),
        (lambda group: group.broadcast({"weight": tensors[0]}, 0), "give its values"),
    ]:
        for error in await on_each(memberships, work):
            assert isinstance(error, ConfigError), error
            assert message in str(error)
    assert all(each.eq(1).all() for each in tensors)
    with pytest.raises(ConfigError, match="only the backend 'gloo'"):
        async_group(memberships[0], "mpi")


async def test_a_cancelled_or_timed_out_call_closes_the_group_and_writes_nothing(url, monkeypatch):
    _, memberships = await form(url, "ab")
    tensor, gave_up = torch.ones(4), asyncio.Event()

    async def work(group, give_up):
        if group.rank == 0:
            await give_up(group.all_reduce(tensor))
            gave_up.set()
            with pytest.raises(StaleRoundError, match="closed"):
                await group.barrier()
        else:
            await gave_up.wait()
            gave_up.clear()
            with pytest.raises(StaleRoundError):
                await group.all_reduce(torch.ones(4))

    async def cancel(call):
        (task := await start(call)).cancel()
        await asyncio.wait([task])

    async def time_out(call):
        with pytest.raises(StaleRoundError, match="Timed out"):
            await call

    assert await on_each(memberships, lambda g: work(g, cancel), timeout=LONG) == [None] * 2
    assert await on_each(memberships, lambda g: work(g, time_out), timeout=2) == [None] * 2
    # The peer may come before the thread that closes the connections does.
    monkeypatch.setattr(gloo_thread, "close_gloo", lambda group: None)
    assert await on_each(memberships, lambda g: work(g, cancel), timeout=LONG) == [None] * 2
    for thread in threading.enumerate():
        if thread.name == "asyncrdzv-gloo":
            await asyncio.to_thread(thread.join)
    assert (tensor.tolist(), gloo_thread._running) == ([1] * 4, set())


def faulty_peer(pipe, url, fault):
    """Rank 1. It dies halfway into a broadcast, or waits to be frozen."""

    async def main():
        settings = {"run_id": "job", "node_id": "b", "min_nodes": 1, "max_nodes": 2}
        membership = await Rendezvous(url, last_call=600, lease_ttl=LONG, **settings).join()
        async with async_group(membership, timeout=LONG) as group:
            if fault == "frozen":
                pipe.send("connected")
                await asyncio.sleep(LONG)

            def receive_and_die(gloo):
                tensor = torch.zeros(64 << 20, dtype=torch.uint8)
                module._check_all_agree(gloo, "broadcast from 0", [tensor])
                work = gloo.broadcast([tensor], dist.BroadcastOptions())
                while not (tensor[0] or work.is_completed()):
                    pass
                die()

            group._thread.submit(receive_and_die).result()

    asyncio.run(main())


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["frozen", "killed"])
async def test_a_broken_round_ends_a_large_broadcast_at_once(url, fault):
    a = node(url, "a", 1, 2, last_call=600)
    with starter() as start_node:
        peer = start_node(faulty_peer, url, fault)
        async with async_group(await a.join(), timeout=10 * LONG) as group:
            if fault == "frozen":
                await asyncio.to_thread(peer.recv)
                peer.signal(signal.SIGSTOP)
            call = await start(group.broadcast(torch.ones(64 << 20, dtype=torch.uint8), 0))
            if fault == "frozen":
                await Job(url, "job").evict("b")
            with pytest.raises(StaleRoundError):
                await call
        async with async_group(await a.join()) as group:
            assert await group.all_gather(torch.tensor(7)) == [7]


def with_both_kinds(pipe, url, name):
    async def main():
        async with Rendezvous(url, run_id="job", node_id=name, min_nodes=2) as rendezvous:
            membership = await rendezvous.join()
            if name == "a":  # The other rank is not there yet, and the loop still runs.
                entering = await start(process_group(membership).__aenter__())
                await asyncio.sleep(0.1)
                entering.cancel()
                await asyncio.wait([entering])
                assert not dist.is_initialized()
            await membership.barrier("cancelled")
            membership = await rendezvous.join()
            async with process_group(membership) as default, async_group(membership) as group:
                tensor = torch.tensor(2.0)
                await group.all_reduce(tensor)
                sums = total(1, default), tensor.item()
            assert not dist.is_initialized()
            with pytest.raises(StaleRoundError):  # noqa: PT012
                async with process_group(membership, timeout=LONG):
                    await membership.barrier("inside")
                    if name == "b":
                        pipe.send(sums)
                        die()
                    await asyncio.to_thread(total, 1)
            assert not dist.is_initialized()
        return sums

    return asyncio.run(main())


def test_process_group_works_in_async_with_beside_an_async_group(url):
    with starter() as start_node:
        nodes = [start_node(with_both_kinds, url, name) for name in "ab"]
        assert [each.recv() for each in nodes] == [(2, 4)] * 2
