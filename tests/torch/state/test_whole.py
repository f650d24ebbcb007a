"""The state comes back whole: after a rollback, at a newcomer and from a checkpoint alike."""

import copy
import io

import numpy
import pytest
import torch
from torch import nn

from asyncrdzv import ConfigError
from asyncrdzv.torch import ElasticSampler, ElasticState
from asyncrdzv.torch._checkpoint import format as checkpoint_format
from asyncrdzv.torch._checksum import checksum
from asyncrdzv.torch._tensors.packing import Layout, Packed
from tests.torch.state.stores import load, store_of


@pytest.fixture(params=["rollback", "newcomer", "checkpoint"])
def comes_back(request, tmp_path):
    """Makes a state, lets `grow` and a commit follow, and gets that commit back in some way."""

    def route(make, grow, spoil=lambda state: None):
        grow(state := make())
        store, expected = store_of(state), checksum(state.state_dict())
        if request.param == "rollback":
            spoil(state)
            store.roll_back()
        else:
            packed = store.snapshot.packed
            if request.param == "checkpoint":
                checkpoint_format.write(tmp_path, packed, [], {})
                packed, _ = checkpoint_format.read(tmp_path)
            state = make()
            load(store_of(state), Packed(Layout.load(packed.layout.dump()), packed.blocks))
        assert checksum(state.state_dict()) == expected
        return state

    route.name = request.param
    return route


def network(**options):
    model = nn.Sequential(nn.Conv2d(2, 4, 3), nn.Dropout(), nn.Conv2d(4, 4, 2), nn.Conv2d(4, 4, 2))
    return ElasticState(model=model, optimizer=torch.optim.Adam(model.parameters(), **options))


def step(state):
    dtype = state.model[0].weight.dtype
    state.model(torch.ones(1, 2, 6, 6, dtype=dtype)).sum().backward()
    state.optimizer.step()
    state.optimizer.zero_grad()


def test_strides_and_dtypes(comes_back):
    def grow(state):
        state.model.to(torch.float64, memory_format=torch.channels_last)
        step(state)

    def spoil(state):
        state.model.to(torch.float16, memory_format=torch.contiguous_format)

    state = comes_back(lambda: network(fused=True), grow, spoil)
    weight = state.model[0].weight
    assert weight is state.optimizer.param_groups[0]["params"][0]
    for tensor in weight, state.optimizer.state[weight]["exp_avg"]:
        assert (tensor.dtype, tensor.stride()) == (torch.float64, (18, 1, 6, 2))


def test_an_optimizers_own_dtypes_and_text(comes_back):
    def make():
        weight = nn.Parameter(torch.ones(3, dtype=torch.bfloat16))
        return ElasticState(weight=weight, optimizer=torch.optim.SGD([weight]))

    def grow(state):
        state.optimizer.state[state.weight] |= {"master": torch.full([3], 1.0001), "kind": "slow"}

    state = comes_back(make, grow)
    kept = state.optimizer.state[state.weight]
    assert (kept["master"].tolist(), kept["kind"]) == (torch.full([3], 1.0001).tolist(), "slow")


def test_shared_memory(comes_back):
    def grow(state):
        flat = torch.arange(12.0)
        state.parts = {
            "flat": flat,
            "grid": flat.view(3, 4).t(),
            "bits": flat[2:].view(torch.int32),
        }
        state.wide = torch.ones(1).expand(5)
        state.first = state.model[0].weight

    state = comes_back(network, grow)
    state.parts["flat"].zero_()
    assert state.parts["grid"].sum() == state.parts["bits"].sum() == 0
    assert (state.parts["grid"].stride(), state.wide.stride()) == ((1, 4), (0,))
    assert state.first is state.model[0].weight


