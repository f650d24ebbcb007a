import itertools
import json
import random

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

from asyncrdzv import ConfigError
from asyncrdzv.torch import CyclingIterator, ElasticSampler

# A state as version 1 wrote it, and what follows it. Neither may ever change.
SAVED = """{"version": 1, "size": 14, "batch_size": 4, "shuffle": true, "seed": 7,
            "drop_last": false, "epoch": 2, "position": 4}"""
REST_OF_SAVED = [[1, 6, 9, 11, 0], [8, 3, 13, 7, 4]]


def world(state, world_size):
    samplers = [
        ElasticSampler(range(state["size"]), 1, num_replicas=world_size, rank=rank)
        for rank in range(world_size)
    ]
    for sampler in samplers:
        sampler.load_state_dict(state)
    return samplers


def test_a_saved_state_of_version_1_resumes_in_the_same_order():
    (sampler,) = world(json.loads(SAVED), 1)
    assert sampler.state_dict() == json.loads(SAVED)
    assert list(sampler) == REST_OF_SAVED


@pytest.mark.parametrize("seed", range(40))
def test_global_batches_are_the_same_under_any_changes_of_world_size(seed):
    rng = random.Random(seed)
    size, batch_size = rng.randint(5, 120), rng.randint(5, 17)
    drop_last = size >= batch_size and rng.random() < 0.3
    alone = ElasticSampler(range(size), batch_size, seed=seed, drop_last=drop_last)
    state, steps = alone.state_dict(), []
    while len(world(state, 1)[0]):
        samplers = world(state, rng.randint(1, 5))
        assert {len(list(sampler)) for sampler in samplers} == {len(alone) - len(steps)}
        together = zip(*(sampler.track(sampler) for sampler in samplers), strict=True)
        for shares in itertools.islice(together, rng.randint(0, 3)):
            assert all(shares)
            steps.append(sorted(itertools.chain(*shares)))
            means = [s.weight * sum(i) / len(i) for s, i in zip(samplers, shares, strict=True)]
            assert sum(means) / len(means) == pytest.approx(sum(steps[-1]) / len(steps[-1]))
        state = samplers[-1].state_dict()
    assert steps == [sorted(batch) for batch in alone]
    seen = list(itertools.chain(*steps))
    assert len(set(seen)) == len(seen) == (size - size % batch_size if drop_last else size)


@pytest.mark.parametrize(
    ("size", "drop_last", "batches"),
    [(18, False, [4, 4, 5, 5]), (18, True, [4] * 4), (7, False, [7]), (3, False, [3])],
)
def test_the_remainder(size, drop_last, batches):
    assert [len(batch) for batch in ElasticSampler(range(size), 4, drop_last=drop_last)] == batches


def test_seed_and_epoch_each_give_another_order():
    def order(seed, epoch):
        sampler = ElasticSampler(range(50), 50, seed=seed)
        sampler.set_epoch(epoch)
        return tuple(*sampler)

    assert len({order(seed, epoch) for seed in range(3) for epoch in range(3)}) == 9
    assert list(ElasticSampler(range(4), 2, shuffle=False)) == [[0, 1], [2, 3]]


@pytest.mark.parametrize("persistent", [False, True])
def test_prefetched_batches_do_not_count(persistent):
    sampler = ElasticSampler(range(40), 4)
    expected = list(sampler)
    loader = DataLoader(
        range(40), batch_sampler=sampler, num_workers=1, persistent_workers=persistent
    )
    first = [batch.tolist() for batch in itertools.islice(sampler.track(loader), 3)]
    assert sampler.position == 12
    sampler.set_epoch(0)
    assert first + [batch.tolist() for batch in sampler.track(loader)] == expected
    sampler.set_epoch(1)
    assert len(list(sampler.track(loader))) == 10


def test_a_loop_without_track_is_warned_once(caplog):
    sampler = ElasticSampler(range(8), 2)
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        tracked = ElasticSampler(range(8), 2)
        assert list(tracked.track(batch for batch in tracked)) == list(sampler) == list(sampler)
    finally:
        dist.destroy_process_group()
    assert caplog.text.count("track(loader)") == 1


@pytest.mark.parametrize(
    ("dataset", "arguments", "message"),
    [
        ([], {}, "dataset is empty"),
        (iter([1]), {}, "needs a length"),
        (range(9), {"batch_size": 0}, "batch_size must be a whole number, 1 or more"),
        (range(9), {"batch_size": 2.0}, "batch_size must be"),
        (range(3), {"drop_last": True}, "would drop all 3"),
        (range(9), {"rank": 1}, "num_replicas must be"),
        (range(9), {"rank": 2, "num_replicas": 2}, "rank must be below"),
        (range(9), {"rank": 0, "num_replicas": 5}, "batch of 4 leaves some of the 5 ranks"),
    ],
)
def test_bad_arguments(dataset, arguments, message):
    with pytest.raises(ConfigError, match=message):
        iter(ElasticSampler(dataset, **{"batch_size": 4} | arguments))


def test_a_loader_that_would_miscount_is_refused():
    sampler = ElasticSampler(range(9), 3)
    with pytest.raises(ConfigError, match="batch_sampler=sampler"):
        next(sampler.track(DataLoader(range(9), sampler=sampler, batch_size=2)))
    with pytest.raises(ConfigError, match="in_order"):
        next(sampler.track(DataLoader(range(9), batch_sampler=sampler, in_order=False)))
    whole_batches = DataLoader(torch.arange(9), sampler=sampler, batch_size=None)
    assert [batch.tolist() for batch in sampler.track(whole_batches)] == list(
        ElasticSampler(range(9), 3)
    )


@pytest.mark.parametrize(
    ("state", "message"),
    [
        ({"version": 2}, "version 2.*upgrade"),
        ({"epoch": 1}, "lacks version, size"),
        (json.loads(SAVED) | {"size": 15}, "for 15 samples, but this dataset has 14"),
        (json.loads(SAVED) | {"position": 15}, "damaged"),
        (json.loads(SAVED) | {"seed": "x"}, "seed must be"),
    ],
)
def test_a_bad_state_changes_nothing(state, message):
    sampler = ElasticSampler(range(14), 2)
    before = sampler.state_dict()
    with pytest.raises(ConfigError, match=message):
        sampler.load_state_dict(state)
    assert sampler.state_dict() == before


def test_cycling_counts_epochs_as_torch_does():
    items = CyclingIterator(3, lambda epoch: [(epoch, "a"), (epoch, "b")], start_epoch=1)
    assert list(items) == [(1, "a"), (1, "b"), (2, "a"), (2, "b")]
    assert items.epoch == 2


def test_cycling_is_endless():
    items = CyclingIterator(None, lambda epoch: [epoch])
    assert list(itertools.islice(items, 5000)) == list(range(5000))


def test_cycling_resumes_at_the_end_of_an_epoch():
    sampler = ElasticSampler(range(4), 2, shuffle=False)
    list(sampler.track(sampler))

    def batches(epoch):
        sampler.set_epoch(epoch)
        return sampler.track(sampler)

    assert next(CyclingIterator(None, batches, sampler.epoch)) == [0, 1]
    assert sampler.epoch == 1


def test_cycling_refuses_an_empty_source():
    with pytest.raises(ConfigError, match="source is empty"):
        next(CyclingIterator(None, lambda epoch: []))
    with pytest.raises(ConfigError, match="function of the epoch"):
        CyclingIterator(None, [1, 2])
