"""An ordinary `DataLoader`, recut into steps that are the same at any world size."""

import itertools
import math
from collections.abc import Callable, Iterator, Sized
from typing import Any, SupportsFloat, cast

import torch.distributed as dist
from torch.utils.data import DataLoader, IterableDataset

from asyncrdzv.errors import ConfigError
from asyncrdzv.torch._c10d.sums import sum_of_ranks
from asyncrdzv.torch._data.sampler import ElasticSampler, whole

_KEPT = (
    *("collate_fn", "generator", "in_order", "multiprocessing_context", "num_workers"),
    *("persistent_workers", "pin_memory", "prefetch_factor", "timeout", "worker_init_fn"),
)


class ElasticLoader:
    """Loads the global batches of an `ElasticSampler`, in pieces that fit on a device.

    It keeps no place of its own: say which step you want. Make it anew for each process group.

    Args:
        loader: Gives the dataset, the collate function and the workers' settings. Its sampler is
            not used.
        batch_size: The samples in one step of all ranks together.
        micro_batch_size: The most samples in one micro-batch.
        shuffle: As for `ElasticSampler`.
        seed: As for `ElasticSampler`.
        drop_last: As for `ElasticSampler`.
        count_items: If the loss is not a mean over samples: says how many items, such as tokens,
            a micro-batch's loss is the mean over. With it, taking a step is a collective.

    Attributes:
        dataset: That of `loader`.
        settings: Plain values that fix the samples of every step. Compare them when you resume.
        most_micro_batches: No rank has more in any step.
    """

    def __init__(
        self,
        loader: DataLoader[Any],
        batch_size: int,
        *,
        micro_batch_size: int,
        shuffle: bool = True,
        seed: int = 0,
        drop_last: bool = False,
        count_items: Callable[[Any], SupportsFloat] | None = None,
    ) -> None:
        if not isinstance(loader, DataLoader):
            raise ConfigError(
                f"elastic training needs one DataLoader, not a {type(loader).__name__}"
            )
        if isinstance(loader.dataset, IterableDataset):
            raise ConfigError(
                f"{type(loader.dataset).__name__} is an IterableDataset, whose samples cannot be "
                "dealt out anew after a regroup; use a dataset with a length and indices"
            )
        if not loader.in_order:
            raise ConfigError("batches must come in order; remove in_order=False")
        if count_items is not None and not callable(count_items):
            raise ConfigError(f"count_items must be a function, not a {type(count_items).__name__}")
        self.dataset, self._count_items = loader.dataset, count_items
        self._micro_batches = _MicroBatchSampler(
            cast(Sized, self.dataset),
            batch_size,
            whole("micro_batch_size", micro_batch_size, least=1),
            shuffle=shuffle,
            seed=seed,
            drop_last=drop_last,
        )
        self._loader = DataLoader(
            self.dataset,
            batch_sampler=self._micro_batches,
            **{name: getattr(loader, name) for name in _KEPT},
        )
        saved = self._micro_batches.state_dict()
        self.settings = {
            name: saved[name] for name in ("size", "batch_size", "shuffle", "seed", "drop_last")
        }
        self.most_micro_batches = self._micro_batches.count(max(self._micro_batches.sizes))

    def __len__(self) -> int:
        """The steps in an epoch."""
        return len(self._micro_batches.sizes)

    def steps(self, epoch: int, first: int = 0) -> Iterator[list[tuple[Any, float]]]:
        """Yield each step of `epoch` from the `first` on, as a list of `(micro_batch, weight)`.

        Add up the gradients of each mean loss times its weight. DDP's average of those sums is
        then the gradient of the mean over the global batch.
        """
        steps = self._micro_batches.steps(
            self._loader, whole("epoch", epoch), whole("first", first)
        )
        return map(self._weigh, steps)

    def _weigh(self, step: list[tuple[Any, float]]) -> list[tuple[Any, float]]:
        if self._count_items is None:
            return step
        counts = [float(self._count_items(batch)) for batch, _ in step]
        # The mean over all ranks, which is the same whether or not some have the same samples.
        ranks = dist.get_world_size() if dist.is_initialized() else 1
        even_share = (sum_of_ranks(sum(counts)) or 1) / ranks
        return [(batch, count / even_share) for (batch, _), count in zip(step, counts, strict=True)]


class _MicroBatchSampler(ElasticSampler):
    """The batch sampler, which cuts this rank's share of each global batch into micro-batches."""

    def __init__(self, dataset: Sized, batch_size: int, most: int, **options: Any) -> None:
        super().__init__(dataset, batch_size, **options)
        self._most, self._tracked = most, True
        self._rank, self.world_size = self._place = self._rank_and_world_size()
        #: Of each global batch in an epoch.
        self.sizes = [end - start for start, end in self._spans(0)]

    def count(self, size: int) -> int:
        """How many micro-batches the largest share of a global batch needs."""
        return math.ceil(size / (self.world_size * self._most))

    def steps(
        self, loader: DataLoader[Any], epoch: int, first: int
    ) -> Iterator[list[tuple[Any, float]]]:
        self.epoch, self.position = epoch, sum(self.sizes[:first])
        batches = self._start(loader)
        for size in self.sizes[first:]:
            yield [
                (next(batches), (end - start) * self.world_size / size)
                for start, end in self._pieces(size)
            ]

    def __iter__(self) -> Iterator[list[int]]:
        shares = zip(super().__iter__(), self._spans(self.position), strict=True)
        return (
            share[start:end]
            for share, (first, last) in shares
            for start, end in self._pieces(last - first)
        )

    def _pieces(self, size: int) -> Iterator[tuple[int, int]]:
        """Every rank makes as many, if it has the samples, since a forward may be a collective."""
        share = len(range(self._rank, size, self.world_size))
        count = min(share, self.count(size))
        return itertools.pairwise(share * number // count for number in range(count + 1))
