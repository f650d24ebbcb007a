"""One stream of items over many epochs."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

from asyncrdzv.errors import ConfigError
from asyncrdzv.torch._data.sampler import whole

T = TypeVar("T")


class CyclingIterator(Iterator[T]):
    """Yields the items of `generator_fn(epoch)` for one epoch after another.

    The first epoch may be empty, as it is when a run resumes at an epoch's end. Any later empty
    one raises `ConfigError`.

    Args:
        n: Stop before this epoch. `None` never stops.
        generator_fn: Gives an epoch's items.
        start_epoch: The first epoch.

    Attributes:
        epoch: The epoch of the last item.
    """

    def __init__(
        self, n: int | None, generator_fn: Callable[[int], Iterable[T]], start_epoch: int = 0
    ) -> None:
        if not callable(generator_fn):
            raise ConfigError(
                "generator_fn must be a function of the epoch, such as `lambda epoch: loader`, "
                f"not a {type(generator_fn).__name__}"
            )
        self.epoch = self._first = whole("start_epoch", start_epoch)
        self._epochs: Iterator[int] = (
            itertools.count(self.epoch) if n is None else iter(range(self.epoch, whole("n", n)))
        )
        self._generator_fn = generator_fn
        self._items: Iterator[T] = iter(())

    def __next__(self) -> T:
        for item in self._items:
            return item
        for epoch in self._epochs:
            self.epoch, self._items = epoch, iter(self._generator_fn(epoch))
            for item in self._items:
                return item
            if epoch != self._first:
                raise ConfigError(
                    f"the source is empty in epoch {epoch}; generator_fn must give a fresh "
                    "iterable with at least one item, and call set_epoch on an ElasticSampler"
                )
        raise StopIteration
