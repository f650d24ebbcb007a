"""FSDP2 with tensor parallelism, on hosts of two ranks."""

import os
import random
import time

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard, distribute_tensor, init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.distributed.tensor.placement_types import _StridedShard
from torch.utils.data import DataLoader

from asyncrdzv import ConfigError
from asyncrdzv.torch import ElasticLoader, ElasticSampler, ElasticState, run_elastic
from tests.torch.elastic.realistic import whole
from tests.torch.nodes import LONG, die, job, warnings_logged

#: Two groups get 3 and 2 samples of a batch, so the loss needs its weight.
SAMPLES, BATCH = 40, 5
DATA = torch.randn(SAMPLES, 3, dtype=torch.float64, generator=torch.Generator().manual_seed(0))


def make_mesh():
    return init_device_mesh("cpu", (dist.get_world_size() // 2, 2), mesh_dim_names=("data", "pair"))


def build(mesh=None, seed=0, fsdp=True):
    """No layer divides evenly among the hosts, and the first is whole on each of a pair."""
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 10), nn.Tanh(), nn.Linear(10, 3))
    model.double()
    if mesh:
        parallelize_module(model, mesh["pair"], {"1": ColwiseParallel(), "3": RowwiseParallel()})
    if mesh and fsdp:
        fully_shard(model, mesh=mesh["data"])
    return {"model": model, "optimizer": torch.optim.AdamW(model.parameters(), lr=0.05)}


def take_step(model, optimizer, batch, weight=1):
    optimizer.zero_grad()
    ((model(batch) - batch.sin()).square().mean() * weight).backward()
    optimizer.step()


def weights_and_moments(model, optimizer):
    parameters = [*model.parameters()]
    return whole([*parameters, *(optimizer.state[each]["exp_avg"] for each in parameters)])


def undisturbed_until(steps):
    objects = build()
    for indices in [*ElasticSampler(DATA, BATCH)][:steps]:
        take_step(**objects, batch=DATA[indices])
    return weights_and_moments(**objects)


def of_the_pair(mesh, *numbers):
    both = [torch.zeros(len(numbers)) for _ in range(2)]
    dist.all_gather(both, torch.tensor(numbers), group=mesh["pair"].get_group())
    return [each.tolist() for each in both]


def on_a_host(pipe, url, name, folder):
    """Host b dies after step 2, c comes after step 4, and a goes on alone from a checkpoint."""
    os.environ.update(ASYNCRDZV_HOST_ID=name[0], LOCAL_RANK=name[1])
    warnings, sizes = warnings_logged(), []

    def train(membership, state):
        # After the first step these weights are wrong, so only attach can lead to the right ones.
        state.attach(**build(mesh := make_mesh(), seed=state.step))
        batches = state.sampler.track(DataLoader(DATA, batch_sampler=state.sampler))
        while state.step < last:
            if state.step == 4 and membership.world_size == 2:
                pipe.send("waiting")
                time.sleep(0.05)
            else:
                take_step(state.model, state.optimizer, next(batches), state.sampler.weight)
                first, second = of_the_pair(mesh, torch.rand(()), random.random())
                assert first == second
                sizes.append(membership.world_size)
                state.step += 1
            state.commit()
            if state.step == 2 and name[0] == "b":
                dist.barrier()
                die()
            elif state.step == 2 and membership.world_size == 4:
                dist.barrier()
                dist.barrier()
        return weights_and_moments(state.model, state.optimizer)

    results = []
    for last, most in [(6, 4), (8, 2)] if name[0] == "a" else [(6, 4)]:
        state = ElasticState(sampler=ElasticSampler(DATA, BATCH), step=0)
        rendezvous = job(f"{url}-{last}", 2, most, node_id=name, nodes_per_host=2)
        results.append(run_elastic(rendezvous, train, state, timeout=LONG, checkpoint_dir=folder))
    return results, sizes, [text for text in warnings if "differs" in text or "diverged" in text]


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_host_is_lost_another_comes_and_a_checkpoint_loads_on_one(start, url, tmp_path):
    folder = tmp_path / "checkpoints"
    a0, *_ = (start(on_a_host, url, name, folder) for name in ("a0", "a1", "b0", "b1"))
    assert a0.recv() == "waiting"
    _, c1 = (start(on_a_host, url, name, folder) for name in ("c0", "c1"))
    while (outcome := a0.recv()) == "waiting":
        pass
    at_6, at_8 = (pytest.approx(undisturbed_until(steps), abs=1e-9) for steps in (6, 8))
    assert outcome == ([at_6, at_8], [4, 4, 2, 2, 4, 4, 2, 2], [])
    assert c1.recv() == ([at_6], [4, 4], [])

    dcp_to_torch_save(min(folder.glob("commit-*")), tmp_path / "all.pt")
    saved = whole(torch.load(tmp_path / "all.pt")["model"][key] for key in ("1.weight", "3.weight"))
    plain = undisturbed_until(6)
    assert saved == pytest.approx(plain[12:42] + plain[52:82], abs=1e-9)


