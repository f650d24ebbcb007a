"""The same small step under torchrun and under `launch`. Rank 0 says when the first one ended."""

import sys
import time

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

model = torch.nn.Linear(64, 64)
optimizer = torch.optim.AdamW(model.parameters())


def step(parallel):
    optimizer.zero_grad()
    parallel(torch.randn(16, 64)).square().mean().backward()
    optimizer.step()
    return time.monotonic()


def train(membership, state):
    parallel = DistributedDataParallel(model, init_sync=False)
    first = step(parallel)
    while True:
        state.report(at=first, size=membership.world_size)
        state.commit()
        time.sleep(0.01)
        step(parallel)


if sys.argv[1:]:
    from asyncrdzv import BlockingRendezvous
    from asyncrdzv.torch import ElasticState, run_elastic

    run_elastic(
        BlockingRendezvous.from_env(), train, ElasticState(model=model, optimizer=optimizer)
    )
else:
    dist.init_process_group("gloo")
    ended = step(DistributedDataParallel(model))
    if dist.get_rank() == 0:
        print(ended)
    dist.destroy_process_group()