def test_tied_weights_at_an_odd_address_as_in_a_mapped_file(comes_back):
    def make():
        model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
        memory = torch.frombuffer(bytearray(17), dtype=torch.float32, offset=1)
        model[0].weight = model[1].weight = nn.Parameter(memory.view(2, 2))
        return ElasticState(model=model)

    def fill(value):
        return lambda state: state.model[0].weight.data.fill_(value)

    state = comes_back(make, fill(3), fill(4))
    assert state.model[1].weight.tolist() == [[3, 3], [3, 3]]


def test_weights_that_were_tied_or_untied_during_training(comes_back):
    def make():
        state = network()
        state.model[3].bias = state.model[2].bias
        return state

    def grow(state):
        state.model[3].weight = state.model[2].weight
        state.model[3].bias = nn.Parameter(torch.full([4], 7.0))
        state.optimizer = torch.optim.Adam(state.model.parameters())
        step(state)

    state = comes_back(make, grow, lambda state: setattr(state.model[3], "weight", None))
    assert state.model[3].weight is state.model[2].weight
    assert state.model[3].bias is not state.model[2].bias
    assert [*map(id, state.optimizer.param_groups[0]["params"])] == [
        *map(id, state.model.parameters())
    ]


def test_parameters_in_a_list_stay_the_optimizers(comes_back):
    def make():
        weights = [torch.rand(2, requires_grad=True), nn.Parameter(torch.rand(2))]
        return ElasticState(weights=weights, optimizer=torch.optim.SGD(weights))

    state = comes_back(make, lambda state: None, lambda state: state.weights[0].sum().backward())
    assert [*map(id, state.weights)] == [*map(id, state.optimizer.param_groups[0]["params"])]
    assert state.weights[0].grad is None


def test_a_copy_that_began_as_the_models_own_tensors_parts_from_it(comes_back):
    def make():
        state = network()
        return ElasticState(model=state.model, best=state.model[0].bias.data)

    state = comes_back(make, lambda state: setattr(state, "best", torch.full([4], 9.0)))
    assert state.best.tolist() == [9] * 4 != state.model[0].bias.tolist()


def test_a_slice_of_the_dataset_is_not_written_over():
    dataset = torch.arange(8)
    state = ElasticState()
    state.batch = dataset[:4]
    store = store_of(state)
    state.batch = dataset[4:]
    store.roll_back()
    assert (state.batch.tolist(), dataset.tolist()) == ([0, 1, 2, 3], [*range(8)])


def freeze(state):
    state.model[1].eval()
    state.model[0].requires_grad_(False)


def assert_frozen(state):
    assert [layer.training for layer in state.model] == [True, False, True, True]
    assert [each.requires_grad for each in state.model.parameters()] == [False] * 2 + [True] * 4


def test_modes_and_frozen_parameters(comes_back):
    assert_frozen(comes_back(network, freeze, lambda s: s.model.eval().requires_grad_(True)))


def through_a_file(state):
    torch.save(state.state_dict(), file := io.BytesIO())
    file.seek(0)
    return torch.load(file, weights_only=True)


def test_modes_and_frozen_parameters_are_in_a_file_of_the_users_own():
    freeze(saved := network())
    (state := network()).load_state_dict(through_a_file(saved))
    assert_frozen(state)


def test_a_group_and_buffers_that_were_added(comes_back):
    def make():
        model = network().model
        model.register_buffer("queue", torch.empty(0))
        return ElasticState(model=model, optimizer=torch.optim.Adam(model[3].parameters()))

    def grow(state):
        state.optimizer.add_param_group({"params": state.model[0].parameters(), "lr": 0.5})
        state.model.queue = torch.ones(3)
        state.model[0].register_buffer("mask", torch.ones(2))
        step(state)

    def spoil(state):
        state.optimizer.add_param_group({"params": state.model[2].parameters()})
        state.model.append(nn.Linear(1, 1))
        state.model.queue.resize_(9)
        state.model[0].weight.data = torch.ones(1)

    state = comes_back(make, grow, spoil)
    _, added = state.optimizer.param_groups
    assert (added["lr"], len(state.model), state.model.queue.tolist()) == (0.5, 4, [1] * 3)
    assert added["params"][0] is state.model[0].weight
    step(state)


