"""Streams with `datasets` and in the trainers, in one process. As in checks.py."""

import multiprocessing
import os
from functools import partial
from pathlib import Path

import datasets
import lightning
import pytest
import torch
import transformers
from datasets.distributed import split_dataset_by_node
from torch.utils.data import DataLoader

from asyncrdzv import ConfigError, StateMismatchError
from asyncrdzv.torch import ElasticStream
from tests.torch.data.sources import take, undisturbed
from tests.torch.nodes import warnings_logged
from tests.trainers import hugging_face, texts, with_lightning
from tests.trainers.checks import _hugging_face, _lightning, _same
from tests.trainers.settings import BATCH


def _numbers(count, shards, first=0):
    table = datasets.Dataset.from_dict({"number": range(first, first + count)})
    return table.to_iterable_dataset(shards)


def datasets_are_exact_through_resumes_and_in_workers(folder, url):
    def pack(rows):
        return {"pair": [rows["number"][n : n + 2] for n in range(0, len(rows["number"]), 2)]}

    multiprocessing.set_start_method("fork", force=True)
    packed = _numbers(3000, 2).filter(lambda row: row["number"] % 9)
    packed = packed.map(pack, batched=True, batch_size=70, remove_columns="number")
    parts = [_numbers(1200, 2), _numbers(800, 2, first=5000)]
    mixed = datasets.interleave_datasets(parts, [0.6, 0.4], seed=0)
    whole = _numbers(1200, 1)

    def own_split(lane, lanes, epoch):  # Its lanes have their first stage in common.
        return whole.filter(lambda row: row["number"] % lanes == lane)

    for source in packed, mixed, own_split:
        options = {"lanes": 2, "shuffle_buffer": 20}
        steps, saved = [], None
        for workers, length in (0, 11), (2, 1), (0, 8):
            stream = ElasticStream(source, 100, collate_fn=list, num_workers=workers, **options)
            if saved:
                stream.load_state_dict(saved)
            steps += take(stream, length)
            saved = stream.state_dict()
            assert stream.step != 11 or all(row[-1] for row in saved["places"])
        assert steps == undisturbed(source, 100, 20, **options)
    steps = undisturbed(_numbers(60, 6), 12, 5, lanes=3)
    assert sorted(row["number"] for step in steps for row in step) == list(range(60))


def datasets_that_would_lose_samples_are_refused(folder, url):
    shuffled = _numbers(9, 3).shuffle(seed=0).map(dict)
    for source, lanes, message in (
        (shuffled, 3, "shuffle_buffer"),
        (datasets.concatenate_datasets([_numbers(9, 3), shuffled]), 1, "shuffle_buffer"),
        (lambda *_: shuffled, 1, "shuffle_buffer"),
        (split_dataset_by_node(_numbers(9, 3), 0, 3), 1, "split_dataset_by_node"),
        (_numbers(9, 3).skip(3).map(dict), 3, "hold out whole files"),
        (_numbers(9, 3), 4, "4 lanes need as many shards"),
    ):
        with pytest.raises(ConfigError, match=message):
            take(ElasticStream(source, 4, lanes=lanes), 1)
    warnings = warnings_logged()
    for cut, lanes, count in ("skip", 1, 0), ("take", 1, 0), ("take", 3, 1):
        ElasticStream(getattr(_numbers(9, 3), cut)(3).map(dict), 4, lanes=lanes)
        assert sum("hold out whole files" in each for each in warnings) == count


def _source(lane, lanes, epoch, first=0):
    return texts.texts()[first + lane :: lanes]


def _train(framework, folder, data, steps, own=False):
    """The weights. With `own`, the framework's own trainer takes whole batches."""
    if framework == "transformers":
        size = BATCH if own else 3
        settings = {"max_steps": steps, "per_device_train_batch_size": size, "save_steps": 1}
        settings |= {"lr_scheduler_type": "constant", "eval_strategy": "no"}
        if own:
            arguments = hugging_face.arguments(
                folder, train_sampling_strategy="sequential", **settings
            )
            trainer = transformers.Trainer(texts.gpt(), arguments, texts.collate, data)
        else:
            trainer = _hugging_face(folder, settings, train_dataset=data)
        trainer.train()
        return trainer.model.state_dict()
    module = with_lightning.Module()
    module.configure_optimizers = lambda: torch.optim.SGD(module.parameters(), 0.1)
    options = {"max_steps": steps, "max_epochs": -1, "default_root_dir": folder}
    if own:
        trainer = lightning.Trainer(**options, **with_lightning.QUIET)
    else:
        trainer = _lightning(folder, count_items=with_lightning.tokens, **options)
    trainer.fit(module, DataLoader(data, BATCH if own else 3, collate_fn=texts.collate))
    return module.state_dict()


def a_stream_trains_as_its_batches_do_in_the_frameworks_own_trainer(folder, url):
    stream = ElasticStream(_source, BATCH, lanes=3, shuffle_buffer=5)
    steps = undisturbed(_source, BATCH, 4, lanes=3, shuffle_buffer=5)
    for framework in "transformers", "lightning":
        train = partial(_train, framework, f"{folder}/{framework}")
        samples = [sample for step in steps for sample in step]
        expected = _train(framework, f"{folder}/own", samples, 4, own=True)
        train(stream, 2)
        other = ElasticStream(partial(_source, first=1), BATCH, lanes=3, shuffle_buffer=5)
        with pytest.raises(StateMismatchError, match="has other samples"):
            train(other, 3)
        with pytest.raises(ConfigError, match=r"'lanes': 3|lanes=3"):
            train(ElasticStream(_source, BATCH, lanes=2, shuffle_buffer=5), 3)
        train(stream, 3)
        # A checkpoint without a place goes on by a replay.
        for path in Path(folder).rglob("elastic_stream.pt"):
            os.remove(path)
        _same(train(stream, 4), expected)


def the_trainers_refuse_streams_that_do_not_fit(folder, url):
    for framework in "transformers", "lightning":
        for data, steps, message in (
            (ElasticStream(_source, BATCH, lanes=3), -1, "needs max_steps"),
            (_numbers(9, 3), -1, "needs max_steps"),
            (_numbers(9, 3).shuffle(), 1, "shuffle_buffer"),
            (ElasticStream(_source, 2, lanes=3), 1, "batch_size=2, and the trainer has"),
            (ElasticStream(_source, BATCH, lanes=3, num_replicas=2, rank=0), 1, "num_replicas"),
        ):
            with pytest.raises(ConfigError, match=message):
                _train(framework, folder, data, steps)
