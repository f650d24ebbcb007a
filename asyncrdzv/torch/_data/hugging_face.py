"""A `datasets.IterableDataset` as a stream's source, or as one lane. It imports no `datasets`."""

import sys
from collections.abc import Iterator
from typing import Any

from asyncrdzv._runtime import log
from asyncrdzv.errors import ConfigError

#: Private names of `datasets`, which has no public way to tell whether a dataset is shuffled, cut
#: or split: the attributes that lead to the stages of a dataset, their classes, and the split.
_INNER = ("_ex_iterable", "ex_iterable", "ex_iterables")
_SHUFFLE, _SPLIT = "BufferShuffledExamplesIterable", "_distributed"
_SKIP, _TAKE = "SkipExamplesIterable", "TakeExamplesIterable"


def is_dataset(source: object) -> bool:
    return isinstance(source, getattr(sys.modules.get("datasets"), "IterableDataset", ()))


def check_source(dataset: Any, lanes: int) -> None:
    _refuse_shuffling(dataset)
    if getattr(dataset, _SPLIT, None):
        raise ConfigError(
            "the dataset has been through split_dataset_by_node, and ElasticStream would split it "
            "a second time; give it the whole dataset"
        )
    if lanes > dataset.num_shards:
        raise ConfigError(
            f"{lanes} lanes need as many shards, and the dataset has {dataset.num_shards}; "
            "use fewer lanes, or more files"
        )
    divided = {type(stage).__name__ for stage in _stages(dataset) if lanes > 1}
    if _SKIP in divided:
        raise ConfigError(
            f"datasets would divide skip(n) among the stream's {lanes} lanes, so training would "
            "see some of the first n rows; hold out whole files, or use filter"
        )
    if _TAKE in divided:
        log.warning(
            "datasets divides take(n) among the stream's %d lanes, so it gives other rows than the "
            "first n; to keep validation data apart, hold out whole files, or use filter",
            lanes,
        )


def shard(dataset: Any, lane: int, lanes: int, epoch: int) -> Any:
    """A lane that shares no state with the dataset, as one from `map` or `filter` would."""
    _refuse_shuffling(dataset)
    own = dataset.shard(lanes, lane)
    own.set_epoch(epoch)
    return own


def _refuse_shuffling(dataset: Any) -> None:
    if any(type(stage).__name__ == _SHUFFLE for stage in _stages(dataset)):
        raise ConfigError(
            "datasets does not save the buffer of its shuffle(), so a resume would lose samples; "
            "remove that call, and use ElasticStream(dataset, ..., shuffle_buffer=1000)"
        )


def _stages(stage: Any) -> Iterator[Any]:
    yield stage
    for name in _INNER:
        inner = getattr(stage, name, [])
        for each in inner if isinstance(inner, list) else [inner]:
            yield from _stages(each)