@pytest.mark.parametrize(
    "grow",
    [
        lambda state: state.model.append(nn.Linear(1, 1)),
        lambda state: setattr(state.model[0], "bias", nn.Parameter(torch.ones(9))),
        lambda state: setattr(state, "optimizer", torch.optim.SGD(state.model.parameters())),
    ],
    ids=["a layer", "a size", "another optimizer"],
)
def test_growth_that_only_its_own_process_can_repeat_is_refused_elsewhere(comes_back, grow):
    if comes_back.name == "rollback":
        comes_back(network, grow)
    else:
        with pytest.raises(ConfigError, match=r"(?s)state\.\w+ cannot take.*before run_elastic"):
            comes_back(network, grow)


def test_a_model_can_grow_in_a_hook(comes_back):
    def catch_up(model, saved, *_):
        if "4.weight" in saved and len(model) == 4:
            model.append(nn.Linear(1, 1))

    def make():
        state = network()
        state.model.register_load_state_dict_pre_hook(catch_up)
        return state

    def grow(state):
        state.model.append(nn.Linear(1, 1))
        state.optimizer.add_param_group({"params": state.model[4].parameters()})

    state = comes_back(make, grow)
    assert state.optimizer.param_groups[1]["params"][0] is state.model[4].weight


def test_a_scaler_forgets_a_step_that_was_half_done():
    state = network()
    state.scaler = torch.amp.GradScaler("cpu", init_scale=8.0)
    store = store_of(state)
    for _ in range(2):
        store.roll_back()
        state.scaler.scale(state.model(torch.ones(1, 2, 6, 6)).sum()).backward()
        state.scaler.unscale_(state.optimizer)
    assert state.scaler.get_scale() == 8


class Tagged(torch.Tensor):
    """A subclass that has memory of its own."""


class Unknown(torch.Tensor):
    pass


torch.serialization.add_safe_globals([Tagged])


def test_a_subclass_with_attributes(comes_back):
    def grow(state):
        state.scores = [torch.arange(4.0).as_subclass(Tagged)]
        state.scores[0].unit = "m"

    (score,) = comes_back(ElasticState, grow, lambda state: state.scores[0].zero_()).scores
    assert (type(score), score.unit, score.tolist()) == (Tagged, "m", [0, 1, 2, 3])


@pytest.mark.parametrize("kind", ["AdamW8bit", "AdamW4bit", "AdamWFp8"])
def test_quantized_moments_give_the_same_next_step(comes_back, kind):
    from torchao import optim

    def make():
        torch.manual_seed(0)
        model = nn.Linear(64, 64, bias=False).bfloat16()
        return ElasticState(model=model, optimizer=getattr(optim, kind)(model.parameters(), 0.1))

    def take_a_step(state):
        state.model.weight.grad = state.model.weight.detach().sin()
        with torch.compiler.set_stance("force_eager"):
            state.optimizer.step()

    state, twin = comes_back(make, take_a_step, take_a_step), make()
    for each in state, twin, twin:
        take_a_step(each)
    assert type(state.optimizer.state[state.model.weight]["exp_avg"]).__name__[:10] == "OptimState"
    assert torch.equal(state.model.weight, twin.model.weight)


def test_a_subclass_that_is_not_allowed_is_refused_with_advice_that_works():
    state = ElasticState(value=torch.ones(1).as_subclass(Unknown))
    with pytest.raises(ConfigError, match=r"holds a Unknown.*add_safe_globals"):
        state.commit()
    with torch.serialization.safe_globals([Unknown]):
        state.commit()


