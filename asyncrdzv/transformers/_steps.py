"""The training data, in the shape that `Trainer`'s loop expects."""

from collections.abc import Iterator
from typing import Any

from asyncrdzv._adapters.streams import StreamLoader
from asyncrdzv.torch import ElasticLoader


class Steps:
    """Stands in for the loader. It yields whole steps, but counts micro-batches as `Trainer` does.

    That has one number of them for every step, so the length counts the most that a step can have.
    """

    def __init__(self, loader: ElasticLoader | StreamLoader) -> None:
        self.loader, self.dataset = loader, loader.dataset
        self._epoch = self._first = 0

    def __len__(self) -> int:
        return len(self.loader) * self.loader.most_micro_batches

    def set_epoch(self, epoch: int) -> None:
        self._epoch = epoch
        if hasattr(self.dataset, "set_epoch"):
            self.dataset.set_epoch(epoch)

    def skip(self, micro_batches: int) -> None:
        """In the next epoch only."""
        self._first = micro_batches // self.loader.most_micro_batches

    def __iter__(self) -> Iterator[list[tuple[Any, float]]]:
        first, self._first = self._first, 0
        return self.loader.steps(self._epoch, first)
