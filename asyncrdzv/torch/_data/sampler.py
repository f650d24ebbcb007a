"""A batch sampler whose place in the epoch does not depend on the world size."""

import hashlib
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sized
from numbers import Integral
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, Sampler

from asyncrdzv._runtime import log
from asyncrdzv.errors import ConfigError
from asyncrdzv.torch._data import accelerated, workers
from asyncrdzv.torch._data.epoch_end import EpochEnd, remove_spent_hooks
from asyncrdzv.torch._data.place import data_place

T = TypeVar("T")

_VERSION = 1
_FIELDS = ("size", "batch_size", "shuffle", "seed", "drop_last", "epoch", "position")

#: All that this process has, and its streams.
samplers: weakref.WeakSet[object] = weakref.WeakSet()


class ElasticSampler(Sampler[list[int]]):
    """Splits each global batch among the ranks that are there.

    Give it to a `DataLoader` as `batch_sampler`, and loop over `sampler.track(loader)`. The global
    batches depend only on the seed and the epoch, so each sample is seen once in an epoch,
    whatever happens to the world size, and all ranks take the same number of steps.

    Args:
        dataset: Anything with a length.
        batch_size: The samples in one step of all ranks together. At least the world size.
        shuffle: Whether each epoch has an order of its own.
        seed: Fixes those orders.
        drop_last: Leave out the samples that do not fill a batch. By default they are spread
            over the epoch's last steps.
        num_replicas: The world size. By default that of the process group at the time, or 1.
            The ranks of an attached model's tensor-parallel group count as one.
        rank: This process's rank; give it together with `num_replicas`.

    Attributes:
        epoch: The present epoch, from 0.
        position: How many of its samples all ranks together have taken.
        weight: For the batch that `track` last gave: this rank's share, over an even share.
            Multiply a mean loss by it, and DDP's average is the mean over the global batch.
    """

    def __init__(
        self,
        dataset: Sized,
        batch_size: int,
        *,
        shuffle: bool = True,
        seed: int = 0,
        drop_last: bool = False,
        num_replicas: int | None = None,
        rank: int | None = None,
    ) -> None:
        if not isinstance(dataset, Sized):
            raise ConfigError(f"the dataset needs a length; a {type(dataset).__name__} has none")
        samplers.add(self)
        self._size = len(dataset)
        self._place = None
        if num_replicas is not None or rank is not None:
            self._place = whole("rank", rank), whole("num_replicas", num_replicas, least=1)
            if self._place[0] >= self._place[1]:
                raise ConfigError(f"rank must be below num_replicas ({num_replicas}), not {rank}")
        self._configure(batch_size, shuffle, seed, drop_last)
        self._tracked = False
        self._end: EpochEnd | None = None
        self.epoch = self.position = 0
        self.weight = 1.0

    def set_epoch(self, epoch: int) -> None:
        """Go to the start of `epoch`. If that is the present one, keep the place in it."""
        if self._end and whole("epoch", epoch) == self._end.epoch:
            self.epoch, self.position = self._end.epoch, self._end.position
        elif whole("epoch", epoch) != self.epoch:
            self.epoch, self.position = int(epoch), 0
        self._end = None

    def track(self, loader: Iterable[T]) -> Iterator[T]:
        """Yield the rest of the epoch from `loader`, moving `position` past each batch.

        A batch counts when the loop gets it, not when the loader fetches it ahead. An
        `ElasticState` that has changed since the loop's end resumes in the next epoch.
        """
        if isinstance(loader, DataLoader):
            source = accelerated.undo_split(loader, self.epoch)
            if source is not self:
                raise ConfigError("make the DataLoader with batch_sampler=sampler")
            if not loader.in_order:
                raise ConfigError("batches must come in order; remove in_order=False")
        self._tracked, self._end = True, None
        remove_spent_hooks()
        rank, world_size = self._rank_and_world_size()
        for batch, (start, end) in zip(
            self._start(loader), self._spans(self.position), strict=True
        ):
            self.position = end
            self.weight = len(range(start + rank, end, world_size)) * world_size / (end - start)
            yield batch
        self._end = EpochEnd(self.epoch, self.position, self)
        self._end.watch_optimizers()

    def __iter__(self) -> Iterator[list[int]]:
        """This rank's indices for each remaining step. Iterating moves nothing."""
        if not self._tracked:
            accelerated.refuse_split()
        rank, world_size = self._rank_and_world_size()
        if (smallest := min(self.batch_size, self._size)) < world_size:
            raise ConfigError(
                f"a global batch of {smallest} leaves some of the {world_size} ranks without a "
                "sample; batch_size and the dataset must be at least the world size"
            )
        order, spans = self._order(), self._spans(self.position)

        def batches() -> Iterator[list[int]]:
            if not self._tracked and dist.is_initialized():
                self._tracked = True
                log.warning("ElasticSampler keeps its place only in a loop over its track(loader)")
            for start, end in spans:
                yield order[start + rank : end : world_size].tolist()

        return batches()

    def __len__(self) -> int:
        """The steps left in this epoch."""
        return self._steps(self._size - self.position)

    def state_dict(self) -> dict[str, int]:
        """The settings and the place, as plain numbers. All ranks have the same."""
        saved = {"version": _VERSION, "size": self._size}
        saved |= {name: getattr(self, name) for name in _FIELDS[1:]}
        if end := epoch_end_of(self):
            saved |= {"epoch": end.epoch, "position": end.position}
        return saved

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Take the settings and the place from `state_dict`, at any world size."""
        if (version := state_dict.get("version", _VERSION)) != _VERSION:
            raise ConfigError(
                f"the sampler's state has version {version!r}, and this asyncrdzv reads "
                f"{_VERSION}; upgrade asyncrdzv"
            )
        if missing := [name for name in ("version", *_FIELDS) if name not in state_dict]:
            raise ConfigError(f"not an ElasticSampler's state: it lacks {', '.join(missing)}")
        size, batch_size, shuffle, seed, drop_last, epoch, position = map(state_dict.get, _FIELDS)
        if size != self._size:
            raise ConfigError(
                f"the sampler's state is for {size} samples, but this dataset has {self._size}; "
                "use the same dataset on every node"
            )
        epoch, position = whole("epoch", epoch), whole("position", position)
        if position > self._size:
            raise ConfigError(f"the sampler's state is damaged: position {position} of {size}")
        self._configure(batch_size, shuffle, seed, drop_last)
        self.epoch, self.position, self._end = epoch, position, None

    def _start(self, loader: Iterable[T]) -> Iterator[T]:
        """`iter(loader)`, which draws a seed, so that a resumed run draws what others do."""
        if not isinstance(loader, DataLoader):
            return iter(loader)
        if self.position == 0 and not loader.persistent_workers:
            return workers.start(loader)
        # An undisturbed run would draw nothing here.
        with torch.random.fork_rng(devices=[]):
            drawn = int(torch.randint(2**62, (), device="cpu"))
            torch.default_generator.manual_seed(_seed(f"{drawn}/{self.epoch}/{self.position}"))
            return workers.start(loader)

    def _configure(self, batch_size: Any, shuffle: Any, seed: Any, drop_last: Any) -> None:
        batch_size, seed = whole("batch_size", batch_size, least=1), whole("seed", seed)
        if not self._size:
            raise ConfigError("the dataset is empty")
        if drop_last and self._size < batch_size:
            raise ConfigError(
                f"drop_last would drop all {self._size} samples; lower batch_size ({batch_size})"
            )
        self.batch_size: int = batch_size
        self.seed: int = seed
        self.shuffle, self.drop_last = bool(shuffle), bool(drop_last)

    def _rank_and_world_size(self) -> tuple[int, int]:
        return self._place or data_place(binding=True)

    def _steps(self, left: int) -> int:
        return left // self.batch_size or int(left > 0 and not self.drop_last)

    def _spans(self, start: int) -> Iterator[tuple[int, int]]:
        """The global batches from `start` on, as ranges of the epoch's order."""
        while steps := self._steps(left := self._size - start):
            end = start + (self.batch_size if self.drop_last else left // steps)
            yield start, end
            start = end

    def _order(self) -> torch.Tensor:
        if not self.shuffle:
            return torch.arange(self._size, device="cpu")
        # With seed + epoch, neighbouring seeds would share all but one of their epochs.
        generator = torch.Generator().manual_seed(_seed(f"{self.seed}/{self.epoch}"))
        return torch.randperm(self._size, generator=generator, device="cpu")


def epoch_end_of(sampler: ElasticSampler) -> EpochEnd | None:
    """The end that the sampler stands at, unless the user has moved it by hand since."""
    end: EpochEnd | None = vars(sampler)["_end"]
    places = [(end.epoch, end.position), (end.epoch + 1, 0)] if end else []
    return end if (sampler.epoch, sampler.position) in places else None


def pass_epoch_end(sampler: ElasticSampler) -> None:
    """Go on to the next epoch. A loop that counts epochs itself can still `set_epoch` this one."""
    vars(sampler)["_end"] = EpochEnd(sampler.epoch, sampler.position)
    sampler.epoch, sampler.position = sampler.epoch + 1, 0


def _seed(text: str) -> int:
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:4], "big")


def whole(name: str, value: object, least: int = 0) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise ConfigError(f"{name} must be a whole number, {least} or more, not {value!r}")
    return int(value)