def in_a_pair(pipe, url, train, most=2):
    warnings = warnings_logged()
    result = run_elastic(job(url, 2, most, last_call=0), train, ElasticState(), timeout=LONG)
    return result, warnings


def draw_batches(membership, state):
    state.attach(**build(make_mesh(), fsdp=False))
    for _ in range(4):
        take_step(state.model, state.optimizer, batch := torch.randn(2, 3, dtype=torch.float64))
        state.commit()
    loader = ElasticLoader(DataLoader(DATA), BATCH, micro_batch_size=BATCH, count_items=len)
    [(first, weight)] = next(loader.steps(0))
    return batch.tolist(), first.tolist(), weight


def test_a_lone_pair_without_fsdp_has_the_same_samples_and_gets_no_warning(start, url):
    first, second = [each.recv() for each in [start(in_a_pair, url, draw_batches) for _ in "ab"]]
    batch = DATA[next(iter(ElasticSampler(DATA, BATCH)))].tolist()
    assert first == second == ((first[0][0], batch, 1.0), [])


def attach_the_model(membership, state):
    state.attach(**build(make_mesh()))


def load_before_attaching(membership, state):
    ElasticLoader(DataLoader(DATA), BATCH, micro_batch_size=1)
    attach_the_model(membership, state)


def attach_interleaved_slices(membership, state):
    model, mesh = nn.Module(), init_device_mesh("cpu", (2,))
    packed = DTensor.from_local(torch.ones(2), mesh, [_StridedShard(0, split_factor=2)])
    model.register_buffer("packed", packed)
    state.attach(model=model)


@pytest.mark.parametrize(
    ("train", "most", "message"),
    [
        (attach_the_model, 4, "may come to have 3, which no such mesh fits"),
        pytest.param(load_before_attaching, 2, "attach the model before", marks=pytest.mark.slow),
        pytest.param(attach_interleaved_slices, 2, "interleaved slices", marks=pytest.mark.slow),
    ],
)
def test_what_cannot_work_is_refused_before_the_first_step(start, url, train, most, message):
    for each in [start(in_a_pair, url, train, most) for _ in "ab"]:
        assert isinstance(error := each.next(), ConfigError)
        assert message in str(error)


def data_places(pipe, url):
    """In one run each: two pairs, HSDP, and experts that data-parallel ranks divide."""
    warnings = warnings_logged()

    def hybrid():
        return {"model": fully_shard(nn.Linear(4, 4), mesh=make_mesh())}

    def with_experts():
        mesh, experts = make_mesh(), nn.Module()
        experts.weight = nn.Parameter(distribute_tensor(torch.ones(4, 2), mesh["pair"], [Shard(0)]))
        model = nn.Sequential(fully_shard(experts, mesh=mesh["data"]), nn.Linear(4, 4))
        return {"model": fully_shard(model, mesh=init_device_mesh("cpu", (4,)))}

    def train(membership, state):
        torch.manual_seed(0)
        state.attach(**make())
        for _ in range(4):
            torch.rand(())
            state.commit()
        return membership.rank, next(iter(ElasticSampler(DATA, 4, shuffle=False)))

    found = []
    for number, make in enumerate([lambda: build(make_mesh()), hybrid, with_experts]):  # noqa: B007
        found.append(run_elastic(job(f"{url}-{number}", 4), train, ElasticState(), timeout=LONG))
    return found, warnings


@pytest.mark.slow
def test_only_tensor_parallel_ranks_share_samples_and_equal_groups_get_the_warning(start, url):
    for each in [start(data_places, url) for _ in range(4)]:
        ((rank, of_a_pair), *others), warnings = each.recv()
        assert of_a_pair == [rank // 2, rank // 2 + 2]
        assert all(indices == [rank] for rank, indices in others)
        assert "draw the same random numbers" in warnings[0]
