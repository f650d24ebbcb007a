"""NCCL's ways to fail, on its stand-in."""

import functools
import os
import signal
import sys
from datetime import timedelta
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed import init_device_mesh

from asyncrdzv import StaleRoundError
from asyncrdzv.torch import ElasticState, process_group, run_elastic
from asyncrdzv.torch._c10d import nccl
from tests.torch import nccl_stand_in
from tests.torch.elastic.realistic import assert_same
from tests.torch.elastic.test_hangs import stall_when, suspect_soon, the_slow_function
from tests.torch.elastic.test_property import WAYS, disturbed
from tests.torch.nccl_stand_in import ALONE, WITH_GLOO, installed
from tests.torch.nodes import LONG, die, job, total, warnings_logged


@pytest.fixture
def start(start):
    return functools.partial(start, installed)


@pytest.mark.parametrize(
    ("seed", "way", "backend"),
    [
        (0, "copy", WITH_GLOO),
        (1, "no copy", WITH_GLOO),
        (2, "fsdp", WITH_GLOO),
        pytest.param(3, "copy", ALONE, marks=pytest.mark.slow),
        pytest.param(4, "no copy", ALONE, marks=pytest.mark.slow),
        pytest.param(5, "fsdp", WITH_GLOO, marks=pytest.mark.slow),
    ],
)
def test_kills_a_preemption_and_an_arrival_change_nothing(
    start, url, undisturbed, seed, way, backend
):
    options = {"model": {}, "backend": backend} | WAYS[way]
    options["model"] = options["model"] | {"workers": int(seed > 2)}
    for outcome in disturbed(start, url, seed, **options):
        assert_same(outcome, undisturbed)


def outliving_a_peer(pipe, url, name):
    with job(url, 2, node_id=name) as rendezvous, process_group(rendezvous.join(), WITH_GLOO):
        total(1)
        if name == "b":
            pipe.recv()
            die()
        dist.all_reduce(tensor := torch.ones(1))
        pipe.send("returned")
        pipe.send(tensor.item())


def test_a_dead_peer_gives_garbage_and_the_block_raises(start, url):
    a, b = [start(outliving_a_peer, url, name) for name in "ab"]
    assert a.recv() == "returned"
    b.send()
    assert str(a.recv()) == "nan"
    assert isinstance(a.next(), StaleRoundError)


def dropping_out(pipe, url, name, then):
    rendezvous = job(url, 2, node_id=name, straggler_timeout=None)
    try:
        with process_group(rendezvous.join(), WITH_GLOO):
            total(1)
            if name == "b":
                pipe.recv()
                raise MemoryError
            pipe.send("waits")
            total(1)
    except MemoryError:
        getattr(rendezvous, then)()


@pytest.mark.parametrize("then", ["join", "leave"])
def test_a_rank_that_drops_out_of_its_collectives_frees_the_others(start, url, then):
    a, b = [start(dropping_out, url, name, then) for name in "ab"]
    assert a.recv() == "waits"
    b.send()
    assert isinstance(a.next(), StaleRoundError)


def garbage_on_one_rank(pipe, url, name, backend):
    """A sub-group times out on a, whose garbage then reaches b through a sound collective."""

    def train(membership, state):
        group = dist.new_group(backend=WITH_GLOO)
        state.commit()
        total(1, group)
        if (membership.round, name) == (1, "a"):
            state.value = total(float("nan"))
            group.time_out()
        else:
            state.value = total(1)
        state.commit()
        kept.append(state.value)

    kept = []
    # The watch for errors may well come too late, so here it always does.
    with mock.patch("asyncrdzv.torch._c10d.abort._AGAIN_SECONDS", 0.5):
        run_elastic(job(url, 2, node_id=name), train, ElasticState(value=0), backend=backend)
    return kept


@pytest.mark.parametrize("backend", [WITH_GLOO, "gloo"])
def test_no_rank_votes_for_a_step_that_rests_on_its_failed_collective(start, url, backend):
    nodes = [start(garbage_on_one_rank, url, name, backend) for name in "ab"]
    assert [node.recv() for node in nodes] == [[2], [2]]


def preempted_in_a_step(pipe, url, name):
    def train(membership, state):
        state.commit()
        if name == "b":
            signal.raise_signal(signal.SIGTERM)
            raise OSError("as if the signal had ended its loader's worker")
        return total(1)

    rendezvous = job(url, 1, 2, node_id=name)
    return run_elastic(rendezvous, train, ElasticState(), backend=WITH_GLOO, timeout=LONG)


def test_a_rank_that_leaves_in_the_middle_of_a_step_frees_the_others(start, url):
    a, b = [start(preempted_in_a_step, url, name) for name in "ab"]
    assert (a.recv(), b.next().code) == (1, 143)


