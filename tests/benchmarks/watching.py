"""What the watch for hung ranks adds to a step.

Two runs differ by more than that, so its two parts are timed directly: all the CPU time of the
background loop, which holds the GIL meanwhile, and what a commit does for it.
"""

import time

import torch
from torch.nn.parallel import DistributedDataParallel

from asyncrdzv import BlockingRendezvous
from asyncrdzv._runtime import bridge
from asyncrdzv.torch import ElasticState, run_elastic
from asyncrdzv.torch._c10d.hangs import hang_detector
from tests.benchmarks import worker
from tests.benchmarks.contenders import Plan
from tests.benchmarks.figures import Findings, Table, duration
from tests.benchmarks.processes import call_all, forked, now

_RANKS, _WARM_UP = 2, 200


async def _loops_cpu():
    return time.thread_time()


class Trainer:
    def measure(self, plan, hang_timeout, steps):
        model = worker.small_model()
        state = ElasticState(model=model, optimizer=torch.optim.Adam(model.parameters()))

        def train(membership, state):
            wrapped = DistributedDataParallel(model, init_sync=False)

            def run(count):
                start, cpu, noting = now(), bridge.block(_loops_cpu()), 0
                for _ in range(count):
                    worker.step(wrapped, state.optimizer, model[0].in_features)
                    before = now()
                    hang_detector.note_commit()
                    noting += now() - before
                    state.commit()
                return now() - start, bridge.block(_loops_cpu()) - cpu, noting

            run(_WARM_UP)
            return [each / steps for each in run(steps)]

        rendezvous = BlockingRendezvous(plan.url, run_id=plan.run_id, min_nodes=_RANKS)
        return run_elastic(rendezvous, train, state, linger=0, hang_timeout=hang_timeout)


def watch(bench):
    rows = []
    with forked(Trainer, [()] * _RANKS) as trainers:
        for hang_timeout in (None, 2):
            plan, steps = Plan(bench.etcd.url, _RANKS, _RANKS), 200 if bench.quick else 3000
            step, *costs = call_all(trainers, "measure", plan, hang_timeout, steps, limit=120)[0]
            cells = *map(duration, [step, *costs]), f"{sum(costs) / step:.2%}"
            rows.append([f"`hang_timeout={hang_timeout}`", *cells])
    header = ["65,920 parameters", "A step", "Background loop", "In `commit()`", "Added"]
    return Findings([], [Table("What the watch for hangs costs", header, rows)])
