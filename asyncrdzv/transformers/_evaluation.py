"""The last batch of an evaluation, which Accelerate fills up with the dataset's first samples."""

from collections.abc import Mapping
from typing import Any

import torch
from accelerate import Accelerator


def without_repeats(inputs: Any, accelerator: Accelerator) -> tuple[dict[str, Any], bool] | None:
    """The batch cut to the length of the short one, and whether this rank has that one.

    Every rank gets an answer, or none does, since a loss may make collectives.
    """
    loop = accelerator.gradient_state
    is_filled = accelerator.num_processes > 1 and loop.end_of_dataloader and loop.remainder > 0
    if not (is_filled and isinstance(inputs, Mapping)):
        return None
    sizes = {each.shape[:1] if isinstance(each, torch.Tensor) else () for each in inputs.values()}
    if len(sizes) != 1 or not (size := sizes.pop()):  # There is no telling what a sample is.
        return None
    rank, real = divmod(loop.remainder, size[0])
    short = {name: each[:real] for name, each in inputs.items()}
    return (short, rank == accelerator.process_index) if real else None
