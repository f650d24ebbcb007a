"""`ElasticStream`: its reading beside a `DataLoader`'s, and its resume beside `Trainer`'s."""

import functools
import itertools
import json
import random
import statistics
import tempfile
from pathlib import Path

import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from asyncrdzv.torch import ElasticStream
from tests.benchmarks.figures import Findings, Table, Target, Timing, duration, number
from tests.benchmarks.processes import Failure, concurrently, now

LANES, RANKS, SHARE, TOKENS = 8, 2, 32, 256
WORDS = [f"word{n}" for n in range(5000)]
POSITIONS, RESUME_BATCH, MOST_SKIPPED = (10_000, 10_000_000), 40, 500_000


class Lines:
    """A file of JSON lines, packed into tensors of `TOKENS` tokens."""

    def __init__(self, folder, tokenize, lane, lanes, epoch):
        self.path, self.tokenize = folder / f"{lane}.jsonl", tokenize
        self.offset, self.rest = 0, []

    def __iter__(self):
        with self.path.open("rb") as file:
            file.seek(self.offset)
            for line in file:
                self.offset += len(line)
                self.rest += self.tokenize(json.loads(line)["text"])
                while len(self.rest) >= TOKENS:
                    sample, self.rest = self.rest[:TOKENS], self.rest[TOKENS:]
                    yield {"input_ids": torch.tensor(sample)}

    def state_dict(self):
        return {"offset": self.offset, "rest": self.rest}

    def load_state_dict(self, state):
        vars(self).update(state)


class Numbers:
    def __init__(self, *_, first=0):
        self.next = first

    def __iter__(self):
        while True:
            self.next += 1
            yield self.next

    def state_dict(self):
        return {"next": self.next}

    def load_state_dict(self, state):
        vars(self).update(state)


class Chained(IterableDataset):
    """The first rank's lanes for a plain `DataLoader`, whose workers divide them."""

    def __init__(self, source):
        self.source = source

    def __iter__(self):
        worker, lanes = get_worker_info(), range(LANES // RANKS)
        for epoch in itertools.count():
            for lane in lanes[worker.id :: worker.num_workers] if worker else lanes:
                yield from self.source(lane, LANES, epoch)


def _sources(folder):
    import tokenizers

    draw = random.Random(0)
    for lane in range(LANES // RANKS):
        texts = (" ".join(draw.choices(WORDS, k=draw.randint(50, 500))) for _ in range(1000))
        (folder / f"{lane}.jsonl").write_text("\n".join(json.dumps({"text": t}) for t in texts))
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({w: n for n, w in enumerate(WORDS)}))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return {
        "Text, tokenized and packed": functools.partial(
            Lines, folder, lambda text: words.encode(text).ids
        ),
        "Text as bytes, packed": functools.partial(Lines, folder, str.encode),
    }


def _turn(batches, workers):
    """The seconds for each sample of a few steps, after those that workers have fetched ahead."""
    list(itertools.islice(batches, 4 * workers))
    start = now()
    count = sum(len(batch["input_ids"]) for batch in itertools.islice(batches, 2 + 8 * workers))
    return (now() - start) / count


def _measure_reading(seconds):
    timings = {}
    with tempfile.TemporaryDirectory() as folder:
        for (name, source), workers in itertools.product(_sources(Path(folder)).items(), (0, 2)):
            place = {"num_replicas": RANKS, "rank": 0, "num_workers": workers}
            loaders = (
                iter(ElasticStream(source, SHARE * RANKS, lanes=LANES, **place)),
                iter(DataLoader(Chained(source), SHARE, num_workers=workers)),
            )
            turns, start = [], now()
            while len(turns) < 2 or now() - start < seconds:
                turns.append([_turn(each, workers) for each in loaders])
            # Means, since a median would leave out the steps in which a lane's state is saved.
            means = map(statistics.fmean, zip(*turns[1:], strict=True))
            timings[name, workers] = [Timing([each]) for each in means]
    return timings


def reading(bench):
    (timings,) = concurrently([functools.partial(_measure_reading, bench.repeats(10))], limit=300)
    rows, targets = [], []
    for (name, workers), (ours, plain) in timings.items():
        rates = [number(1 / each.median) for each in (ours, plain)]
        rows.append([name, workers, *rates, f"{plain.median / ours.median:.0%}"])
        targets.append(Target.within(f"{name}, {workers} workers", ours, plain, 1.11, "DataLoader"))
    header = ["Samples a second", "Workers", "`ElasticStream`", "`DataLoader`", "Ratio"]
    return Findings(targets, [Table("Reading a stream", header, rows)])


def _first_batch(make):
    start = now()
    batch = next(iter(make()))
    return now() - start, batch


def _stream_at(source, saved):
    stream = ElasticStream(source, RESUME_BATCH, lanes=LANES, collate_fn=torch.tensor)
    stream.load_state_dict(stream.state_dict() | saved)
    return stream


def _replay(position, count):
    """The time to replay the last `count` samples before `position`, and the state there."""
    first = (position - count) // LANES
    stream = _stream_at(
        functools.partial(Numbers, first=first), {"step": count // RESUME_BATCH - 1}
    )
    seconds, _ = _first_batch(lambda: stream)
    places = [
        [lane, epoch, first + start, first + stop, *rest]
        for lane, epoch, start, stop, *rest in stream.state_dict()["places"]
    ]
    return seconds, {"step": position // RESUME_BATCH, "places": places}


def _measure_resuming(repeats):
    from transformers import Trainer, TrainingArguments

    with tempfile.TemporaryDirectory() as folder:
        arguments = TrainingArguments(
            folder,
            max_steps=1,
            per_device_train_batch_size=RESUME_BATCH,
            remove_unused_columns=False,
            dataloader_pin_memory=False,
            use_cpu=True,
        )
        trainer = Trainer(torch.nn.Linear(1, 1), arguments, torch.tensor, Chained(Numbers))
    rows = []
    for position in POSITIONS:
        skipped = min(position, MOST_SKIPPED)
        replay, saved = _replay(position, skipped)
        resume = functools.partial(_stream_at, Numbers, saved)
        seconds, batches = zip(*(_first_batch(resume) for _ in range(repeats)), strict=True)
        loader = trainer.get_train_dataloader()
        skipping, theirs = _first_batch(
            functools.partial(trainer.get_resumed_dataloader, loader, skipped // RESUME_BATCH)
        )
        if (batches[0][0], theirs[0]) != (position // LANES + 1, skipped + 1):
            raise Failure("resumed at another sample")
        note = ", extrapolated" * (skipped < position)
        cells = [duration(each * position / skipped) + note for each in (replay, skipping)]
        rows.append([f"{position:,}", duration(statistics.median(seconds)), *cells])
    return rows


def resuming(bench):
    (rows,) = concurrently([functools.partial(_measure_resuming, bench.repeats(5))], limit=300)
    header = ["At sample", "`ElasticStream`", "By a replay", "`Trainer`'s skipping"]
    return Findings([], [Table("Resuming a stream", header, rows)])
