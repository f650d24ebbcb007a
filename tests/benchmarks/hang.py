"""What a hang costs with no settings: `python -m tests.benchmarks.hang`.

Three launchers with `--in-process` train on loopback, with steps of 0.2 s. Rank 1 calls
`time.sleep(3600)` in a step, and the figure is rank 0's time between two commits. In a second job
it has first kept the others waiting for 5 s, which makes them as patient as they get.
"""

import contextlib
import os
import subprocess
import sys
import time

from asyncrdzv import BlockingRendezvous, LocalEtcd

JOBS = {"after steady steps": 0, "after a slow step": 5}


def worker(slow_seconds):
    import torch

    from asyncrdzv.torch import ElasticState, run_elastic

    def train(membership, state):
        model = torch.nn.parallel.DistributedDataParallel(state.model, init_sync=False)
        while True:
            state.step += membership.world_size == 3
            if (membership.rank, membership.world_size) == (1, 3):
                time.sleep({10: slow_seconds, 30: 3600}.get(state.step, 0))
            time.sleep(0.2)
            model(torch.ones(1)).backward()
            state.commit()
            commits.append(time.monotonic())
            if (membership.rank, state.step, membership.world_size) == (0, 29, 2):
                print(f"{commits[-1] - commits[-2]:.1f} s", flush=True)

    commits = []
    state = ElasticState(model=torch.nn.Linear(1, 1), step=0)
    run_elastic(BlockingRendezvous.from_env(), train, state)


def main():
    with LocalEtcd() as etcd, contextlib.ExitStack() as stack:
        outputs = {}
        for name, seconds in JOBS.items():
            flags = f"--url={etcd.url}", f"--rdzv-id={seconds}", "--nnodes=2:3", "--in-process"
            script = "-m", __spec__.name, str(seconds)
            command = sys.executable, "-m", "asyncrdzv._cli", "run", *flags, *script
            reading, writing = os.pipe()
            outputs[name] = stack.enter_context(open(reading))
            for _ in range(3):
                stack.callback(subprocess.Popen(command, stdout=writing).kill)
        for name, output in outputs.items():
            print(f"{name}: {output.readline().strip()}")


if __name__ == "__main__":
    worker(int(sys.argv[1])) if sys.argv[1:] else main()
