"""What each `ElasticTrainer` adds to its framework's own `Trainer` when nothing fails."""

import ctypes
import functools
import importlib
import os
import sys
import tempfile
from typing import NamedTuple

import torch.distributed as dist

from asyncrdzv import BlockingRendezvous
from tests.benchmarks.contenders import Plan
from tests.benchmarks.figures import Findings, Table, Target, Timing
from tests.benchmarks.processes import Failure, call_all, concurrently, forked, now

RANKS, MICRO_BATCHES = 2, 2
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
FRAMEWORKS = {"Transformers": "hugging_face", "Lightning": "with_lightning"}
OWN, RESTART, IN_PROCESS = "Its own `Trainer`", "`ElasticTrainer`", "With `rendezvous=`"


class Work(NamedTuple):
    steps: int
    #: The texts in a micro-batch, and the tokens in each.
    texts: int
    tokens: int

    def __str__(self):
        return f"{self.steps} steps of {RANKS * MICRO_BATCHES * self.texts * self.tokens:,} tokens"


USUAL, TINY = Work(20, 4, 128), Work(20, 1, 32)


class Rank:
    def __init__(self, rank):
        self._rank = rank
        # Keep freed memory, as a GPU's allocator does. Page faults would outweigh what is measured.
        for setting, value in (_M_MMAP_THRESHOLD, 32 << 20), (_M_TRIM_THRESHOLD, 1 << 30):
            ctypes.CDLL(None).mallopt(setting, value)
        for stream in 1, 2:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream)

    def train(self, framework, way, work, plan, folder):
        from tests.benchmarks import frameworks

        elastic = {} if way == OWN else {"global_batch_size": RANKS * MICRO_BATCHES * work.texts}
        if way == IN_PROCESS:
            elastic["rendezvous"] = BlockingRendezvous(
                plan.url, run_id=plan.run_id, min_nodes=RANKS
            )
        else:
            os.environ |= dict.fromkeys(("RANK", "LOCAL_RANK"), str(self._rank))
            os.environ |= dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(RANKS))
            os.environ |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0", "GROUP_RANK": "0"}
            os.environ["TORCHELASTIC_RUN_ID"] = plan.run_id
            dist.init_process_group(
                "gloo", f"file://{folder}/store", rank=self._rank, world_size=RANKS
            )
        model = frameworks.gpt()
        data = frameworks.texts(work.steps * RANKS * MICRO_BATCHES * work.texts, work.tokens)
        start = now()
        train = getattr(frameworks, FRAMEWORKS[framework])
        if (steps := train(model, data, work.texts, MICRO_BATCHES, folder, elastic)) != work.steps:
            raise Failure(f"{steps} steps, not {work.steps}")
        return now() - start


def _measure(url, repeats):
    """In a process of its own, so that other rows fork none that has the frameworks."""
    importlib.import_module("tests.benchmarks.frameworks")
    timings, ways = {}, [OWN, RESTART, IN_PROCESS]
    for work in USUAL, TINY:
        for framework in FRAMEWORKS:
            row = timings[framework, work] = {way: Timing() for way in ways}
            for repeat in range(repeats):
                for way in ways[repeat % 3 :] + ways[: repeat % 3]:
                    with (
                        tempfile.TemporaryDirectory() as folder,
                        forked(Rank, [(rank,) for rank in range(RANKS)]) as ranks,
                    ):
                        order = framework, way, work, Plan(url, RANKS, RANKS), folder
                        row[way].samples.append(max(call_all(ranks, "train", *order, limit=120)))
            print(f"  {framework}, {work}:", *row.values(), file=sys.stderr, flush=True)
    return timings


def trainers(bench):
    measure = functools.partial(_measure, bench.etcd.url, bench.repeats(3))
    (timings,) = concurrently([measure], limit=1800)
    rows, targets = [], []
    for (framework, work), row in timings.items():
        own, ways = row[OWN], (RESTART, IN_PROCESS)
        cells = [f"{row[way]}, {row[way].median / own.median - 1:+.1%}" for way in ways]
        rows.append([f"{framework}, {work}", own, *cells])
        if work == USUAL:
            targets += [Target.within(f"{framework}: {w}", row[w], own, 1.05, OWN) for w in ways]
    header = [f"GPT-2 with 2 million parameters, {RANKS} ranks, CPU", OWN, RESTART, IN_PROCESS]
    return Findings(targets, [Table("What an elastic trainer costs", header, rows)])
