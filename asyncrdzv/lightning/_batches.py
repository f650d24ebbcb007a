"""The training data, in the shape that Lightning's loop expects: one batch for each step."""

import copy
import functools
import logging
import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any, SupportsFloat

import torch
from lightning.fabric.utilities.seed import pl_worker_init_function
from lightning.pytorch import Trainer
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    RandomSampler,
    SequentialSampler,
    default_convert,
)

from asyncrdzv._adapters.refusals import refuse
from asyncrdzv._adapters.streams import StreamLoader, check_dataset, is_stream
from asyncrdzv.torch import ElasticLoader

log = logging.getLogger("asyncrdzv")

CountItems = Callable[[Any], SupportsFloat]


class Batches:
    """Stands in for the user's loader, and yields the first micro-batch of each step.

    It has no place of its own: an epoch goes on from where the trainer's progress is.
    """

    def __init__(
        self, trainer: Trainer, loader: Any, batch_size: int, count_items: CountItems | None
    ) -> None:
        self._trainer, self._counts_items = trainer, count_items is not None
        if is_stream(loader):
            loader = DataLoader(loader, batch_size=None)
        self.loader: ElasticLoader | StreamLoader
        if isinstance(loader, DataLoader) and is_stream(loader.dataset):
            self.loader = _recut_stream(loader, batch_size, trainer.max_steps, count_items)
        else:
            self.loader = _recut(loader, batch_size, trainer.global_rank, count_items)
        self.dataset, self.batch_size = loader.dataset, loader.batch_size
        #: All micro-batches of the step whose first was yielded last, with their weights.
        self.step: list[tuple[Any, float]] = []

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> Iterator[Any]:
        # A generator, so this is read at the first batch: after any checkpoint has been loaded.
        done = self._trainer.fit_loop.epoch_loop.batch_progress.current.ready
        for step in self.loader.steps(self._trainer.current_epoch, done):
            if not (self.step or self._counts_items) and _has_token_labels(step[0][0]):
                log.warning(
                    "the labels are sequences; if the loss is a mean over tokens, give "
                    "ElasticTrainer a count_items, or the result depends on the world size"
                )
            self.step = step
            yield step[0][0]

    # With these two, Lightning does not warn that an epoch cannot be resumed.
    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        pass


def _recut_stream(
    loader: DataLoader[Any], batch_size: int, max_steps: int, count_items: CountItems | None
) -> StreamLoader:
    """Without a `batch_size` in the loader, a rank's whole share is one micro-batch."""
    if not loader.batch_size and loader.collate_fn is not default_convert:
        refuse("a collate_fn without a batch_size", "the batches are made for you", "give both")
    return StreamLoader(
        loader.dataset,
        batch_size,
        max_steps=max_steps,
        micro_batch_size=loader.batch_size or batch_size,
        collate_fn=loader.collate_fn if loader.batch_size else None,
        num_workers=loader.num_workers,
        count_items=count_items,
    )


def _recut(
    loader: Any, batch_size: int, rank: int, count_items: CountItems | None
) -> ElasticLoader:
    if not isinstance(loader, DataLoader):
        refuse(
            f"a {type(loader).__name__} as training data", "only one DataLoader can be dealt out"
        )
    check_dataset(loader.dataset)
    batches: Any = loader.batch_sampler
    if type(batches) is not BatchSampler:
        name = f"batch_sampler={type(batches).__name__}" if batches else "batch_size=None"
        refuse(name, "the batches are made for you")
    sampler: Any = batches.sampler
    seed = int(os.environ.get("PL_GLOBAL_SEED", 0))
    if type(sampler) is DistributedSampler:
        shuffle, seed = sampler.shuffle, sampler.seed
    elif type(sampler) in (RandomSampler, SequentialSampler) and _is_each_once(sampler):
        shuffle = type(sampler) is RandomSampler
    else:
        how = " (with replacement or num_samples)" * (type(sampler) is RandomSampler)
        refuse(f"this {type(sampler).__name__}{how}", "an epoch must have each sample once")
    if loader.worker_init_fn is None and int(os.environ.get("PL_SEED_WORKERS", 0)):
        loader = copy.copy(loader)
        loader.worker_init_fn = functools.partial(pl_worker_init_function, rank=rank)
    return ElasticLoader(
        loader,
        batch_size,
        micro_batch_size=batches.batch_size,
        shuffle=shuffle,
        seed=seed,
        drop_last=batches.drop_last,
        count_items=count_items,
    )


def _is_each_once(sampler: Any) -> bool:
    return not getattr(sampler, "replacement", False) and len(sampler) == len(sampler.data_source)


def _has_token_labels(batch: Any) -> bool:
    labels = batch.get("labels") if isinstance(batch, Mapping) else None
    return isinstance(labels, torch.Tensor) and labels.dim() > 1 and not labels.is_floating_point()
