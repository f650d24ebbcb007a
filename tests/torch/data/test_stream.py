"""`ElasticStream` in one process, which plays all ranks."""

import base64
import copy
import dataclasses
import datetime
import io
import itertools
import json
import logging
import multiprocessing
import pickle
import random
import threading
import zlib
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.utils.data import get_worker_info

from asyncrdzv import ConfigError, StateMismatchError
from asyncrdzv.torch import ElasticStream
from asyncrdzv.torch._data import lane_state, share_reader
from asyncrdzv.torch._data.sample_bytes import sample_bytes
from tests.torch.data.sources import Packed, plain, take, undisturbed
from tests.torch.nodes import starter


def stream_of(source=plain, batch_size=6, saved=None, **options):
    stream = ElasticStream(source, batch_size, **{"lanes": 4, "collate_fn": list} | options)
    if saved:
        torch.save(saved, file := io.BytesIO())
        stream.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    return stream


def test_each_step_is_the_same_through_any_resumes_at_any_sizes():
    draw = random.Random(0)
    for _ in range(16):
        source, size = draw.choice([plain, Packed]), draw.randint(1, 60)
        options = {"lanes": draw.randint(1, 9), "shuffle_buffer": draw.choice([0, 5, 64, 600])}
        lengths = [draw.randint(0, 40) for _ in range(4)]
        steps, saved = [], None
        for length in lengths:
            ranks = draw.randint(1, min(size, 5))
            streams = [
                stream_of(source, size, saved, num_replicas=ranks, rank=rank, **options)
                for rank in range(ranks)
            ]
            for shares in itertools.islice(zip(*streams, strict=True), length):
                steps.append([sample for share in shares for sample in share])
                assert [s.weight for s in streams] == [len(s) * ranks / size for s in shares]
            saved = draw.choice(streams).state_dict()
        assert steps == undisturbed(source, size, sum(lengths), **options)


@pytest.mark.parametrize("shuffle_buffer", [0, 4, 100])
def test_a_lane_gives_each_epoch_whole_and_then_the_next(shuffle_buffer):
    samples = itertools.chain(*take(stream_of(shuffle_buffer=shuffle_buffer), 40))
    lane = [sample for sample in samples if sample.startswith("2/")]
    epochs = [list(plain(2, 4, epoch)) for epoch in range(3)]
    found = [lane[start : start + 17] for start in (0, 17, 34)]
    assert [*map(sorted, found)] == [*map(sorted, epochs)]
    assert (found != epochs) == bool(shuffle_buffer)
    orders = {tuple(sample.split("/")[2] for sample in epoch) for epoch in found}
    assert len(orders) == (3 if shuffle_buffer else 1)


def test_the_seed_fixes_the_shuffling_and_no_global_generator_moves():
    before = torch.get_rng_state(), random.getstate()
    first, again, other = (take(stream_of(shuffle_buffer=9, seed=s), 5) for s in (1, 1, 2))
    assert first == again != other
    assert torch.equal(before[0], torch.get_rng_state())
    assert before[1] == random.getstate()


def test_a_rank_opens_only_the_lanes_that_it_draws_from():
    for size, lanes, ranks in (16, 8, 7), (5, 40, 3), (9, 2, 5), (10, 8, 4):
        for rank in range(ranks):
            opened = set()

            def source(lane, lanes, epoch, opened=opened):
                opened.add(lane)
                return itertools.repeat(lane)

            stream = stream_of(source, size, lanes=lanes, num_replicas=ranks, rank=rank)
            assert set(itertools.chain(*take(stream, 3))) == opened


@pytest.mark.parametrize("shuffle_buffer", [0, 30, 700])
def test_a_resume_reads_little_again_however_far_in(shuffle_buffer):
    def source(*where):
        return Packed(*where, documents=6000)

    stream = stream_of(source, 7, lanes=1, shuffle_buffer=shuffle_buffer)
    for steps in 71, 72, 250, 400, 100:
        take(stream, steps)
        resumed, Packed.made = stream_of(source, 7, stream.state_dict(), lanes=1), 0
        batch = take(resumed, 1)
        assert 7 < Packed.made <= 1000 + 2 * shuffle_buffer
        assert batch == take(stream, 1)


def test_a_new_loop_goes_on_with_the_open_lanes_and_a_copy_by_itself():
    stream, Packed.made = stream_of(Packed), 0
    steps = [next(iter(stream)) for _ in range(5)]
    assert Packed.made == 30
    assert steps + take(copy.copy(stream), 2) == undisturbed(Packed, 6, 7, lanes=4)
    assert stream.step == 5


def test_a_step_that_failed_is_read_again():
    failures = [OSError("gone")]

    def source(lane, lanes, epoch):
        for sample in plain(lane, lanes, epoch):
            if sample == "3/0/4" and failures:
                raise failures.pop()
            yield sample

    stream, steps = stream_of(source), []
    with pytest.raises(OSError, match="gone"):
        steps.extend(stream)
    assert steps + take(stream, 9 - len(steps)) == undisturbed(plain, 6, 9, lanes=4)


