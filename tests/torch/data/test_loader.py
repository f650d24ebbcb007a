import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

from asyncrdzv import ConfigError
from asyncrdzv.torch import ElasticLoader, ElasticSampler
from asyncrdzv.torch._data import place


def loader_of(monkeypatch, rank, world_size, size, batch_size, most, **options):
    monkeypatch.setattr(dist, "is_initialized", lambda: True)
    monkeypatch.setattr(dist, "get_rank", lambda: rank)
    monkeypatch.setattr(dist, "get_world_size", lambda: world_size)
    monkeypatch.setattr(place, "_places", {})  # As in a new group.
    plain = DataLoader(range(size), collate_fn=list)
    return ElasticLoader(plain, batch_size, micro_batch_size=most, seed=3, **options)


@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize("most", [1, 2, 4, 100])
@pytest.mark.parametrize("world_size", [1, 2, 3, 8])
def test_its_steps_are_the_samplers_at_any_world_size(monkeypatch, world_size, most, drop_last):
    sampler = ElasticSampler(range(43), 8, seed=3, drop_last=drop_last)
    sampler.set_epoch(2)
    batches = list(sampler)
    loaders = [
        loader_of(monkeypatch, rank, world_size, 43, 8, most, drop_last=drop_last)
        for rank in range(world_size)
    ]
    assert {len(loader) for loader in loaders} == {len(batches)}
    steps = list(zip(*(loader.steps(2, first=1) for loader in loaders), strict=True))
    for batch, ranks in zip(batches[1:], steps, strict=True):
        pieces = [piece for rank in ranks for piece in rank]
        assert sorted(index for samples, _ in pieces for index in samples) == sorted(batch)
        assert max(len(samples) for samples, _ in pieces) <= most
        mean = sum(weight * sum(samples) / len(samples) for samples, weight in pieces) / world_size
        assert mean == pytest.approx(sum(batch) / len(batch))
        assert most == 1 or len(set(map(len, ranks))) == 1
    assert max(len(rank) for step in steps for rank in step) == loaders[0].most_micro_batches


def test_it_refuses_what_it_cannot_deal_out():
    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter([1])

    for loader, message in [
        (DataLoader(Stream()), "Stream is an IterableDataset"),
        ([1, 2], "needs one DataLoader"),
        (DataLoader(range(9), in_order=False), "in_order"),
    ]:
        with pytest.raises(ConfigError, match=message):
            ElasticLoader(loader, 4, micro_batch_size=2)
