"""Start the workers of several jobs, and replace those that fail.

Try: python examples/supervisor.py gpt bert --crash-at 10
"""

import argparse
import asyncio
import os
import signal
import sys
from contextlib import suppress

from asyncrdzv import Rendezvous, StaleRoundError, WorkerFailedError, launch


async def work():
    """Stands in for training: the ranks count steps together."""
    step = 0
    async with Rendezvous.from_env() as node:
        while step < args.steps:
            membership = await node.join()
            with suppress(StaleRoundError):
                # A newcomer learns from the survivors how far they have come.
                step = max(map(int, await membership.all_gather("resume", str(step))))
                if membership.rank == 0:
                    print(f"{node.run_id}: round {membership.round} works from step {step}")
                while step < args.steps:
                    if (step, membership.round, membership.rank) == (args.crash_at, 1, 0):
                        signal.raise_signal(signal.SIGKILL)
                    await asyncio.sleep(0.05)
                    await membership.barrier("step")
                    step += 1
        await node.finish()
    return step


async def supervise(run_id):
    """Whether the job has finished. One job's failure leaves the others running."""
    url = os.environ.get("ASYNCRDZV_URL") or None
    sizes = {"nodes": args.workers, "min_nodes": args.workers}
    async with launch(work, url=url, run_id=run_id, max_restarts=args.restarts, **sizes) as run:
        print(f"{run_id}: started processes {run.pids}", flush=True)
        try:
            print(f"{run_id}: finished after {await run.wait()} steps", flush=True)
        except WorkerFailedError as error:
            print(f"{run_id}: failed, because {error}", flush=True)
            return False
    return True


async def main():
    return 0 if all(await asyncio.gather(*map(supervise, args.jobs))) else 1


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("jobs", nargs="+", metavar="RUN_ID")
parser.add_argument("--workers", type=int, default=3, help="processes for each job")
parser.add_argument("--max-restarts", dest="restarts", type=int, default=3, help="for each job")
parser.add_argument("--steps", type=int, default=40)
parser.add_argument("--crash-at", type=int, metavar="STEP", help="one worker dies there")
args = parser.parse_args()
sys.exit(asyncio.run(main()))
