"""A training process that writes down when it reaches each stage.

`worker.py LOG NODE` is a plain DDP script with a checkpoint, for torchrun or `asyncrdzv run`.
`worker.py LOG NODE URL RUN_ID` uses run_elastic.
"""

import itertools
import json
import os
import sys
import time

#: Stands for a step's work on a GPU, during which the cores are free.
STEP_SECONDS = 0.01
MIN_NODES, MAX_NODES = 2, 3


def note(log, node, stage, **facts):
    with open(log, "a") as file:
        file.write(
            json.dumps({"node": node, "stage": stage, "at": time.monotonic(), **facts}) + "\n"
        )


def small_model():
    from torch import nn

    return nn.Sequential(nn.Linear(128, 256), nn.ReLU(), nn.Linear(256, 128))


def step(model, optimizer, width=128):
    import torch

    optimizer.zero_grad()
    model(torch.randn(8, width)).square().mean().backward()
    optimizer.step()


def main(log, node, url=None, run_id=None):
    note(log, node, "started")
    import torch
    import torch.distributed as dist
    from torch.nn.parallel import DistributedDataParallel

    model = small_model()
    optimizer = torch.optim.Adam(model.parameters())  # This imports torch._dynamo, which is slow.
    note(log, node, "imported")

    checkpoint = f"{log}.checkpoint"

    def save():
        partial = f"{checkpoint}.{os.getpid()}"
        torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, partial)
        os.replace(partial, checkpoint)

    def train(membership=None, state=None):
        wrapped = DistributedDataParallel(model, init_sync=state is None)
        step(wrapped, optimizer)
        restarts = int(os.environ.get("TORCHELASTIC_RESTART_COUNT", 0))
        place = {"rank": dist.get_rank(), "world_size": dist.get_world_size()}
        note(log, node, "stepped", restarts=restarts, pid=os.getpid(), **place)
        for done in itertools.count():
            if state:
                state.commit()
            elif done % 20 == 0 and dist.get_rank() == 0:
                save()
            time.sleep(STEP_SECONDS)
            step(wrapped, optimizer)

    if url:
        from asyncrdzv import BlockingRendezvous
        from asyncrdzv.torch import ElasticState, run_elastic

        sizes = {"min_nodes": MIN_NODES, "max_nodes": MAX_NODES}
        rendezvous = BlockingRendezvous(url, run_id=run_id, **sizes)
        run_elastic(rendezvous, train, ElasticState(model=model, optimizer=optimizer))
    else:
        dist.init_process_group("gloo")
        if os.path.exists(checkpoint):
            saved = torch.load(checkpoint)
            model.load_state_dict(saved["model"])
            optimizer.load_state_dict(saved["optimizer"])
        train()


if __name__ == "__main__":
    main(*sys.argv[1:])
