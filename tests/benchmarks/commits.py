"""What `ElasticState.commit()` adds to a training step."""

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from asyncrdzv import BlockingRendezvous
from asyncrdzv.torch import ElasticState, run_elastic
from asyncrdzv.torch._tensors.packing import pack
from tests.benchmarks import worker
from tests.benchmarks.contenders import Plan
from tests.benchmarks.figures import Findings, Table, Timing, size
from tests.benchmarks.processes import call_all, forked, now

RANKS = 2
#: In the first steps the optimizer, DDP and the snapshot allocate their memory.
_WARM_UP = 2


def large_model():
    return nn.Sequential(*(nn.Linear(2500, 2500) for _ in range(16)))


class Trainer:
    def measure(self, plan, build, steps):
        model = build()
        state = ElasticState(model=model, optimizer=torch.optim.Adam(model.parameters()))

        def train(membership, state):
            wrapped = DistributedDataParallel(state.model, init_sync=False)
            stepping, committing = [], []
            for _ in range(_WARM_UP + steps):
                start = now()
                worker.step(wrapped, state.optimizer, model[0].in_features)
                dist.barrier()  # Or a commit would be charged for the wait for a slower rank.
                stepped = now()
                state.commit()
                stepping.append(stepped - start)
                committing.append(now() - stepped)
            return stepping[_WARM_UP:], committing[_WARM_UP:]

        rendezvous = BlockingRendezvous(plan.url, run_id=plan.run_id, min_nodes=RANKS)
        stepping, committing = run_elastic(rendezvous, train, state, linger=0)
        parameters = sum(each.numel() for each in model.parameters())
        return parameters, sum(pack(state.state_dict()).layout.sizes), stepping, committing


def commit(bench):
    rows = []
    with forked(Trainer, [()] * RANKS) as trainers:
        for build, steps in ((worker.small_model, 200), (large_model, 3)):
            plan = Plan(bench.etcd.url, RANKS, RANKS)
            replies = call_all(trainers, "measure", plan, build, bench.repeats(steps), limit=120)
            parameters, copied, stepping, committing = replies[0]
            step, cost = Timing(stepping), Timing(committing)
            share = f"{cost.median / step.median:.0%}"
            rows.append([f"{parameters:,} parameters", size(copied), cost, step, share])
    header = [f"Adam, {RANKS} ranks, CPU", "State copied", "`commit()`", "Step without it", "Added"]
    return Findings([], [Table("What a commit costs", header, rows)])
