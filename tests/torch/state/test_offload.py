"""The way of a commit from a GPU to the host, with the CPU posing as a GPU that is slow."""

import contextlib
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import DeviceMesh, DTensor, Shard

from asyncrdzv._runtime import handle_of
from asyncrdzv.torch import ElasticState
from asyncrdzv.torch._checksum import checksum
from asyncrdzv.torch._snapshot import offload
from tests.torch.state.stores import ALONE, commit, store_of


class Stream:
    """One that is not the program's own puts its copies off until somebody waits for it."""

    def __init__(self, device=None):
        self.pending = []

    def flush(self):
        while self.pending:
            self.pending.pop(0)()

    def wait_stream(self, other):
        other.flush()


class Event:
    def record(self, stream):
        self.synchronize = stream.flush


@pytest.fixture
def second(monkeypatch):
    own, second, copy = Stream(), Stream(), torch.Tensor.copy_

    @contextlib.contextmanager
    def on(stream):
        def put_off(target, source, non_blocking):
            stream.pending.append(lambda: copy(target, source))

        with monkeypatch.context() as patch:
            if stream is second:
                patch.setattr(torch.Tensor, "copy_", put_off)
            yield

    gpu = SimpleNamespace(
        Stream=lambda device: second, Event=Event, stream=on, current_stream=lambda device: own
    )
    monkeypatch.setattr(offload, "_GPU", "cpu")
    # A CUDA build of torch looks for its own GPUs in each step of an optimizer.
    modules = {"cpu": gpu, "cuda": torch.cuda}
    monkeypatch.setattr(torch, "get_device_module", lambda device: modules[device.type])
    return second


@pytest.fixture
def state():
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4))
    return ElasticState(model=model, optimizer=torch.optim.Adam(model.parameters()))


def step(state):
    state.model(torch.randn(8, 4)).square().sum().backward()
    state.optimizer.step()


def test_a_step_waits_for_the_copy_of_the_optimizers_state(second, state):
    store = store_of(state)
    with store.training(ALONE, 1, all_vote=False):
        step(state)
        commit(store)
        committed = checksum(state.state_dict())
        assert len(second.pending) == 4 * 3  # Each parameter's count of steps and two averages.
        step(state)

    store.roll_back()

    assert checksum(state.state_dict()) == committed
    assert not state.optimizer._optimizer_step_pre_hooks


@pytest.fixture
def mesh():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield DeviceMesh.from_group(dist.group.WORLD, "cpu")
    dist.destroy_process_group()


@pytest.mark.parametrize("spoilt", [False, True])
def test_attached_shards_take_the_same_way(mesh, second, spoilt):
    weight = torch.nn.Parameter(DTensor.from_local(torch.ones(4), mesh, [Shard(0)]))
    optimizer, state = torch.optim.SGD([weight], momentum=0.5), ElasticState()
    store, weight.grad = store_of(state), torch.ones_like(weight)
    handle_of(state).registry.attached["optimizer"], store.shards.parts = optimizer, [0]
    with store.training(SimpleNamespace(rank=0, table=list), 1, all_vote=False):
        optimizer.step()
        commit(store)
        assert len(second.pending) == 1
        optimizer.state[weight]["momentum_buffer"].zero_() if spoilt else optimizer.step()

    shards = [
        p.shard(key) for s in store.shards.sets.values() for p in s.held.values() for key in p.index
    ]
    assert (store.commits, [each.tolist() for each in shards]) == (
        (-1, []) if spoilt else (1, [[1] * 4])
    )


def test_a_checkpoint_gets_a_copy_that_has_arrived(second, state):
    store = store_of(state)
    with store.training(ALONE, 1, all_vote=False):
        step(state)
        commit(store)
        saved = store.pin().packed.tree()["optimizer"]["state"]
        assert checksum(saved) == checksum(state.optimizer.state_dict()["state"])


def test_a_copy_that_may_be_spoilt_does_not_count_and_the_next_is_not_put_off(second, state):
    store = store_of(state)

    def commit_and_reset():
        with store.training(ALONE, 1, all_vote=False):
            step(state)
            commit(store)
            committed = checksum(state.state_dict())
            state.optimizer.state[state.model[0].weight]["exp_avg"].zero_()
        return committed

    commit_and_reset()
    assert store.commits == -1

    committed = commit_and_reset()
    store.roll_back()
    assert checksum(state.state_dict()) == committed
