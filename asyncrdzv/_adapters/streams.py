"""Streamed training data for both trainers: its steps, and its place in commits and checkpoints."""

import copy
import itertools
import math
import sys
from collections.abc import Callable, Iterator, Mapping, Sized
from typing import Any, SupportsFloat

import torch.distributed as dist
from torch.utils.data import IterableDataset, default_collate

from asyncrdzv import ConfigError
from asyncrdzv._adapters.ranks import gather
from asyncrdzv._adapters.refusals import refuse
from asyncrdzv.torch import ElasticStream


def is_stream(data: object) -> bool:
    datasets = getattr(sys.modules.get("datasets"), "IterableDataset", ())
    return isinstance(data, (ElasticStream, datasets))


def check_dataset(dataset: object) -> None:
    has_indices = isinstance(dataset, Sized | None) and not isinstance(dataset, IterableDataset)
    if not (has_indices or is_stream(dataset)):
        refuse(
            f"a dataset without a length and indices, such as this {type(dataset).__name__}",
            "its samples cannot be dealt out anew after a regroup",
            "stream them with an ElasticStream, or a datasets.IterableDataset",
        )


def checked_stream(data: Any, batch_size: int, max_steps: int) -> ElasticStream:
    """A new stream for the user's data, which stays where it is. `data` passes `is_stream`."""
    if max_steps <= 0:
        raise ConfigError("a stream never ends, so ElasticTrainer needs max_steps")
    if not isinstance(data, ElasticStream):
        return ElasticStream(data, batch_size, lanes=data.num_shards)
    if data.batch_size != batch_size:
        raise ConfigError(
            f"the stream has batch_size={data.batch_size}, and the trainer has "
            f"global_batch_size={batch_size}; both count a step of all ranks, so make them equal"
        )
    if data.num_replicas is not None:
        refuse("a stream's num_replicas and rank", "all ranks share each global batch")
    return copy.copy(data)


class StreamLoader:
    """As `ElasticLoader`, with one epoch of `max_steps` steps. Make it anew for each group.

    Args:
        data: An `ElasticStream`, or a `datasets.IterableDataset`, with a lane for each shard.
        batch_size: The samples in one step of all ranks together.
        max_steps: The trainer's.
        micro_batch_size: The most samples in one micro-batch.
        collate_fn: Unless the stream has one.
        num_workers: Unless the stream has some.
        count_items: As for `ElasticLoader`.
    """

    def __init__(
        self,
        data: Any,
        batch_size: int,
        *,
        max_steps: int,
        micro_batch_size: int,
        collate_fn: Callable[[list[Any]], Any] | None,
        num_workers: int,
        count_items: Callable[[Any], SupportsFloat] | None,
    ) -> None:
        self.dataset, self._max_steps = data, max_steps
        self.stream = stream = checked_stream(data, batch_size, max_steps)
        self._collate, self._count_items = stream.collate_fn or collate_fn, count_items
        stream.collate_fn, stream.num_workers = list, stream.num_workers or num_workers
        self._world_size = dist.get_world_size() if dist.is_initialized() else 1
        self.most_micro_batches = math.ceil(batch_size / (self._world_size * micro_batch_size))
        names = ("lanes", "batch_size", "shuffle_buffer", "seed")
        self.settings: dict[str, int] = {name: getattr(stream, name) for name in names}

    def __len__(self) -> int:
        return self._max_steps

    def steps(self, epoch: int, first: int = 0) -> Iterator[list[tuple[Any, float]]]:
        """Yield the steps from the `first` on. A later epoch goes on where the last has ended."""
        stream, collate = self.stream, self._collate or default_collate
        # A checkpoint without a place, such as a plain trainer's, is caught up with by a replay.
        stream.step = max(stream.step, first)
        for share in itertools.islice(stream, max(self._max_steps - first, 0)):
            # Every rank makes as many, if it has the samples, since a forward may be a collective.
            number = min(len(share), self.most_micro_batches)
            cuts = [*itertools.pairwise(len(share) * n // number for n in range(number + 1))]
            batches = [collate(share[start:end]) for start, end in cuts]
            if self._count_items:
                counts = [float(self._count_items(batch)) for batch in batches]
                total = sum(gather(sum(counts))) or 1
            else:
                counts, total = [end - start for start, end in cuts], stream.batch_size
            weights = (count * self._world_size / total for count in counts)
            yield list(zip(batches, weights, strict=True))


class StreamPlace:
    """The place in the training data, if that is a stream, through the loaders of one training.

    It can be loaded before there is a loader.
    """

    def __init__(self, *, in_process: bool) -> None:
        self._in_process = in_process
        self._stream: ElasticStream | None = None
        self._saved: Mapping[str, Any] | None = None

    def follow(self, loader: object) -> None:
        """Let a new loader go on from this place. This is a collective."""
        if isinstance(loader, StreamLoader):
            saved, self._stream = self.dump(), loader.stream
            if saved:
                loader.stream.load_state_dict(saved)

    def dump(self) -> Mapping[str, Any] | None:
        """For a checkpoint. This is a collective, which waits for a rank that is late."""
        if self._stream and not self._in_process:
            gather(None)
        return self._stream.state_dict() if self._stream else self._saved

    def load(self, saved: Mapping[str, Any] | None) -> None:
        self._saved = saved
        if self._stream and saved:
            self._stream.load_state_dict(saved)

    def state_dict(self) -> dict[str, Any]:
        return {"place": self.dump()}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Between two rounds, so the last one's stream is let go of."""
        self._stream, self._saved = None, state_dict["place"]