class Forgetful(Packed):
    def load_state_dict(self, state):
        self.next = state["next"] + 1


def changed(lane, lanes, epoch):
    return (each.replace("1/0/2", "other") for each in plain(lane, lanes, epoch))


@pytest.mark.parametrize(
    ("before", "after", "steps"),
    [
        (plain, changed, 5),
        (plain, lambda *where: list(plain(*where))[:3], 4),
        (plain, lambda *where: [], 4),
        (Packed, Forgetful, 400),
        (Packed, lambda *where: iter(Packed(*where)), 400),
    ],
)
def test_other_samples_at_a_resume_are_refused(before, after, steps):
    take(stream := stream_of(before), steps)
    with pytest.raises(StateMismatchError, match=r"lane \d"):
        take(stream_of(after, saved=stream.state_dict()), 1)


class CountsLate:
    def __init__(self, lane, lanes, epoch):
        self.name, self.next = f"{lane}/{epoch}", 0

    def __iter__(self):
        while self.next < 1200:
            yield f"{self.name}/{self.next}"
            self.next += 1

    def state_dict(self):
        return {"next": self.next}

    def load_state_dict(self, state):
        self.next = state["next"]


@pytest.mark.parametrize("shuffle_buffer", [0, 30])
def test_a_lane_may_count_a_sample_after_yielding_it(shuffle_buffer):
    options, steps, saved = {"lanes": 1, "shuffle_buffer": shuffle_buffer}, [], None
    for length in 167, 1, 170, 70, 170, 9:
        steps += take(stream := stream_of(CountsLate, 3, saved, **options), length)
        saved = stream.state_dict()
    assert steps == undisturbed(CountsLate, 3, len(steps), **options)


@pytest.mark.parametrize(
    ("rows", "options"),
    [(1, {}), (1, {"batch_size": 4}), (7, {"lanes": 1}), (8, {"lanes": 1, "shuffle_buffer": 8})],
)
def test_a_source_that_overwrites_its_samples_is_refused(rows, options):
    buffer = np.zeros((rows, 2))

    def source(lane, lanes, epoch):
        for start in itertools.count(1000 * lane, buffer.size):
            buffer.flat = range(start, start + buffer.size)
            yield from buffer

    with pytest.raises(ConfigError, match="yield a copy"):
        take(stream_of(source, **options), 2)


def test_collating_may_change_the_samples():
    def source(*where):
        return ({"text": text} for text in plain(*where))

    stream = stream_of(source, collate_fn=lambda rows: [row.pop("text") for row in rows])
    assert take(stream, 9) == undisturbed(plain, 6, 9, lanes=4)


@pytest.mark.parametrize("state", [{1: (2, {3}), "a": [b"", None]}, [Counter("ab"), torch.ones(1)]])
def test_a_lane_gets_its_state_back_with_its_types(state):
    loaded = []
    lane = SimpleNamespace(state_dict=lambda: state, load_state_dict=loaded.append)
    lane_state.load(lane, lane_state.dump(lane))
    assert repr(loaded) == repr([state])


def test_the_saved_state_of_a_lane_runs_no_code():
    with pytest.raises(pickle.UnpicklingError, match=r"builtins\.print"):
        lane_state.load(Packed(0, 1, 0), base64.b64encode(zlib.compress(pickle.dumps(print))))


def test_a_lane_may_gain_a_state_between_two_runs():
    take(stream := stream_of(lambda *where: iter(Packed(*where))), 400)
    assert take(stream_of(Packed, saved=stream.state_dict()), 9) == take(stream, 9)


def test_a_long_replay_is_logged(monkeypatch):
    logged, handler = threading.Event(), logging.Handler()
    handler.emit = lambda record: "replaying 12 samples" in record.getMessage() and logged.set()

    def slow(*where):
        assert logged.wait(60)
        return plain(*where)

    take(stream := stream_of(), 2)
    monkeypatch.setattr(share_reader, "_SLOW_SECONDS", 0)
    monkeypatch.setattr(logging.getLogger("asyncrdzv"), "handlers", [handler])
    assert take(stream_of(slow, saved=stream.state_dict()), 1) == take(stream, 1)


def test_a_source_that_uses_a_global_generator_is_warned_of_in_its_first_step(monkeypatch):
    logged, handler = [], logging.Handler()
    handler.emit = lambda record: logged.append("global random" in record.getMessage())
    monkeypatch.setattr(logging.getLogger("asyncrdzv"), "handlers", [handler])
    take(stream_of(lambda lane, *_: np.random.default_rng(lane).random(9), shuffle_buffer=3), 2)
    assert not logged
    for draw in random.random, np.random.rand, lambda: torch.rand(1).item():
        take(stream_of(lambda *_, draw=draw: iter(draw, None)), 2)
    assert logged == [True] * 3