def returning_garbage(pipe, url):
    def train(membership, state):
        state.commit()
        if membership.round == 1:
            dist.group.WORLD.time_out()
        return membership.round

    return run_elastic(job(url, 1), train, ElasticState(), backend=WITH_GLOO)


def test_what_train_returns_after_a_failed_collective_does_not_count(start, url):
    assert start(returning_garbage, url).recv() == 2


class OnTheDevice:
    """Its values reach the host only once the collectives before have ended."""

    def state_dict(self):
        nccl_stand_in._synchronize()
        return {}

    def load_state_dict(self, state):
        pass


def waiting_for_the_device(pipe, url, name, scene, size):
    def train(membership, state):
        state.commit()
        scene(pipe, name)
        state.commit()

    suspect_soon()
    state = ElasticState(model=OnTheDevice())
    run_elastic(job(url, size, node_id=name), train, state, backend=WITH_GLOO, timeout=LONG)


def the_others_wait_in_their_commits(pipe, name):
    if name == "b":
        the_slow_function(pipe)
    dist.all_reduce(torch.ones(1))


def one_runs_ahead_of_a_rank_that_cannot_answer(pipe, name):
    if name == "a":
        signal.raise_signal(signal.SIGSTOP)
    dist.all_reduce(first := torch.ones(1))
    if name == "b":
        first.item()
    total(1)


@pytest.mark.parametrize(
    ("scene", "names", "hung"),
    [
        (the_others_wait_in_their_commits, "ab", "b"),
        (one_runs_ahead_of_a_rank_that_cannot_answer, "abc", "a"),
    ],
)
def test_no_rank_is_named_because_it_waits_for_its_device(start, url, scene, names, hung):
    for name in names:
        start(waiting_for_the_device, url, name, scene, len(names))
    assert stall_when(url, hung).reason == "hung"


def settings_in_a_round(pipe, url, backend, environment):
    def train(membership, state):
        mesh = init_device_mesh("cpu", (1,), backend_override={0: WITH_GLOO})
        given = dist.new_group(backend=WITH_GLOO, timeout=timedelta(seconds=5))
        return [each.timeout.seconds for each in (mesh.get_group(), given)]

    os.environ.update(environment)
    timeouts = run_elastic(job(url, 1), train, ElasticState(), backend=backend, timeout=77)
    dist.init_process_group(WITH_GLOO, store=dist.HashStore(), rank=0, world_size=1)
    names = "TORCH_NCCL_ASYNC_ERROR_HANDLING", "NCCL_NVLS_ENABLE"
    return (
        [*timeouts, dist.group.WORLD.timeout.seconds],
        [os.environ[name] for name in names],
        sys.modules["torch._inductor.config"].use_static_cuda_launcher,
    )


@pytest.mark.parametrize(
    ("backend", "environment", "values"),
    [
        ("gloo", {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "1", "TORCHELASTIC_RUN_ID": "j"}, ["2", "0"]),
        (WITH_GLOO, {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "1", "NCCL_NVLS_ENABLE": "1"}, ["1", "1"]),
    ],
    ids=["torchrun's", "the user's"],
)
def test_sub_groups_get_the_rounds_timeout_and_settings(start, url, backend, environment, values):
    node = start(settings_in_a_round, url, backend, environment)
    assert node.recv() == ([77, 5, 1800], values, False)


@pytest.mark.parametrize(
    ("backend", "started", "used", "chosen"),
    [
        ("cpu:gloo,cuda:nccl", False, [], [3]),
        ("cpu:gloo,cuda:nccl", True, ["cpu"], []),
        ("nccl", True, ["cuda:2", "cpu", "cuda:2"], [2]),
        ("nccl", True, ["cuda:0", "cuda:1"], []),
        ("gloo", False, [], []),
    ],
)
def test_a_rank_takes_its_own_gpu(monkeypatch, backend, started, used, chosen):
    calls = []
    cuda = SimpleNamespace(
        is_initialized=lambda: started, device_count=lambda: 4, set_device=calls.append
    )
    monkeypatch.setattr(nccl, "torch", SimpleNamespace(cuda=cuda))
    monkeypatch.setenv("LOCAL_RANK", "3")
    nccl.choose_gpu(backend, map(torch.device, used))
    assert calls == chosen


def with_another_backend(pipe, url):
    dist.Backend.register_backend("other", dist.ProcessGroupGloo, devices=["cpu"])
    warnings = warnings_logged()
    for _ in range(2):
        run_elastic(job(url, 1), lambda _, state: state.commit(), ElasticState(), backend="other")
    return warnings


def test_a_backend_that_cannot_be_watched_gets_one_warning(start, url):
    [warning] = start(with_another_backend, url).recv()
    assert "the backend 'other' cannot be watched" in warning
