"""What a commit's fingerprint covers, and what counts as the same state."""

import argparse
import random
from collections import Counter, OrderedDict

import pytest
import torch
from torch import nn

from asyncrdzv import StateMismatchError
from asyncrdzv.torch import ElasticState
from asyncrdzv.torch._state.comparison import entries, sums_of
from asyncrdzv.torch._state.roles import Roles
from asyncrdzv.torch._state.windows import fingerprint, mixed_sum, window
from asyncrdzv.torch._tensors.packing import pack
from tests.torch.state.stores import store_of


@pytest.mark.parametrize(("elements", "commits"), [(50_000, 1), (400_000, 100), (8_000_000, 100)])
def test_the_windows_cover_every_element_within_so_many_commits(elements, commits):
    sizes = [4 * elements, 7, 0, 12 * elements]
    seen = [torch.zeros(size, dtype=torch.bool) for size in sizes]
    for commit in range(17, 17 + commits):
        pieces = list(window(sizes, commit))
        assert sum(end - start for _, start, end in pieces) <= max(2**20, sum(sizes) / 100 + 1)
        for index, start, end in pieces:
            seen[index][start:end] = True
    assert all(each.all() for each in seen)


def test_the_fingerprint_of_a_small_state_sees_every_bit_and_value():
    leaves = [torch.zeros(5, 2)[:, 0], torch.eye(2).to_sparse(), 1, torch.zeros(9)]
    seen = {fingerprint(leaves, 0), fingerprint([*leaves[:2], 1.0, leaves[3]], 0)}
    for tensor in leaves[0], leaves[1].values(), leaves[3]:
        tensor.view(torch.int32)[-1] ^= 1
        seen.add(fingerprint(leaves, 0))
    assert len(seen) == 5


def test_the_checksum_for_devices_sees_bits_signs_and_order(monkeypatch):
    monkeypatch.setattr("asyncrdzv.torch._state.windows._BATCH_BYTES", 256)
    rng, numbers = random.Random(0), torch.arange(1.0, 129.0, dtype=torch.float64)
    variants = [numbers, -numbers, numbers.flip(0), numbers.roll(32)]
    for index, bit in rng.sample([(i, b) for i in range(128) for b in range(63)], 200):
        variants.append(numbers.clone())
        variants[-1].view(torch.int64)[index] ^= 1 << bit
    sums = [mixed_sum(each.view(torch.uint8).split(333)) for each in [*variants, numbers.clone()]]
    assert (len(set(sums)), sums[0]) == (len(variants), sums[-1])


class Bundle:
    def __init__(self):
        self.model = nn.Sequential(
            nn.Linear(1, 1), nn.BatchNorm1d(1), nn.Embedding(1, 1, max_norm=1)
        )
        self.optimizer = torch.optim.SGD([self.model[0].weight, self.model[2].weight], momentum=0.9)
        self.model[0].weight.grad = torch.ones(1, 1)
        self.optimizer.step()

    def state_dict(self):
        return {"net": self.model.state_dict(), "solver": self.optimizer.state_dict()}

    def load_state_dict(self, saved):
        raise NotImplementedError


def test_tensors_inside_a_wrapper_have_their_roles():
    bundle = Bundle()
    roles = Roles({"all": bundle}, tree := {"all": bundle.state_dict()}, pack(tree))
    tensors = [path for path, leaf in entries(tree) if isinstance(leaf, torch.Tensor)]
    assert {path[-1]: roles.of(path) for path in tensors if roles.of(path)} == {
        **dict.fromkeys(["0.weight", "momentum_buffer"], "trained"),
        **dict.fromkeys(["0.bias", "1.weight", "1.bias"], "other"),
    }


def test_types_count_and_strides_do_not():
    square = torch.arange(4.0).view(2, 2)
    different = [
        *(1, 1.0, True, torch.tensor(1), [1], (1,), {1: 1}, {"1": 1}, Counter({1: 1}), [], {}),
        *(square, square.t(), square.double(), nn.Parameter(square)),
        *(argparse.Namespace(rate=1), argparse.Namespace(rate=2)),
    ]
    assert len({str(sums_of({"x": each})) for each in different}) == len(different)
    assert sums_of({"x": {1: square}}) == sums_of(
        {"x": OrderedDict({1: square.t().contiguous().t()})}
    )


class Merging:
    def __init__(self):
        self.scores = {}

    def state_dict(self):
        return dict(self.scores)

    def load_state_dict(self, saved):
        self.scores.update(saved)


def test_what_a_rollback_leaves_behind_is_named():
    store = store_of(state := ElasticState(history=Merging()))
    state.history.scores["late"] = 1
    with pytest.raises(StateMismatchError, match=r"value of state\.history\.late;"):
        store.roll_back()
