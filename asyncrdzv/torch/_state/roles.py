"""Which entries of a state must be the same on all ranks."""

from collections.abc import Iterator, Mapping
from typing import Any, Literal

import torch
from torch.nn import Module
from torch.optim import Optimizer

from asyncrdzv.torch._compat import EXTRA_STATE
from asyncrdzv.torch._state.comparison import entries
from asyncrdzv.torch._state.details import Values, is_loader, parts_of, renormed_weights
from asyncrdzv.torch._tensors.packing import has_plain_memory
from asyncrdzv.torch._tensors.tree import Path, is_tensor

Role = Literal["trained", "other"]


def compared_entries(objects: Values, tree: Mapping[str, Any]) -> Iterator[tuple[Path, Role, Any]]:
    """The entries of `tree`, which the live `objects` have just given, each with its role.

    What a forward pass changes may differ, as a loader's place may, and is left out. Tensors are
    known by their memory, so that those inside a wrapper of the user's count too.
    """
    optimizers = [each for _, each in parts_of(objects, Optimizer)]
    modules = [each for _, each in parts_of(objects, Module)]
    groups = [group["params"] for each in optimizers for group in each.param_groups]
    trained = _addresses([groups, [[*each.state.values()] for each in optimizers]])
    free = _addresses([[*each.buffers(), *renormed_weights(each)] for each in modules])
    for name, value in tree.items():
        if is_loader(objects.get(name)):
            continue
        is_optimizer = isinstance(objects.get(name), Optimizer)
        for path, leaf in entries(value, (name,)):
            address = leaf.data_ptr() if _has_address(leaf) else None
            if address in free or any(str(key).endswith(EXTRA_STATE) for key in path[1:]):
                continue
            is_trained = address in trained or (is_optimizer and path[1:2] == ("state",))
            yield path, "trained" if is_trained else "other", leaf


def _addresses(tree: Any) -> set[int]:
    return {leaf.data_ptr() for _, leaf in entries(tree) if _has_address(leaf)}


def _has_address(leaf: torch.Tensor) -> bool:
    return is_tensor(leaf) and has_plain_memory(leaf)
