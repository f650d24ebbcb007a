"""Which errors mean a regroup, which a preemption, and which the end."""

import signal
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

from asyncrdzv import StaleRoundError
from asyncrdzv._rendezvous.progress import JobProgress
from asyncrdzv.torch import ElasticSampler, ElasticState, _compat, process_group, run_elastic
from tests.torch.nodes import LONG, die, first_to_speak, job, total


def odd_collective():
    """Fails from inside torch.distributed, with a text that says nothing of a connection."""
    dist.all_reduce(torch.ones(1), op=dist.ReduceOp.BAND)


def own_bug():
    raise RuntimeError("a bug of my own")


def after_a_death(pipe, url, name, action, debug="OFF", fault=signal.SIGKILL):
    def train(membership, state):
        if membership.round == 1:
            dist.barrier()
            if name == "c":
                signal.raise_signal(fault)
            if action in (odd_collective, own_bug):
                membership.changed()
            action()
        return membership.world_size

    dist.set_debug_level(getattr(dist.DebugLevel, debug))
    lease_ttl = 3 if (name, fault) == ("c", signal.SIGSTOP) else LONG
    rendezvous = job(url, 2, 3, node_id=name, lease_ttl=lease_ttl)
    return run_elastic(rendezvous, train, ElasticState(), timeout=LONG)


def monitored():
    dist.monitored_barrier(wait_all_ranks=True)


@pytest.mark.parametrize(
    "case",
    [
        (monitored,),
        (odd_collective,),
        (dist.barrier, "DETAIL"),
        (dist.barrier, "DETAIL", signal.SIGSTOP),
    ],
    ids=["monitored", "any text", "debug", "debug and frozen"],
)
def test_an_error_out_of_a_collective_of_a_broken_round_means_a_regroup(start, url, case):
    *survivors, _ = [start(after_a_death, url, name, *case) for name in "abc"]
    assert [node.recv() for node in survivors] == [2, 2]


def test_the_users_own_error_is_raised_even_then(start, url):
    *survivors, _ = [start(after_a_death, url, name, own_bug) for name in "abc"]
    assert [str(node.next()) for node in survivors] == ["a bug of my own"] * 2


def run_under_debug(pipe, url, train):
    dist.set_debug_level(dist.DebugLevel.DETAIL)
    return run_elastic(job(url, 2), train, ElasticState(), timeout=LONG)


def outwait_the_timeout_of_the_start(membership, state):
    time.sleep(3 * membership.rank)
    total(1)
    state.commit()
    return membership.round


@pytest.mark.slow
def test_the_timeout_is_the_same_under_torchs_debug_settings(start, url):
    nodes = [start(run_under_debug, url, outwait_the_timeout_of_the_start) for _ in range(2)]
    assert [node.recv() for node in nodes] == [1, 1]


def misuse_a_collective(membership, state):
    odd_collective()


def test_a_mistake_in_a_collective_of_a_sound_round_is_raised(start, url):
    for node in [start(run_under_debug, url, misuse_a_collective) for _ in range(2)]:
        assert type(node.next()) is RuntimeError


def rank_0_is_slow(pipe, url):
    def train(membership, state):
        if membership.rank == 0:
            while membership.state != "over":
                time.sleep(0.05)
        state.commit()

    return run_elastic(job(url, 3, straggler_timeout=0.5), train, ElasticState(), timeout=1.5)


@pytest.mark.slow
def test_dropping_one_slow_rank_0_after_another_ends_in_an_error(start, url):
    nodes = [start(rank_0_is_slow, url) for _ in range(3)]
    error = first_to_speak(nodes).next()
    assert isinstance(error, StaleRoundError)
    assert "3 rounds timed out at commit 0" in error.__notes__[0]


def poisoned(pipe, url, name):
    def train(membership, state):
        dist.barrier()
        if name != "a":
            die()
        total(1)

    return run_elastic(job(url, 2, node_id=name), train, ElasticState(), timeout=LONG)


@pytest.mark.slow
def test_a_step_that_kills_whoever_takes_it_ends_in_an_error(start, url):
    survivor = start(poisoned, url, "a")
    for number in range(10):
        assert start(poisoned, url, f"b{number}").exit_code() == -signal.SIGKILL
    assert "10 rounds failed at commit 0" in survivor.next().__notes__[0]


