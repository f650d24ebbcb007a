"""The NCCL path. NCCL refuses two ranks on one GPU, so each poses as a host of its own."""

import os
import signal
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from asyncrdzv.torch import ElasticSampler, ElasticState, run_elastic
from tests.torch.nodes import LONG, job

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def regression(pipe, url, name, nodes, fault=None, timeout=LONG, **options):
    """Node a has its fault in step 3, a newcomer comes in step 6, and b is preempted in 9."""
    os.environ.update(NCCL_HOSTID=name, NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    torch.cuda.set_device(0)
    torch.manual_seed(0)
    inputs = torch.randn(156, 300, dtype=torch.float64).cuda()
    torch.manual_seed(name == "newcomer")
    model = torch.nn.Linear(300, 300).double().cuda()
    state = ElasticState(
        model=model,
        optimizer=torch.optim.Adam(model.parameters()),
        sampler=ElasticSampler(inputs, 13),
        seen=torch.zeros(156).cuda(),
    )

    def train(membership, state):
        ddp = DistributedDataParallel(state.model)
        group = dist.new_group(timeout=timedelta(seconds=timeout))
        for indices in state.sampler.track(state.sampler):
            if (name, state.commits) == ("a", 3):
                pipe.recv() if fault == "hang" else signal.raise_signal(fault)
            loss = ddp(inputs[indices]).square().mean() * state.sampler.weight
            state.optimizer.zero_grad()
            loss.backward()
            state.optimizer.step()
            seen = torch.bincount(torch.tensor(indices), minlength=156).cuda()
            dist.all_reduce(seen, group=group)
            state.seen += seen
            if state.commits == 6 and nodes > 1:
                pipe.send("wants a newcomer")
                membership.changed()
            if (name, state.commits) == ("b", 9):
                signal.raise_signal(signal.SIGTERM)
            state.commit()
        return state.model.weight.flatten().tolist(), state.seen.tolist(), membership.world_size

    rendezvous = job(url, min(3, nodes), nodes, node_id=name, lease_ttl=10, straggler_timeout=10)
    return run_elastic(rendezvous, train, state, timeout=timeout, **options)


@pytest.mark.parametrize(
    "settings",
    [
        {"fault": signal.SIGKILL},
        {"fault": signal.SIGKILL, "backend": "nccl"},
        {"fault": signal.SIGSTOP},
        {"fault": "hang", "timeout": 15},
        {"fault": "hang", "hang_timeout": 5},
    ],
    ids=["killed", "killed, no gloo", "frozen", "hung", "hung, with hang_timeout"],
)
def test_a_fault_an_arrival_and_a_preemption_change_no_weight(start, url, settings):
    undisturbed = start(regression, f"{url}-alone", "alone", 1)
    _, b, *others = [start(regression, url, name, 4, **settings) for name in "abcd"]
    assert {node.recv() for node in [b, *others]} == {"wants a newcomer"}
    newcomer = start(regression, url, "newcomer", 4, **settings)
    assert b.next().code == 143
    expected, _, _ = undisturbed.recv()
    for node in [*others, newcomer]:
        weights, seen, world_size = node.recv()
        assert weights == pytest.approx(expected, abs=1e-9)
        assert (seen, world_size) == ([1] * 156, 3)


def memory_of_commits(pipe, url):
    def train(membership, state):
        state.model(torch.ones(1024).cuda()).sum().backward()
        state.optimizer.step()
        before = torch.cuda.memory_allocated()
        for _ in range(2):
            state.commit()
            state.optimizer.step()
        return torch.cuda.memory_allocated() - before

    model = torch.nn.Linear(1024, 1024).cuda()
    state = ElasticState(model=model, optimizer=torch.optim.Adam(model.parameters()))
    return run_elastic(job(url, 1), train, state)


def test_a_commit_takes_none_of_the_gpus_memory(start, url):
    assert (
        start(memory_of_commits, url).recv() < 2**20
    )  # The optimizer's state has eight times that.
