"""Like worker.py, for a large model under FSDP2. Under torchrun it loads a checkpoint."""

import json
import os
import sys
import time
from pathlib import Path


def main(log, node, url=None, run_id=None):
    def note(stage, **facts):
        with open(log, "a") as file:
            line = {"node": node, "stage": stage, "at": time.monotonic(), **facts}
            file.write(json.dumps(line) + "\n")

    note("started")
    import torch
    import torch.distributed as dist
    from torch import nn
    from torch.distributed import checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
    from torch.distributed.fsdp import fully_shard

    torch.set_num_threads(1)
    note("imported")

    def build(fresh):
        with torch.device("meta"):
            model = nn.Sequential(*(nn.Linear(2500, 2500) for _ in range(16)))
        mesh = dist.init_device_mesh("cpu", (dist.get_world_size(),))
        for part in *model, model:
            fully_shard(part, mesh=mesh)
        model.to_empty(device="cpu")
        for parameter in model.parameters() if fresh else ():
            parameter.detach().to_local().uniform_(-0.02, 0.02)
        return model, torch.optim.Adam(model.parameters())

    def train(model, optimizer, fresh, save, commit):
        def step():
            optimizer.zero_grad()
            model(torch.randn(8, 2500)).square().mean().backward()
            optimizer.step()

        step()
        if fresh:
            save()
        note("stepped", restarts=0, rank=dist.get_rank(), world_size=dist.get_world_size())
        while True:
            step()
            commit()

    def in_a_round(membership, state):
        model, optimizer = build(fresh := not state.commits)
        state.attach(model=model, optimizer=optimizer)
        train(model, optimizer, fresh, state.commit, state.commit)

    if url:
        from asyncrdzv import BlockingRendezvous
        from asyncrdzv.torch import ElasticState, run_elastic

        rendezvous = BlockingRendezvous(url, run_id=run_id, min_nodes=2, max_nodes=3, last_call=30)
        # A kill that cuts one of FSDP's large messages in two costs gloo's whole timeout.
        run_elastic(rendezvous, in_a_round, ElasticState(), timeout=15)
        return

    def states():
        return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))

    dist.init_process_group("gloo")
    folder = Path(log).with_name("checkpoint")
    model, optimizer = build(fresh := not os.path.exists(folder / ".metadata"))
    if not fresh:
        dcp.load(saved := states(), checkpoint_id=folder)
        set_state_dict(
            model, optimizer, model_state_dict=saved["model"], optim_state_dict=saved["optimizer"]
        )
    train(model, optimizer, fresh, lambda: dcp.save(states(), checkpoint_id=folder), lambda: None)


if __name__ == "__main__":
    main(*sys.argv[1:])