def with_loader_workers(pipe, url, context, tracked):
    def train(membership, state):
        options = {"num_workers": 1, "multiprocessing_context": context}
        loader = DataLoader(data, batch_sampler=state.sampler, **options)
        for number, _ in enumerate(state.sampler.track(loader) if tracked else loader):
            if number == 0:
                pipe.send("training")
                pipe.recv()
        state.steps = number + 1
        state.commit()

    data = torch.arange(40)
    state = ElasticState(sampler=ElasticSampler(data, 2), steps=0)
    signal.signal(signal.SIGTERM, lambda *_: pipe.send(state.steps))
    run_elastic(job(url, 1), train, state)


@pytest.mark.slow_except("fork-True-20", "fork-False-20")
@pytest.mark.parametrize(
    ("context", "tracked", "steps"),
    [("fork", True, 20), ("fork", False, 20), ("spawn", True, 20), ("spawn", False, 0)],
)
def test_sigterm_to_the_whole_group_is_a_preemption(start, url, context, tracked, steps):
    """Only a worker that is spawned for a loader that the sampler does not track dies of it."""
    node = start(with_loader_workers, url, context, tracked)
    assert node.recv() == "training"
    node.signal_group(signal.SIGTERM)
    node.send()
    assert node.recv() == steps
    assert node.next().code == 143


def with_a_watchdog_that_gave_up(pipe, url):
    """Stands in for NCCL, of which only `get_error` shows a timeout."""
    backend = SimpleNamespace(get_error=lambda: SimpleNamespace(name="TIMEOUT"))
    nccl = mock.Mock(_get_backend=lambda device: backend)
    with job(url, 1) as rendezvous, process_group(rendezvous.join()):
        _compat.all_groups = lambda: {nccl: "cuda:nccl"}


def test_process_group_raises_after_a_collective_that_nccl_timed_out(start, url):
    error = start(with_a_watchdog_that_gave_up, url).next()
    assert isinstance(error, StaleRoundError)
    assert "timed out" in str(error)


def with_a_watchdog_that_gives_up_beside_gloo(pipe, url, name):
    error = SimpleNamespace(name="SUCCESS")
    nccl = mock.Mock(_get_backend=lambda device: SimpleNamespace(get_error=lambda: error))
    real = _compat.all_groups
    _compat.all_groups = lambda: real() | {nccl: "cuda:nccl"}
    with job(url, 2, node_id=name) as rendezvous, process_group(rendezvous.join(), timeout=LONG):
        if name == "b":
            pipe.recv()
        error.name = "TIMEOUT"
        dist.barrier()


def test_a_timeout_of_one_nccl_group_ends_the_collectives_of_the_others(start, url):
    a, _ = (start(with_a_watchdog_that_gives_up_beside_gloo, url, name) for name in "ab")
    assert isinstance(a.next(), StaleRoundError)


def follows_the_record_with_a_bug(pipe, url):
    async def follow(self, settled):
        own_bug()

    JobProgress._follow = follow
    return run_elastic(job(url, 1), lambda membership, state: "trained", ElasticState())


def test_a_node_that_cannot_tell_whether_the_run_has_trained_does_not_start_it(start, url):
    assert str(start(follows_the_record_with_a_bug, url).next()) == "a bug of my own"


def send_late(membership, state):
    group, first, second = dist.new_group(), torch.zeros(1), torch.zeros(1)
    if membership.rank:
        time.sleep(3)
        dist.send(torch.ones(1), 0)
        dist.send(torch.ones(1), 0, group)
    else:
        works = dist.irecv(first, 1), dist.irecv(second, 1, group)
        with ThreadPoolExecutor() as beside:
            in_new_group = beside.submit(works[1].wait)
            works[0].wait(timedelta(seconds=LONG))
            in_new_group.result()
    return membership.round, (first + second).item()


def run_plainly(pipe, url, train):
    return run_elastic(job(url, 2), train, ElasticState(), timeout=LONG)


def test_the_manuals_two_ways_to_wait_long_for_a_message(start, url):
    nodes = [start(run_plainly, url, send_late) for _ in range(2)]
    assert sorted(node.recv() for node in nodes) == [(1, 0), (1, 2)]


def wait_for_a_message_in_vain(pipe, url):
    with job(url, 2) as rendezvous, process_group(rendezvous.join(), timeout=LONG):
        pipe.recv() if dist.get_rank() else dist.recv(torch.zeros(1), 1)


def test_a_message_that_is_late_on_the_default_group_names_the_limit(start, url):
    error = first_to_speak([start(wait_for_a_message_in_vain, url) for _ in range(2)]).next()
    assert isinstance(error, StaleRoundError)
    assert "send and recv wait only 2.1 s on the default group" in str(error)
