import io
import os

import numpy
import pytest
import torch

from asyncrdzv import ConfigError
from asyncrdzv._runtime import handle_of
from asyncrdzv.torch import ElasticSampler, ElasticState
from asyncrdzv.torch._tensors import tree
from tests.torch.state.stores import kept, store_of


def make(**extra):
    model = torch.nn.Sequential(torch.nn.Linear(2, 3), torch.nn.BatchNorm1d(3))
    scale = torch.nn.Parameter(torch.rand(()))
    optimizer = torch.optim.Adam([*model.parameters(), scale])
    schedule = torch.optim.lr_scheduler.MultiStepLR(optimizer, [2])
    return ElasticState(
        model=model, scale=scale, optimizer=optimizer, schedule=schedule, losses=[], **extra
    )


def step(state):
    loss = (state.model(torch.arange(8.0).view(4, 2)) * state.scale).exp().mean()
    loss.backward()
    state.optimizer.step()
    state.optimizer.zero_grad()
    state.schedule.step()
    state.losses.append(loss.item())


def test_a_checkpoint_resumes_exactly():
    first, second = (make(sampler=ElasticSampler(range(9), 3)) for _ in range(2))
    step(first)
    first.sampler.set_epoch(4)
    first.best = 0.5
    first.commit()
    file = io.BytesIO()
    torch.save(first.state_dict(), file)
    file.seek(0)
    second.load_state_dict(torch.load(file, weights_only=True))
    assert (second.commits, second.sampler.epoch, second.best) == (1, 4, 0.5)
    for _ in range(3):
        step(first)
        step(second)
    assert first.losses == second.losses


def test_a_saved_state_of_version_1_loads():
    saved = {
        "model": {"weight": torch.tensor([[2.0]])},
        "step": 7,
        "_elastic": {"version": 1, "commits": 3, "objects": ["model"]},
    }
    state = ElasticState(model=torch.nn.Linear(1, 1, bias=False), step=0)
    state.load_state_dict(saved)
    assert (state.model.weight.item(), state.step, state.commits) == (2, 7, 3)
    assert state.state_dict() == saved


def test_rolling_back_twice_gives_the_same_steps():
    state = make()
    step(state)
    store = store_of(state)
    runs = []
    for _ in range(3):
        for _ in range(3):
            step(state)
        runs.append(state.losses)
        state.model(torch.rand(4, 2)).exp().sum().backward()
        state.half_done = True
        store.roll_back()
        assert not hasattr(state, "half_done")
    assert runs[0] == runs[1] == runs[2]
    assert len(state.losses) == 1


def test_names_that_came_to_share_a_tensor_are_rolled_back_apart():
    state = ElasticState(last=torch.tensor(1), now=torch.tensor(2))
    store = store_of(state)
    state.last = state.now
    store.roll_back()
    assert (state.last, state.now) == (1, 2)


def test_commits_reuse_their_memory_and_follow_a_change_of_shape():
    state = ElasticState(weights=torch.zeros(9), log=torch.zeros(1))
    store = store_of(state)
    address = kept(store)["weights"].data_ptr()
    state.log = torch.ones(2)
    store.keep()
    assert kept(store)["weights"].data_ptr() == address
    assert kept(store)["log"].tolist() == [1, 1]


def test_numpy_numbers_are_kept_as_plain_ones():
    state = ElasticState(rate=numpy.cos(0.0))
    store = store_of(state)
    assert tree.loads(tree.dumps(kept(store)))["rate"] == 1


class Trap:
    def __init__(self, folder):
        self.folder = folder

    def __reduce__(self):
        return os.mkdir, (str(self.folder),)


def test_objects_that_need_unpickling_are_refused_on_both_ends(tmp_path):
    trap = Trap(tmp_path / "ran")
    with pytest.raises(ConfigError, match=r"state\.notes holds a Trap"):
        ElasticState(notes={"a": [trap]}).commit()
    with pytest.raises(Exception, match="Weights only load failed"):
        tree.loads(tree.dumps(trap))
    assert not trap.folder.exists()


@pytest.mark.parametrize("name", ["commit", "commits", "state_dict", "_private"])
def test_reserved_names(name):
    with pytest.raises(ConfigError, match=name):
        ElasticState(**{name: 1})


@pytest.mark.parametrize(
    ("saved", "message"),
    [
        ({"step": 9}, "not an ElasticState"),
        ({"step": 9, "_elastic": {"version": 2}}, "upgrade"),
        (ElasticState(step=9, net=torch.nn.ReLU()).state_dict(), r"objects \['net'\]"),
    ],
)
def test_a_foreign_state_changes_nothing(saved, message):
    state = ElasticState(step=1)
    with pytest.raises(ConfigError, match=message):
        state.load_state_dict(saved)
    assert state.step == 1


def test_the_last_rollback_takes_no_offence_at_objects_that_are_still_attached():
    store = store_of(state := ElasticState(step=0))
    handle_of(state).registry.attached["model"] = torch.nn.Linear(1, 1)
    store.keep()
    state.model.bias.data += 1
    state.step = 1
    store.roll_back()
    assert state.step == 0
