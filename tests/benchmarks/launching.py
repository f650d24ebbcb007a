"""From `launch`, and from `resize`, to a step; beside `torchrun --standalone`."""

import asyncio
import subprocess
import sys
import time
from pathlib import Path

from asyncrdzv import launch
from tests.benchmarks.figures import Findings, Table, Target, Timing, duration

NODES, REPEATS = 2, 5
WORKER = Path(__file__).with_name("launching_worker.py")


def launching(bench):
    torchrun, started, grown, shrunk = (Timing() for _ in range(4))
    for _ in range(bench.repeats(REPEATS)):
        if bench.baselines:
            torchrun.samples.append(_torchrun())
        for timing, seconds in zip((started, grown, shrunk), asyncio.run(_ours()), strict=True):
            timing.samples.append(seconds)
    rows = [
        [f"`torchrun --standalone`, {NODES} workers", torchrun if torchrun.samples else ""],
        [f"`launch`, {NODES} workers and a private etcd", started],
        [f"`resize` to {2 * NODES}, with standbys ready", grown],
        [f"`resize` back to {NODES}", shrunk],
    ]
    share = grown.median / started.median
    measured = f"{share:.1%}: {duration(grown.median)} against {duration(started.median)}"
    target = Target("A resize", "under a tenth of a launch", measured, share < 0.1)
    return Findings([target], [Table("Launching", ["From", "To the end of a step"], rows)])


def _torchrun():
    command = sys.executable, "-m", "torch.distributed.run", "--standalone"
    began = time.monotonic()
    done = subprocess.run(
        [*command, f"--nproc-per-node={NODES}", WORKER], capture_output=True, check=True
    )
    return float(done.stdout) - began


async def _ours():
    began = time.monotonic()
    async with launch([WORKER, "elastic"], nodes=NODES) as run:
        reports = run.job.reports()

        async def first_step_with(size):
            async for report in reports:
                if report.values["size"] == size:
                    return report.values["at"] - began
            raise AssertionError("the job has ended")

        seconds = [await first_step_with(NODES)]
        for size in 2 * NODES, NODES:
            pools = run._thread._workers._workers._pools
            while not all(pool.readiness == 2 for pool in pools.values()):
                await asyncio.sleep(0.1)
            began = time.monotonic()
            await run.resize(size)
            seconds.append(await first_step_with(size))
    return seconds
