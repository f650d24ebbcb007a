"""A commit that is spared the walk through its modules finds all that a fresh one does."""

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize

from asyncrdzv._runtime import handle_of
from asyncrdzv.torch import ElasticState
from asyncrdzv.torch._checksum import checksum
from asyncrdzv.torch._state.sharded import shallow_state
from asyncrdzv.torch._state.structure import Structure
from asyncrdzv.torch._tensors.packing import pack


class Wrapper:
    def __init__(self):
        self.inner = nn.Linear(2, 2)

    def state_dict(self):
        return self.inner.state_dict()

    def load_state_dict(self, state):
        self.inner.load_state_dict(state)


def replace_a_layer(state):
    state.model[1] = nn.Linear(2, 2)


def move_a_parameter_to_the_buffers(state):
    bias = state.model[1].bias
    del state.model[1].bias
    state.model[1].register_buffer("bias", bias)


NEW_PARTS = {
    "a layer more": lambda state: state.model.append(nn.ReLU()),
    "a layer less": lambda state: state.model.pop(0),
    "another layer": replace_a_layer,
    "a tie": lambda state: setattr(state.model[1], "weight", state.model[0].weight),
    "a buffer": move_a_parameter_to_the_buffers,
    "a parametrization": lambda state: parametrize.register_parametrization(
        state.model[0], "weight", nn.Tanh()
    ),
    "a group": lambda state: state.optimizer.add_param_group({"params": state.model[1].bias}),
    "a loose parameter": lambda state: state.loose.append(nn.Parameter(torch.ones(1))),
    "another model": lambda state: setattr(state, "model", nn.Linear(1, 1)),
    "another inner model": lambda state: setattr(state.wrapper, "inner", nn.Linear(1, 1)),
}
SAME_PARTS = {
    "a mode": lambda state: state.model[0].eval(),
    "a freeze": lambda state: state.model[1].requires_grad_(False),
    "a dtype": lambda state: state.model.double(),
}


@pytest.mark.parametrize("change", NEW_PARTS | SAME_PARTS)
def test_the_structure_is_made_anew_exactly_if_a_part_is_new(change):
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    optimizer = torch.optim.SGD(model[0].parameters())
    state = ElasticState(model=model, optimizer=optimizer, wrapper=Wrapper(), loose=[])
    registry = handle_of(state).registry
    before = registry.structures()
    (NEW_PARTS | SAME_PARTS)[change](state)
    after = registry.structures(before)
    assert (after.own is before.own) == (change in SAME_PARTS)
    assert checksum(registry.capture(None, after)) == checksum(registry.capture())


def test_only_a_module_that_torch_alone_saves_is_asked_for_its_own_tensors():
    plain, hooked = nn.BatchNorm1d(2), nn.Sequential(nn.Linear(2, 2))
    hooked[0].register_state_dict_post_hook(lambda *_: None)
    assert Structure({"plain": plain, "hooked": hooked}).plain_modules == {"plain"}
    assert pack(shallow_state(plain)).layout.views == pack(plain.state_dict()).layout.views


def test_other_tensors_in_the_same_memory_get_views_of_their_own():
    square = torch.arange(4.0).view(2, 2)
    for tensor in (
        square,
        square.t(),
        square.view(torch.int32),
        square.view(4),
        nn.Parameter(square),
    ):
        (found,) = pack([tensor]).tree()
        assert (type(found), checksum(found)) == (type(tensor), checksum(tensor))
