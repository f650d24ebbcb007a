"""The same training for both of the launcher's modes, and for no launcher: `FOLDER MODE`.

A step's batch is split among however many ranks there are, so all runs have the same weights. It
trains until the file `stop` is there, and hangs once if `hang-<pid>` is.
"""

import os
import sys
import time
from datetime import timedelta
from pathlib import Path
from types import SimpleNamespace

import torch
import torch.distributed as dist

from tests.hosts.journal import Journal

BATCH, WIDTH = 12, 8


def gradient(weights, step, rank=0, world_size=1):
    inputs = torch.randn(BATCH, WIDTH, generator=torch.Generator().manual_seed(step)).double()
    mine = inputs[rank::world_size]
    return mine.T @ (mine @ weights - mine.sin().sum(1)) / BATCH


def undisturbed(steps):
    weights = torch.zeros(WIDTH).double()
    for step in range(steps):
        weights -= 0.01 * gradient(weights, step)
    return weights


def train(folder, state, commit):
    rank, size, journal = dist.get_rank(), dist.get_world_size(), Journal(folder / "journal")
    me = {"pid": os.getpid(), "rank": rank, "size": size, "local": int(os.environ["LOCAL_RANK"])}
    for done in range(sys.maxsize):
        if (folder / f"hang-{os.getpid()}").exists():
            time.sleep(600)
        stop = torch.tensor([float((folder / "stop").exists())])
        dist.all_reduce(sums := torch.cat([gradient(state.weights, state.step, rank, size), stop]))
        if sums[-1]:
            facts = {"steps": state.step, "weights": state.weights.tolist(), **me}
            return journal.note(os.environ["LAUNCHER"], "end", **facts)
        state.weights -= 0.01 * sums[:-1]
        state.step += 1
        commit()
        if done == 2:
            journal.note(os.environ["LAUNCHER"], "trains", **me)
        time.sleep(0.05)
    return None


def with_checkpoints(folder):
    dist.init_process_group("gloo", timeout=timedelta(seconds=60))
    file = folder / "checkpoint"
    fresh = {"weights": undisturbed(0), "step": 0}
    # Ranks that read the file for themselves might see different ones.
    dist.broadcast_object_list(found := [torch.load(file) if file.exists() else fresh])
    state = SimpleNamespace(**found[0])

    def save():
        dist.group.WORLD.set_timeout(timedelta(seconds=5))  # Starting may take long, a step not.
        if dist.get_rank() == 0:
            torch.save(vars(state), partial := folder / f"partial-{os.getpid()}")
            partial.replace(file)

    train(folder, state, save)
    dist.destroy_process_group()


def in_process(folder):
    from asyncrdzv import BlockingRendezvous
    from asyncrdzv.torch import ElasticState, run_elastic

    run_elastic(
        BlockingRendezvous.from_env(),
        lambda membership, state: train(folder, state, state.commit),
        ElasticState(weights=undisturbed(0), step=0),
        hang_timeout=4,
    )


if __name__ == "__main__":
    (in_process if sys.argv[2] == "--in-process" else with_checkpoints)(Path(sys.argv[1]))
