"""How commits and regroups grow with the number of tensors, and planning with that of the ranks.

The models are flat lists of tiny layers under Adam, so the time is all overhead. Each parameter
makes four tensors. The ranks regroup at the same size, so nothing waits for a death to be noticed.
"""

import json
import statistics

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

from asyncrdzv import BlockingRendezvous, StaleRoundError
from asyncrdzv._training.resharding import Sharding, load_cells, plan_reshard
from asyncrdzv.torch import ElasticState, run_elastic
from tests.benchmarks.contenders import Plan
from tests.benchmarks.figures import TIMES, Findings, Table, Target, Timing, duration, number
from tests.benchmarks.processes import call_all, forked, now

_COUNTS = 1_000, 10_000
_HOST = 8


class Trainer:
    def measure(self, plan, tensors, sharded, repeats):
        """The medians of a commit, and of a regroup without the program's own work in it."""
        commits, regroups = [], []

        def build():
            model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(tensors // 8)))
            for parameter in model.parameters():
                nn.init.zeros_(parameter)
            if sharded:
                fully_shard(model, mesh=dist.init_device_mesh("cpu", (2,)))
            return {"model": model, "optimizer": torch.optim.Adam(model.parameters())}

        def train(membership, state):
            nonlocal left
            regroups.append(now() - left)
            if sharded:
                objects = build()
                dist.barrier()
                start = now()
                state.attach(**objects)
                regroups[-1] += now() - start
            if not state.commits:
                for parameter in state.model.parameters():
                    parameter.grad = torch.ones_like(parameter)
                state.optimizer.step()
                for _ in range(2 + repeats):
                    dist.barrier()
                    start = now()
                    state.commit()
                    commits.append(now() - start)
            if len(regroups) <= repeats:
                state.commit()  # Or the job would give up.
                dist.barrier()
                left = now()
                raise StaleRoundError("regroup")

        left, state = now(), ElasticState(**{} if sharded else build())
        rendezvous = BlockingRendezvous(plan.url, run_id=plan.run_id, min_nodes=2)
        run_elastic(rendezvous, train, state, linger=0)
        return statistics.median(commits[2:]), statistics.median(regroups[1:])


def _plans(before, after, tensor_parallel):
    """Yields one rank's time, from the ranks' JSON on. No two tensors have the same shape."""

    def sharding(size):
        data = size // tensor_parallel
        cuts = [((0, data),), ((0, tensor_parallel), (0, data)), ((0, data), (1, tensor_parallel))]
        places = (divmod(rank, tensor_parallel) for rank in range(size))
        cells = [[(d,), (t, d), (d, t)] for d, t in places]
        return Sharding({key: n % 3 for n, key in enumerate(shapes)}, cuts), cells

    shapes = {f"model.{n}.weight": (4096 + 8 * n, 4096) for n in range(1000)}
    (old, parts), (new, wants) = sharding(before), sharding(after)
    held = ([r, (r + _HOST) % before] if r < before else [] for r in range(after))
    texts = [json.dumps([w, {n: parts[n] for n in h}]) for w, h in zip(wants, held, strict=True)]
    for rank in after // 2, after - 1, 0:
        start = now()
        messages = [json.loads(text) for text in texts]
        offers = [{int(n): load_cells(c) for n, c in each.items()} for _, each in messages]
        plan_reshard(rank, shapes, old, offers, new, [load_cells(each) for each, _ in messages])
        yield now() - start


def tensors(bench):
    rows, targets = [], []
    for name, sharded in ("Replicated", False), ("FSDP2", True):
        found = []
        for count in _COUNTS:
            with forked(Trainer, [()] * 2) as trainers:
                order = Plan(bench.etcd.url, 2, 2), count, sharded, bench.repeats(3)
                found.append(call_all(trainers, "measure", *order, limit=300)[0])
        for work, (few, many) in zip(("commit", "regroup"), zip(*found, strict=True), strict=True):
            ratio = f"{number(many / few)}{TIMES}"
            rows.append([f"{name}: a {work}", duration(few), duration(many), ratio])
            # In proportion, give or take a fifth for caches and the garbage collector.
            targets.append(
                Target(f"{name}: growth of a {work}", f"12{TIMES}", ratio, many < 12 * few)
            )
    plans = {
        f"{before:,} to {after:,} ranks, {name}": Timing([*_plans(before, after, size)])
        for name, size in (("FSDP2", 1), (f"FSDP2 with tensor parallelism of {_HOST}", _HOST))
        for before, after in ((1024 + _HOST, 1024), (512, 1024))
    }
    longest = max(max(each.samples) for each in plans.values())
    targets.append(Target("Planning for 1,024 ranks", "1 s", duration(longest), longest < 1))
    header = ["2 ranks", *(f"{count:,} tensors" for count in _COUNTS), "Growth"]
    planning = Table(
        "Planning a new layout", ["1,000 tensors", "One rank"], [*map(list, plans.items())]
    )
    return Findings(targets, [Table("Many tensors", header, rows), planning])
