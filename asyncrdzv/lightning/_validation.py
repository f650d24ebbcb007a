"""Validation in which each sample counts once, at any world size."""

from collections.abc import Iterator
from typing import Any

from torch.utils.data import BatchSampler, DataLoader, DistributedSampler


def drop_repeats(loader: DataLoader[Any]) -> None:
    """For a loader that Lightning has made with its `DistributedSampler`."""
    batches = loader.batch_sampler
    if type(batches) is BatchSampler and not batches.drop_last:
        vars(loader)["batch_sampler"] = _EachOnce(batches.sampler, batches.batch_size, False)


class _EachOnce(BatchSampler):
    """Leaves out the sample with which a `DistributedSampler` fills a short share.

    Every rank keeps its number of batches, since `validation_step` may make collectives.
    """

    sampler: DistributedSampler[Any]

    def __iter__(self) -> Iterator[list[int]]:
        batches, sampler = list(super().__iter__()), self.sampler
        share = len(range(sampler.rank, len(sampler.dataset), sampler.num_replicas))  # type: ignore[arg-type]
        if len(batches) <= share < len(sampler):
            batches[-1].pop()
            batches[-1] = batches[-1] or [batches[-2].pop()]
        return iter(batches)
