"""Collectives over the default group. Without one, the process is the only rank."""

import json
from typing import Any

import torch
import torch.distributed as dist


def gather_rows(rows: torch.Tensor) -> list[torch.Tensor]:
    """Each rank's tensor. Their first dimensions may differ."""
    if not dist.is_initialized():
        return [rows]
    counts = torch.zeros(dist.get_world_size(), dtype=torch.int64, device=rows.device)
    counts[dist.get_rank()] = len(rows)
    dist.all_reduce(counts)
    padded = rows.new_zeros(int(counts.max()), *rows.shape[1:])
    padded[: len(rows)] = rows.detach()
    parts = [torch.empty_like(padded) for _ in counts]
    dist.all_gather(parts, padded)
    return [part[:count] for part, count in zip(parts, counts.tolist(), strict=True)]


def gather(value: Any) -> list[Any]:
    """Each rank's value, which travels as JSON."""
    on_cpu = not dist.is_initialized() or "gloo" in dist.get_backend_config()
    device = "cpu" if on_cpu else torch.accelerator.current_accelerator()
    data = torch.frombuffer(bytearray(json.dumps(value).encode()), dtype=torch.uint8)
    return [json.loads(bytes(part.tolist())) for part in gather_rows(data.to(device))]
