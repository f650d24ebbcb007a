import asyncio
import signal
import sys
import threading
import weakref

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

from asyncrdzv import ConfigError, Rendezvous, StaleRoundError
from asyncrdzv.torch import process_group
from tests.torch.nodes import LONG, die, job, starter, total


@pytest.fixture
def start():
    with starter() as start:
        yield start


def use_the_group_twice(pipe, url):
    async def main():
        async with Rendezvous(url, run_id="job", min_nodes=3) as rendezvous:
            membership = await rendezvous.join()
            rank, hook = membership.rank, sys.excepthook
            with process_group(membership, " GLOO ") as group:
                assert (group.rank(), group.size()) == (rank, 3)
                pair = dist.new_group([0, 2])
                sums = [total(rank + 1), total(rank + 1, pair) if rank != 1 else None]
            assert not dist.is_initialized()
            assert sys.excepthook is hook
            with process_group(membership):
                model = DistributedDataParallel(torch.nn.Linear(1, 1))
                model(torch.tensor([float(rank)])).backward()
                return rank, sums, model.module.weight.grad.item()

    return asyncio.run(main())


def test_collectives_subgroups_and_ddp_twice_in_one_round(start, url):
    nodes = [start(use_the_group_twice, url) for _ in range(3)]
    assert sorted(node.recv() for node in nodes) == [
        (0, [6, 4], 1),
        (1, [6, None], 1),
        (2, [6, 4], 1),
    ]


def drop_ddp_while_gloo_needs_the_gil(pipe, url):
    busy, done = threading.Event(), threading.Event()

    def on_gloos_thread(_):
        busy.set()
        done.wait()

    with job(url, 2) as rendezvous:
        membership = rendezvous.join()
        with process_group(membership):
            group = weakref.ref(dist.group.WORLD)
            model = DistributedDataParallel(torch.nn.Linear(1, 1))
            if membership.rank == 0:
                work = dist.all_reduce(torch.ones(()), async_op=True)
                work.get_future().add_done_callback(on_gloos_thread)
            membership.barrier("the callback is there")
            busy.wait() if membership.rank == 0 else total(1)
            membership.barrier("both have the sum")
        del model
        done.set()
        with process_group(membership):
            return group() is None


def test_a_ddp_object_that_outlives_its_group_can_be_dropped_at_once(start, url):
    nodes = [start(drop_ddp_while_gloo_needs_the_gil, url) for _ in range(2)]
    assert [node.recv() for node in nodes] == [True, True]


def see_whether_all_have_started(pipe, url):
    with job(url, 2) as rendezvous:
        membership = rendezvous.join()
        store, init = membership.store, dist.init_process_group

        def slow_init(*args, **kwargs):
            init(*args, **kwargs)
            store.set_timeout(0.5)
            with pytest.raises(TimeoutError):
                store.get("rank 0 is in the block")
            store.set_timeout(LONG)
            store.set("rank 1 has started", "")

        if membership.rank == 1:
            dist.init_process_group = slow_init
        with process_group(membership):
            started = store.check(["rank 1 has started"])
            store.set(f"rank {membership.rank} is in the block", "")
        membership.barrier("done")
        return started


def test_no_rank_can_end_the_group_while_another_still_connects(start, url):
    nodes = [start(see_whether_all_have_started, url) for _ in range(2)]
    assert [node.recv() for node in nodes] == [True, True]


def init_as_a_newcomer_arrives(pipe, url):
    with job(url, 2, 3, last_call=0.01) as rendezvous:
        membership = rendezvous.join()
        init = dist.init_process_group

        def late_init(*args, **kwargs):
            pipe.send("the other is in init_process_group")
            assert membership.changed().reason == "arrived"
            init(*args, **kwargs)

        if membership.world_size == 2:
            if membership.rank == 1:
                dist.init_process_group = late_init
            else:
                pipe.send("starting")
            with process_group(membership):
                pipe.send(total(1))
            dist.init_process_group = init
            membership = rendezvous.join()
        with process_group(membership):
            return total(1)


def test_a_newcomer_during_init_breaks_nothing(start, url):
    nodes = [start(init_as_a_newcomer_arrives, url) for _ in range(2)]
    for node in nodes:
        node.recv()
    newcomer = start(init_as_a_newcomer_arrives, url)
    assert [node.recv() for node in nodes] == [2, 2]
    assert [node.recv() for node in [*nodes, newcomer]] == [3, 3, 3]


