"""One number, added up over the default process group, whatever its backend."""

import torch
import torch.distributed as dist


def sum_of_ranks(value: float) -> float:
    if not dist.is_initialized():
        return value
    on_cpu = "gloo" in dist.get_backend_config()
    device = "cpu" if on_cpu else torch.accelerator.current_accelerator()
    total = torch.tensor(value, dtype=torch.float64, device=device)
    dist.all_reduce(total)
    return total.item()
