"""Start the workers of several jobs, watch them, and replace those that fail.

Try: python examples/supervisor.py gpt bert --crash-at 10
"""

import argparse
import itertools
import os
import signal
import sys
from contextlib import AsyncExitStack, aclosing, suppress

import anyio

from asyncrdzv import Job, JobFinishedError, LocalEtcd, Rendezvous, StaleRoundError


class Supervisor:
    """Keeps one job's workers running until the job has finished."""

    def __init__(self, url, run_id, args):
        self.url, self.run_id, self.args = url, run_id, args
        self.processes = {}
        self.restarts = 0
        self.finished = False

    async def run(self):
        async with aclosing(Job(self.url, self.run_id).events()) as events:
            await anext(events)  # The snapshot. Workers start after it, so nothing is missed.
            async with anyio.create_task_group() as self.tasks:
                self.tasks.start_soon(self.watch, events)
                async with anyio.create_task_group() as workers:
                    for slot in range(self.args.workers):
                        workers.start_soon(self.keep_running, slot)
                self.finished |= not self.tasks.cancel_scope.cancel_called
                self.tasks.cancel_scope.cancel()
        self.say("finished" if self.finished else "failed")

    async def watch(self, events):
        async for event in events:
            if event.kind == "round":
                ranks = ", ".join(node.node_id for node in event.status.nodes)
                self.say(f"round {event.status.round}: {ranks}")
            elif event.kind in ("died", "evicted"):
                self.say(f"{event.node.node_id} {event.kind}")
                # A frozen process has lost its place, but would never exit by itself.
                if process := self.processes.get(event.node.node_id):
                    with suppress(ProcessLookupError):
                        process.kill()
            elif event.kind == "finished":
                self.finished = True
                # A replacement that came too late would wait for a new run. This ends it.
                self.tasks.cancel_scope.deadline = anyio.current_time() + 10

    async def keep_running(self, slot):
        for life in itertools.count():
            # A new id for each life, so that late news of a death cannot hit the replacement.
            node_id = f"worker-{slot}.{life}"
            code = await self.run_worker(node_id)
            if code == 0 or self.finished:
                return
            if self.restarts == self.args.max_restarts:
                self.say(f"{node_id} exited with {code}; no restarts are left")
                self.tasks.cancel_scope.cancel()
                return
            self.restarts += 1
            self.say(f"{node_id} exited with {code}; replacing it")

    async def run_worker(self, node_id):
        env = {**os.environ, "ASYNCRDZV_URL": self.url}
        # Put your training command here.
        command = [sys.executable, *sys.argv, "--as-worker", self.run_id, node_id]
        # Cancelling this task kills the process.
        async with await anyio.open_process(
            command, env=env, stdout=None, stderr=None, start_new_session=True
        ) as process:
            self.say(f"started {node_id} as process {process.pid}")
            self.processes[node_id] = process
            try:
                return await process.wait()
            finally:
                del self.processes[node_id]

    def say(self, text):
        say(self.run_id, text)


def say(run_id, text):
    """One write for the whole line, since the workers share the supervisor's output."""
    print(f"{run_id}: {text}\n", end="", flush=True)


async def supervise(args):
    async with AsyncExitStack() as stack:
        url = os.environ.get("ASYNCRDZV_URL") or (await stack.enter_async_context(LocalEtcd())).url
        supervisors = [Supervisor(url, run_id, args) for run_id in args.jobs]
        async with anyio.create_task_group() as everything:
            everything.start_soon(cancel_on_signal, everything.cancel_scope)
            async with anyio.create_task_group() as jobs:
                for supervisor in supervisors:
                    jobs.start_soon(supervisor.run)
            everything.cancel_scope.cancel()
    return 0 if all(supervisor.finished for supervisor in supervisors) else 1


async def cancel_on_signal(scope):
    with anyio.open_signal_receiver(signal.SIGINT, signal.SIGTERM, signal.SIGHUP) as signals:
        await anext(signals)
        scope.cancel()


async def work(args):
    """Stands in for training: the ranks count steps together."""
    url, (run_id, node_id) = os.environ["ASYNCRDZV_URL"], args.as_worker
    step = 0
    async with Rendezvous(url, run_id=run_id, node_id=node_id, min_nodes=args.workers) as node:
        with suppress(JobFinishedError):
            while True:
                membership = await node.join()
                with suppress(StaleRoundError):
                    # A newcomer learns from the survivors how far they have come.
                    step = max(map(int, await membership.all_gather("resume", str(step))))
                    if membership.rank == 0:
                        say(run_id, f"working from step {step}")
                    while step < args.steps and membership.state == "current":
                        if (step, node_id) == (args.crash_at, "worker-0.0"):
                            signal.raise_signal(signal.SIGKILL)
                        await anyio.sleep(0.05)
                        await membership.barrier("step")
                        step += 1
                    if step == args.steps:
                        return await node.finish()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="+", metavar="RUN_ID")
    parser.add_argument("--workers", type=int, default=3, help="processes for each job")
    parser.add_argument("--max-restarts", type=int, default=3, help="for each job")
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--crash-at", type=int, metavar="STEP", help="one worker dies there")
    parser.add_argument("--as-worker", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    sys.exit(anyio.run(work if args.as_worker else supervise, args))
