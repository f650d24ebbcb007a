"""Evaluation with the values of one process.

Accelerate fills the last batches up with the dataset's first samples, so that each rank has a full
one. It drops their predictions again, but a batch's loss and TRL's metrics would include them.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from accelerate import Accelerator
from torch.utils.data import IterableDataset

from asyncrdzv.transformers import _gathers
from asyncrdzv.transformers._trl import Metrics

#: Called with a batch, and whether only its loss is wanted
Predict = Callable[[Any, bool], tuple[Any, ...]]


def step(predict: Predict, inputs: Any, accelerator: Accelerator, metrics: Metrics) -> Any:
    """The loss, logits and labels of a batch, without the loss of samples that fill it up."""

    def run(batch: Any, is_short: bool, counts: bool) -> tuple[Any, ...]:
        if not metrics:
            return predict(batch, is_short)
        with _gathers.of_this_rank(accelerator):  # They are pooled after the last batch.
            result = predict(batch, is_short)
        if not counts:
            metrics.forget_last_evaluated()
        return result

    loop, ranks = accelerator.gradient_state, accelerator.num_processes
    if not (ranks > 1 and loop.end_of_dataloader and loop.remainder > 0):
        return run(inputs, is_short=False, counts=True)
    size = loop.active_dataloader.total_batch_size // ranks
    short_rank, samples = divmod(loop.remainder, size)
    short = _short_batch(loop.active_dataloader, inputs, size, samples) if samples else None
    is_ours = samples > 0 and accelerator.process_index == short_rank
    counts = accelerator.process_index < short_rank or (is_ours and short is None)
    loss, *rest = run(inputs, is_short=False, counts=counts)
    if short is not None and loss is not None:
        # On every rank, since a forward pass may make collectives.
        short_loss = run(short, is_short=True, counts=is_ours)[0]
        loss = short_loss if is_ours else loss
    return loss, *rest


def _short_batch(loader: Any, inputs: Any, size: int, samples: int) -> Any:
    """The last batch without its filling, or `None` if there is no telling what a sample is."""
    if isinstance(inputs, Mapping) and all(
        isinstance(each, torch.Tensor) and each.shape[:1] == (size,) for each in inputs.values()
    ):
        return {name: each[:samples] for name, each in inputs.items()}
    dataset = loader.dataset
    if isinstance(dataset, IterableDataset):
        return None
    return loader.collate_fn([dataset[n] for n in range(len(dataset) - samples, len(dataset))])
