"""What a regroup sends and allocates, counted in bytes."""

import gc

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import init_device_mesh

from asyncrdzv import StaleRoundError
from asyncrdzv.torch import ElasticState, run_elastic
from asyncrdzv.torch._snapshot import pool
from asyncrdzv.torch._state import loader
from tests.torch import failpoints
from tests.torch.elastic.test_handover import until_there_are
from tests.torch.nodes import job

WIDTH = 256
LAYER = 4 * WIDTH**2


def with_a_base(pipe, url, name):
    """Its first two layers are frozen. b has the second from another seed."""
    arrived = []
    failpoints.before("broadcast", int, when=lambda g, b, s: arrived.append(len(b) * (g.rank != s)))
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(3)))
    model[:2].requires_grad_(False)
    model[1].weight.data.add_(name == "b")

    def train(membership, state):
        if not state.commits:
            state.commit()
            pipe.send("training")
        until_there_are(2, membership, state)
        return sum(arrived) // LAYER, [each.sum().item() for each in model.parameters()]

    rendezvous = job(url, 1, 2, node_id=name, last_call=0)
    return run_elastic(rendezvous, train, ElasticState(model=model, most=0))


def test_a_newcomer_is_not_sent_the_frozen_tensors_that_it_has(start, url):
    first = start(with_a_base, url, "a")
    assert first.recv() == "training"
    layers, weights = start(with_a_base, url, "b").recv()
    assert (layers, weights) == (2, first.recv()[1])


def count_live_bytes(pipe, url, way):
    """In layers, and without the snapshots, which a GPU would not hold. The collector is off."""
    on_the_host, allocate, load = [], pool._allocate, loader.load
    counts = {"training": [], "regroup": [], "before the next model": []}

    def note(moment):
        tensors = (each for each in gc.get_objects() if type(each) in (torch.Tensor, nn.Parameter))
        storages = {s.data_ptr(): s.nbytes() for s in (each.untyped_storage() for each in tensors)}
        for block in on_the_host:
            storages.pop(block.data_ptr(), None)
        counts[moment].append(sum(storages.values()) // LAYER)

    def build():
        model = nn.Sequential(*(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(4)))
        if way == "sharded":
            fully_shard(model, mesh=init_device_mesh("cpu", (1,)))
        optimizer = torch.optim.Adam(model.parameters())
        schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1)
        return {"model": model, "optimizer": optimizer, "schedule": schedule}

    def train(membership, state):
        note("before the next model")
        if way != "lasting":
            state.attach(**build())
        state.model(torch.ones(WIDTH)).sum().backward()
        state.optimizer.step()
        note("training")
        state.commit()
        if membership.round < 4:
            raise StaleRoundError("as if a collective had failed")

    pool._allocate = lambda *a, **k: on_the_host.append(allocate(*a, **k)) or on_the_host[-1]
    loader.load = lambda *a, **k: (load(*a, **k), note("regroup"))[0]
    gc.freeze()
    gc.disable()
    run_elastic(job(url, 1), train, ElasticState(**build() if way == "lasting" else {}))
    return counts


@pytest.mark.parametrize("way", ["lasting", "attached", "sharded"])
def test_a_regroup_needs_no_more_than_training_and_frees_the_old_model(start, url, way):
    counts = start(count_live_bytes, url, way).recv()
    assert counts["training"] == [16] * 4  # Weights, gradients and two moments
    assert max(counts["regroup"]) == 12
    assert counts["before the next model"][1:] == [12 if way == "lasting" else 0] * 3