ODD_VALUES = {
    "numbers": [numpy.mean([1.0, 2.0]), numpy.int64(3), numpy.bool_(True), numpy.array(2.5), 1j],
    "keys": {numpy.int64(1): "one", "1": torch.ones(1), (2, "b"): None},
    "dots": {"a.b": torch.ones(1), "a": {"b": torch.zeros(1)}},
    "empty": [b"", {}, (), set(), torch.empty(0, 2), {"deep": []}],
    "nested": ({"x": (torch.ones(2), 2**200)}, {"p", "q"}, torch.Size([2]), torch.float16),
    "sparse": torch.eye(3).to_sparse(),
    "conjugate": torch.tensor([1j]).conj(),
}


def test_whatever_a_commit_takes_comes_back(comes_back):
    state = comes_back(ElasticState, lambda state: vars(state).update(copy.deepcopy(ODD_VALUES)))
    assert state.numbers == [1.5, 3, True, 2.5, 1j]
    assert state.dots["a.b"] == 1 != state.dots["a"]["b"]


def test_whatever_a_commit_takes_loads_from_a_file():
    saved, state = ElasticState(**ODD_VALUES), ElasticState()
    saved.commit()
    state.load_state_dict(through_a_file(saved))
    assert checksum(state.state_dict()) == checksum(saved.state_dict())


@pytest.mark.parametrize(
    ("value", "message"),
    [(2**5000, "holds a int"), (numpy.ones(2), "holds a ndarray"), (nn.LazyLinear(1), "lazy")],
    ids=["long", "array", "lazy"],
)
def test_what_would_not_load_is_refused_and_spoils_no_commit(value, message):
    state = ElasticState(first=torch.zeros(1))
    store = store_of(state)
    state.first += 1
    state.last = value
    with pytest.raises(ConfigError, match=message):
        store.keep()
    store.roll_back()
    assert state.first == 0


def test_a_checksum_sees_order_and_strides_but_not_the_order_of_keys():
    square = torch.arange(4.0).view(2, 2)
    different = [square, square.t(), square.t().contiguous(), square.double(), square.view(4)]
    assert len(set(map(checksum, different))) == len(different)
    assert checksum({"a": 1, "b": {2, 3}}) == checksum({"b": {3, 2}, "a": 1})


def loop_of_the_manual(state, commit):
    for epoch in range(state.sampler.epoch, 3):
        state.sampler.set_epoch(epoch)
        for batch in state.sampler.track(state.sampler):
            state.log.append(len(batch))
            commit()
        state.log.append("between")
        commit()


def loop_that_counts_epochs_itself(state, commit):
    for state.epoch in range(state.epoch, 3):  # noqa: B020
        state.sampler.set_epoch(state.epoch)
        for batch in state.sampler.track(state.sampler):
            state.log.append(len(batch))
        state.best = state.epoch
        commit()


def loop_with_a_leftover_step(state, commit):
    for epoch in range(state.sampler.epoch, 3):
        state.sampler.set_epoch(epoch)
        if batches := list(state.sampler.track(state.sampler)):
            state.optimizer.step()
            state.log.append(len(batches))
            commit()
        state.log.append("between")
        commit()


def loop_that_commits_before_the_work(state, commit):
    for epoch in range(state.sampler.epoch, 3):
        state.sampler.set_epoch(epoch)
        for batch in state.sampler.track(state.sampler):
            state.log.append(len(batch))
        commit()
        state.log.append("between")


@pytest.mark.parametrize(
    "loop",
    [
        loop_of_the_manual,
        loop_that_commits_before_the_work,
        loop_that_counts_epochs_itself,
        loop_with_a_leftover_step,
    ],
)
def test_going_on_from_any_commit_does_all_work_once(loop):
    def make():
        optimizer = torch.optim.SGD([nn.Parameter(torch.ones(1))])
        return ElasticState(
            sampler=ElasticSampler(range(8), 4), optimizer=optimizer, log=[], epoch=0
        )

    whole, saved = make(), []
    loop(whole, lambda: (saved.append(through_a_file(whole)), whole.commit()))
    for each in saved:
        (state := make()).load_state_dict(each)
        state.load_state_dict(through_a_file(state))
        loop(state, state.commit)
        assert state.log == whole.log
