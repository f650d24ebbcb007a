"""What an optimizer's own `state_dict` and `load_state_dict` get wrong at a restart."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer


def parameters_of(optimizer: Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def state_by_index(optimizer: Optimizer) -> list[Any]:
    """The live state of each parameter. Unlike `state_dict()`, it is never a collective."""
    return [optimizer.state.get(parameter, {}) for parameter in parameters_of(optimizer)]


def restore_dtypes(optimizer: Optimizer, saved: Mapping[str, Any]) -> None:
    """Undo the cast of the state to each parameter's dtype, which `load_state_dict` makes."""
    for index, live in enumerate(state_by_index(optimizer)):
        for key, value in saved["state"].get(index, {}).items():
            loaded = live.get(key)
            if type(value) is type(loaded) is torch.Tensor and value.dtype != loaded.dtype:
                live[key] = value.to(loaded.device, copy=True)


@contextlib.contextmanager
def state_for_unused_parameters(optimizer: Optimizer) -> Iterator[None]:
    """Lend zeros to each sharded parameter that has had no gradient yet, during a save.

    torch's loader of sharded state fails if a trainable parameter has none.
    """
    example: dict[str, Any] = next(filter(None, optimizer.state.values()), {})
    lacking = [
        each
        for each in parameters_of(optimizer)
        if example and isinstance(each, DTensor) and each.requires_grad
        if not optimizer.state.get(each)
    ]
    for parameter in lacking:
        optimizer.state[parameter] = {
            key: torch.zeros_like(parameter) if isinstance(value, DTensor) else value * 0
            for key, value in example.items()
        }
    try:
        yield
    finally:
        for parameter in lacking:
            del optimizer.state[parameter]