def go_on_without_rank_0(pipe, url, how):
    with job(url, 3) as rendezvous:
        membership = rendezvous.join()
        with process_group(membership):
            assert total(1) == 3
            if membership.rank != 0:
                pair = dist.new_group([1, 2])
                assert membership.changed().reason == how
                if how == "left":
                    pair = dist.new_group([1, 2])
                membership.store.set(f"key{membership.rank}", "value")
                sums = {total(1, pair) for _ in range(100)}
                pipe.send((sums, membership.store.get(f"key{3 - membership.rank}")))
                pipe.recv()
            else:
                pipe.send(None)
        if membership.rank == 0 and how == "rejoined":
            rendezvous.join()


@pytest.mark.parametrize("how", ["left", "rejoined"])
def test_a_rank_that_is_done_first_breaks_nothing(start, url, how):
    nodes = [start(go_on_without_rank_0, url, how) for _ in range(3)]
    assert [node.recv() for node in nodes].count(({2}, b"value")) == 2


def fail_to_start(pipe, url, how):
    with job(url, 2, 3) as rendezvous:
        membership = rendezvous.join()
        if membership.world_size == 3 and membership.rank == 2:
            pipe.send("gone")
            if how == "leaves":
                return None
            dist.init_process_group = lambda *args, **kwargs: die()
        with pytest.raises(StaleRoundError), process_group(membership, timeout=LONG):
            pass
        assert not dist.is_initialized()
        assert dist.get_pg_count() == 0  # As in a fresh process, or keys would not match.
        with process_group(rendezvous.join(), timeout=LONG):
            return total(1)


@pytest.mark.parametrize("how", ["leaves", "dies in init"])
def test_the_start_fails_if_a_rank_has_gone_and_the_next_works(start, url, how):
    nodes = [start(fail_to_start, url, how) for _ in range(3)]
    assert sorted((node.recv() for node in nodes), key=str) == [2, 2, "gone"]


def wait_for_a_silent_rank(pipe, url):
    with job(url, 2) as rendezvous:
        membership = rendezvous.join()
        with process_group(membership, timeout=LONG):
            if membership.rank == 1:
                threading.Event().wait(3)  # Longer than the timeout to connect.
            return total(1)


def test_collectives_get_the_whole_timeout(start, url):
    nodes = [start(wait_for_a_silent_rank, url) for _ in range(2)]
    assert [node.recv() for node in nodes] == [2, 2]


def load_in_forks(pipe, url):
    with job(url, 2) as rendezvous:
        for _ in range(2):
            membership = rendezvous.join()
            with process_group(membership):
                loader = DataLoader(range(8), 2, num_workers=2, multiprocessing_context="fork")
                sums = []
                for batch in loader:
                    membership.barrier("step")
                    sums.append(total(batch.sum()))
        return membership.round, sums


def test_forked_loader_workers_run_beside_a_live_rendezvous(start, url):
    nodes = [start(load_in_forks, url) for _ in range(2)]
    assert [node.recv() for node in nodes] == [(2, [2, 10, 18, 26])] * 2


def start_alone(pipe, url, where):
    with job(url, 2) as rendezvous:
        membership = rendezvous.join()
        if membership.rank == 1:
            if where == "barrier":
                pipe.send("hangs")
                pipe.recv()
            dist.init_process_group = lambda *args, **kwargs: (pipe.send("hangs"), pipe.recv())
        else:
            threading.Timer(0.3, pipe.send, ["waits"]).start()
        with pytest.raises(KeyboardInterrupt), process_group(membership, timeout=LONG):
            pass
        return dist.is_initialized()


@pytest.mark.parametrize("where", ["barrier", "init"])
def test_ctrl_c_ends_the_start(start, url, where):
    nodes = [start(start_alone, url, where) for _ in range(2)]
    waiting = {node.recv(): node for node in nodes}["waits"]
    waiting.signal(signal.SIGINT)
    assert waiting.recv() is False


def test_bad_arguments(url):
    with job(url, 1) as rendezvous:
        membership = rendezvous.join()
        for arguments, message in [
            ((rendezvous,), "what join"),
            ((membership, "glue"), "no backend 'glue'"),
            ((membership, None, 0), "at least a millisecond"),
            ((membership, None, "1"), "timeout must be"),
        ]:
            with pytest.raises(ConfigError, match=message), process_group(*arguments):
                pass
        with process_group(membership):
            with pytest.raises(ConfigError, match="already has"), process_group(membership):
                pass
            assert total(5) == 5
