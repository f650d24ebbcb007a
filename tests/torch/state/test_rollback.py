"""The work that a rollback can spare itself, and when it must not."""

import pytest
import torch
import xxhash
from torch import nn

from asyncrdzv import StateMismatchError
from asyncrdzv.torch import ElasticState
from asyncrdzv.torch._snapshot.early_sums import EarlySums
from tests.torch.state.stores import store_of


def trained_state():
    model = nn.Sequential(nn.Linear(256, 256), nn.BatchNorm1d(256))
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.randn(2, 256)).square().sum().backward()
    optimizer.step()
    return ElasticState(model=model, optimizer=optimizer)


@pytest.mark.parametrize("copy_weights", [True, False])
def test_each_tensor_is_hashed_once_and_the_sums_are_those_of_the_result(monkeypatch, copy_weights):
    store, hashed = store_of(state := trained_state(), copy_weights=copy_weights), []
    state.model[1].running_mean.zero_()
    monkeypatch.setattr(xxhash, "xxh3_64", lambda real=xxhash.xxh3_64: hashed.append(1) or real())
    sums = store.roll_back()
    assert len(hashed) == len(store.snapshot.packed.blocks)
    assert sums == store.live_sums()


def test_a_rollback_counts_as_a_write():
    store = store_of(state := trained_state())
    loss = state.model[0].weight.square().sum()
    store.roll_back()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


class Meddler:
    def __init__(self, spoil):
        self.state_dict, self.load_state_dict = lambda: {}, spoil


@pytest.mark.parametrize(
    "install",
    [
        lambda state, spoil: state.model[0].register_load_state_dict_pre_hook(spoil),
        lambda state, spoil: state.model[1].register_load_state_dict_post_hook(spoil),
        lambda state, spoil: setattr(state.model[1], "_load_from_state_dict", spoil),
        lambda state, spoil: state.optimizer.register_load_state_dict_post_hook(spoil),
        lambda state, spoil: setattr(state, "other", Meddler(spoil)),
    ],
)
def test_the_users_own_loading_code_is_run_and_checked(install):
    def spoil(*_):
        state.model[0].weight.data[0, 0] += 1

    install(state := trained_state(), spoil)
    with pytest.raises(StateMismatchError, match=r"state\.model\.0\.weight"):
        store_of(state).roll_back()


@pytest.mark.parametrize("changed", [False, True])
def test_weights_are_copied_back_only_if_they_have_changed(monkeypatch, changed):
    store, copied = store_of(state := trained_state()), []
    store.token, right, weight = 1, store.live_sums(), state.model[0].weight
    weight.data[7, 7] += changed
    known, present = EarlySums(store, {"model": state.model, "optimizer": state.optimizer}).take()

    def copy(target, source, real=torch.Tensor.copy_):
        copied.append(target.nbytes)
        return real(target, source)

    monkeypatch.setattr(torch.Tensor, "copy_", copy)
    assert store.roll_back(store.sums(known), known, present) == right == store.live_sums()
    assert copied.count(weight.nbytes) == changed


def test_early_sums_are_dropped_with_their_snapshot():
    store = store_of(state := trained_state())
    store.token = 1
    early = EarlySums(store, {"model": state.model})
    state.model[0].weight.data.zero_()
    store.keep()
    assert early.take() == ({}, {})
