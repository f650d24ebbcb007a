"""A training script that knows nothing of asyncrdzv. It ends once it has only two ranks."""

import itertools
import os
import time

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
torch.manual_seed(dist.get_rank())
weight = torch.zeros(4, requires_grad=True)
for step in itertools.count():
    inputs = torch.randn(16, 4)
    loss = (inputs @ (weight - 1)).square().mean()
    [gradient] = torch.autograd.grad(loss, weight)
    dist.all_reduce(gradient)
    weight.data -= 0.1 * gradient / dist.get_world_size()
    if step == 50:
        os.write(
            1,
            f"world={dist.get_world_size()} restarts={os.environ['TORCHELASTIC_RESTART_COUNT']} "
            f"weight={weight.mean().item():.2f}\n".encode(),
        )
        if dist.get_world_size() == 2:
            break
    if step > 50:
        time.sleep(0.02)
dist.destroy_process_group()