def read_in_workers(pipe, method):
    multiprocessing.set_start_method(method, force=True)

    def source(lane, lanes, epoch):
        assert get_worker_info() is None
        rows = torch.arange(60).view(10, 2, 3) + 100 * lane + 1000 * epoch
        return ({"row": row.T, "half": row.sum().bfloat16(), "none": row[:0]} for row in rows)

    options = {"lanes": 5, "shuffle_buffer": 3}
    expected, before = take(ElasticStream(source, 7, **options), 13), torch.get_rng_state()
    first, second = (ElasticStream(source, 7, num_workers=n, **options) for n in (2, 9))
    steps = take(first, 5)
    second.load_state_dict(first.state_dict())
    torch.testing.assert_close(steps + take(second, 8), expected, atol=0, rtol=0)
    assert torch.equal(before, torch.get_rng_state())

    take(stream := stream_of(), 5)
    with pytest.raises(StateMismatchError, match="lane 1 has other samples"):
        take(stream_of(changed, saved=stream.state_dict(), num_workers=1), 1)


@pytest.mark.parametrize("method", ["fork", pytest.param("forkserver", marks=pytest.mark.slow)])
def test_workers_give_the_same_steps_and_lose_nothing_that_they_fetched_ahead(method):
    with starter() as start:
        start(read_in_workers, method).recv()


class Unloadable(Packed):
    def state_dict(self):
        return {"generator": random.Random()}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"source": [1, 2]}, "source must be a function"),
        ({"source": lambda lane, *_: [0] * lane}, "lane 0 of 4 is empty in epoch 0"),
        ({"source": lambda lane, lanes, epoch: [0][epoch:]}, "empty in epoch 1"),
        ({"source": Unloadable}, "a Unloadable, holds a Random"),
        ({"source": lambda *_: "a.txt"}, "an iterable of samples, not a str"),
        ({"source": lambda *_: {"train": [1]}}, "an iterable of samples, not a dict"),
        ({"lanes": 0}, "lanes must be a whole number"),
        ({"batch_size": "6"}, "batch_size must be a whole number"),
        ({"shuffle_buffer": True}, "shuffle_buffer must be a whole number"),
        ({"collate_fn": "pad"}, "collate_fn must be a function"),
        ({"rank": 0}, "num_replicas must be a whole number"),
        ({"rank": 2, "num_replicas": 2}, "rank must be below"),
        ({"rank": 0, "num_replicas": 7}, "at least the world size"),
        ({"saved": stream_of(lanes=5).state_dict()}, "has lanes=5 and batch_size=6, and this"),
        ({"saved": stream_of(batch_size=5).state_dict()}, "has lanes=4 and batch_size=5, and"),
        ({"saved": {"version": 2}}, "upgrade asyncrdzv"),
        ({"saved": {"step": 2}}, "not an ElasticStream's state"),
    ],
)
def test_what_cannot_work_is_refused_before_the_first_step(options, message):
    with pytest.raises(ConfigError, match=message):
        take(stream_of(**options), 1)


def test_version_1_of_the_state_goes_on_with_the_same_samples():
    """The file must never change."""
    pinned, next_step = json.loads(
        Path(__file__).with_name("stream_state_1.json").read_text()
    ).values()
    assert take(stream_of(Packed, 5, pinned | {"later": "field"}, lanes=3), 1) == [next_step]

    take(stream := stream_of(Packed, 5, lanes=3, shuffle_buffer=8, seed=7), 299)
    saved = stream.state_dict()
    assert saved | {"places": []} == pinned | {"places": []}
    assert [row[:5] for row in saved["places"]] == [row[:5] for row in pinned["places"]]


def test_the_bytes_of_a_sample_never_change():
    one, half = (1).to_bytes(8, "little"), b"\0\0\0\0\0\0\xe0?"
    loop = SimpleNamespace(text="x", _cache="y")
    loop.others = [loop]
    for sample, expected in [
        (loop, b";x"),
        ([Path("a"), datetime.date(2020, 1, 2)], b"a,2020-01-02"),
        ({"b": "é", "a": 12}, b"12;\xc3\xa9"),
        ([1, 1], one * 2),
        ((0.5, 0.5), half * 2),
        ([1, "x", None, 0.5, b"y"], b"1,x,," + half + b",y"),
        ({"y", "x"}, b"x,y"),
        (torch.tensor([[1, 2], [3, 4]], dtype=torch.uint8).T, b"\1\3\2\4"),
        (np.array([1]), one),
        (np.array(["x", 1], dtype=object), b"x,1"),
        (dataclasses.make_dataclass("Pair", ["a", "b"])("x", "y"), b"x,y"),
    ]:
        assert sample_bytes(sample) == expected
