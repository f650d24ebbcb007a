"""A stream as `Trainer`'s `train_dataset`, and its place in `Trainer`'s checkpoints."""

import contextlib
import copy
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from transformers import Trainer, TrainingArguments

from asyncrdzv._adapters.streams import check_dataset, checked_stream, is_stream
from asyncrdzv.torch import ElasticStream
from asyncrdzv.transformers import _trl

#: In each checkpoint of a training on a stream: that stream's `state_dict()`.
NAME = "elastic_stream.pt"


def check_data(arguments: Sequence[Any], options: Mapping[str, Any], batch_size: int) -> None:
    """Given the constructor's arguments, before `Trainer` acts on them."""
    check_dataset(options.get("train_dataset"))
    given = [*arguments, *options.values()]
    steps = next((each.max_steps for each in given if isinstance(each, TrainingArguments)), -1)
    # In no trainer's signature is eval_dataset among the first four.
    data = options.get("train_dataset", next(filter(is_stream, arguments[:4]), None))
    if is_stream(data):
        checked_stream(data, batch_size, steps)


@contextlib.contextmanager
def prepared_by_trl(trainer: Trainer, options: dict[str, Any]) -> Iterator[None]:
    """The block in which the trainer is made. TRL gets the stream's dataset, to tokenize it."""
    stream = options.get("train_dataset")
    is_trl = _trl.classes_of(type(trainer))
    if not (is_trl and isinstance(stream, ElasticStream) and is_stream(stream.source)):
        yield
        return
    options["train_dataset"], stream = stream.source, copy.copy(stream)
    yield
    prepared: Any = trainer.train_dataset
    stream.source, trainer.train_dataset = prepared, stream


def save_place(folder: Path, place: Mapping[str, Any] | None) -> None:
    if place:
        torch.save(place, folder / NAME)


def read_place(folder: Path) -> Mapping[str, Any] | None:
    return torch.load(folder / NAME, weights_only=True) if (folder / NAME).exists() else None
