"""What elasticity costs at 100 million parameters: without a copy of the weights, and in shards."""

import itertools
import os
import resource
import signal
import statistics
import sys
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from asyncrdzv import BlockingRendezvous
from asyncrdzv.torch import ElasticState, process_group, run_elastic
from asyncrdzv.torch._loop import restore
from asyncrdzv.torch._loop.replicas import ReplicaChecker
from asyncrdzv.torch._snapshot.live_weights import LiveWeights
from tests.benchmarks import training
from tests.benchmarks.commits import large_model
from tests.benchmarks.contenders import TORCH, Plan
from tests.benchmarks.figures import TIMES, Findings, Table, Target, Timing, duration, number, size
from tests.benchmarks.processes import call_all, forked, now, results

#: Steps of three ranks, after which one is killed.
_STEPS = 3


class Trainer:
    def __init__(self):
        torch.manual_seed(0)
        self._model = large_model()
        self._optimizer = torch.optim.Adam(self._model.parameters())

    def plain(self, plan):
        rendezvous = BlockingRendezvous(plan.url, run_id=plan.run_id, min_nodes=3)
        with rendezvous, process_group(rendezvous.join()):
            model = DistributedDataParallel(self._model, init_sync=False)
            for _ in range(2 * _STEPS):  # As many as below, since the heap's gaps grow with them.
                self._backward(model)
                self._optimizer.step()
        return _peak()

    def elastic(self, plan, copy_weights, victim):
        ends, added, sent, sent_by_round, comparing = [], [], [], [], []

        def train(membership, state):
            sent_by_round.append(sum(sent))
            sent.clear()
            model = DistributedDataParallel(self._model, init_sync=False)
            while state.commits < 2 * _STEPS:
                if victim and state.commits == _STEPS:
                    os.kill(os.getpid(), signal.SIGKILL)
                self._backward(model)
                added.append(0)
                dist.barrier()  # Or the votes would be charged for the wait for a slower rank.
                self._optimizer.step()
                start = now()
                state.commit()
                added[-1] += now() - start
                ends.append(now())

        def before_step(*args, real=LiveWeights._before_step):
            start = now()
            real(*args)
            added[-1] += now() - start

        def move(group, moves, real=restore.transfer):
            moves = list(moves)
            sent.append(sum(len(block) * len(targets) for _, targets, block, _ in moves))
            real(group, moves)

        def fingerprints(*args, real=ReplicaChecker.fingerprints):
            start = now()
            found = real(*args)
            comparing.append(now() - start)
            return found

        ReplicaChecker.fingerprints = fingerprints
        LiveWeights._before_step, restore.transfer = before_step, move
        state = ElasticState(model=self._model, optimizer=self._optimizer)
        rendezvous = BlockingRendezvous(
            plan.url, run_id=plan.run_id, min_nodes=2, max_nodes=3, last_call=60
        )
        run_elastic(rendezvous, train, state, linger=0, copy_weights=copy_weights)
        steps = [after - before for before, after in itertools.pairwise(ends)]
        step = statistics.median(steps[-2:])
        return (
            added[-2:],
            step,
            steps[_STEPS - 1] - step,
            sent_by_round[-1],
            _peak(),
            max(comparing[-2:]),
        )

    def _backward(self, model):
        self._optimizer.zero_grad()
        model(torch.randn(8, self._model[0].in_features)).square().mean().backward()


def _peak():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def large(bench):
    with forked(Trainer, [()] * 3) as trainers:
        plain = max(call_all(trainers, "plain", Plan(bench.etcd.url, 3, 3), limit=300))
    rows, checks = [], []
    for copy_weights in True, False:
        with forked(Trainer, [()] * 3) as trainers:
            plan = Plan(bench.etcd.url, 2, 3)
            for trainer in trainers:
                trainer.send("elastic", plan, copy_weights, trainer is trainers[-1])
            (one, *first), (other, *second) = results(trainers[:-1], limit=300)
        step, pause, sent, peak, comparing = map(max, first, second)
        # The rank that is first out of its optimizer would wait for the other in any case.
        cost = statistics.median(map(min, one, other))
        share, memory = cost / (step - cost), f"{number(peak / plain)}{TIMES}"
        checks.append(comparing / (step - cost))
        cells = (
            duration(step),
            f"{share:.1%}",
            f"{checks[-1]:.2%}",
            memory,
            size(sent),
            duration(pause),
        )
        rows.append([f"`copy_weights={copy_weights}`", *cells])
    header = [
        "100 million parameters, Adam, CPU",
        "Step of 2 ranks",
        "Added by commits",
        "Of that, by fingerprints",
        f"Peak memory against DDP's {size(plain)}",
        "Sent between survivors",
        "Pause when 1 of 3 is killed",
    ]
    work, steps = "With `copy_weights=False`,", pause / step
    targets = [
        Target(f"{work} what a commit adds to a step", "2%", f"{share:.1%}", share <= 0.02),
        Target(f"{work} peak memory against DDP", f"1.1{TIMES}", memory, peak <= 1.1 * plain),
        Target("What fingerprints add to a step", "1%", f"{max(checks):.2%}", max(checks) < 0.01),
        Target("State sent between equal survivors", "none", size(sent), sent == 0),
        Target(f"{work} the pause at a kill", "2 steps", f"{number(steps)} steps", steps <= 2),
    ]
    return Findings(targets, [Table("A large model", header, rows)])


def sharded(bench):
    launches = {training.ELASTIC: ("run_elastic",)}
    if bench.baselines:
        launches["torchrun and a checkpoint"] = ("torchrun", *TORCH["c10d, tight"])
    worker = [sys.executable, "-P", str(Path(__file__).with_name("sharded_worker.py"))]
    with mock.patch.multiple(training, _WORKER=worker, _LIMIT=200):
        timings = {
            name: Timing.of(name, training._runs(bench.etcd.url, launch, []), bench.repeats(3))
            for name, launch in launches.items()
        }
    work = "FSDP2, 100 million parameters: SIGKILL of 1 of 3 to the next step"
    table = Table("Back to training, with shards", ["", work], [*map(list, timings.items())])
    ours = timings.pop(training.ELASTIC)
    return Findings([Target.faster(work, ours, timings, 5)], [table])
