"""How long a checkpoint holds training up, beside `torch.save` of the same state."""

import statistics
import tempfile
import threading
from pathlib import Path
from unittest import mock

import torch

from asyncrdzv import BlockingRendezvous
from asyncrdzv.torch import ElasticState, run_elastic
from asyncrdzv.torch._checkpoint.writer import CheckpointWriter
from tests.benchmarks import worker
from tests.benchmarks.commits import large_model
from tests.benchmarks.contenders import Plan
from tests.benchmarks.figures import Findings, Table, Target, Timing, duration, number
from tests.benchmarks.processes import call_all, forked, now

_USUAL_STEPS = 3


class Trainer:
    def measure(self, plan, repeats):
        model = large_model()
        state = ElasticState(model=model, optimizer=torch.optim.Adam(model.parameters()))

        def step():
            """The seconds in `commit()`, and in all."""
            start = now()
            worker.step(model, state.optimizer, model[0].in_features)
            stepped = now()
            state.commit()
            return now() - stepped, now() - start

        def excess(folder):
            """What the steps take beyond the usual, while a checkpoint is due or being written."""
            columns = zip(*(step() for _ in range(_USUAL_STEPS)), strict=True)
            usual = [statistics.median(column) for column in columns]
            earlier, steps = set(folder.glob("commit-*")), []
            with mock.patch.object(CheckpointWriter, "due", True):
                while "asyncrdzv-checkpoint" not in (each.name for each in threading.enumerate()):
                    steps.append(step())
            while not set(folder.glob("commit-*")) - earlier:
                steps.append(step())
            steps.append(step())
            return [max(0, sum(each[i] - usual[i] for each in steps)) for i in (0, 1)]

        def save(folder):
            start = now()
            torch.save(state.state_dict(), folder / "state.pt")
            seconds = now() - start
            (folder / "state.pt").unlink()
            return seconds

        def train(membership, state):
            step()
            return [(*excess(Path(name)), save(Path(name))) for _ in range(repeats)]

        with tempfile.TemporaryDirectory() as name:
            rendezvous = BlockingRendezvous(plan.url, run_id=plan.run_id, min_nodes=1)
            return run_elastic(rendezvous, train, state, linger=0, checkpoint_dir=name)


def checkpoint(bench):
    with forked(Trainer, [()]) as trainers:
        plan = Plan(bench.etcd.url, 1, 1)
        (runs,) = call_all(trainers, "measure", plan, bench.repeats(3), limit=600)
    held, slowed, saving = (Timing(list(column)) for column in zip(*runs, strict=True))
    header = ["Adam, 1 rank, CPU", "Added to `commit()`", "Added to whole steps", "`torch.save`"]
    table = Table("What a checkpoint costs", header, [["100 million", held, slowed, saving]])
    share = held.median / saving.median
    target = Target(
        "A checkpoint of 100 million parameters holds training up",
        "at most 0.2 of `torch.save`",
        f"{number(share)}: {duration(held.median)}; `torch.save` {duration(saving.median)}",
        share <= 0.2,
    )
    return Findings([target], [table])
