"""State dicts: nested dicts, lists and tuples, whose tensors may be sharded."""

import copy
import io
import pickle
from collections.abc import Callable, Iterator, Mapping
from typing import Any, cast

import torch
from torch.distributed.tensor import DTensor, distribute_tensor

from asyncrdzv import ConfigError

#: What `torch.compile` and activation checkpointing add to the names in a module.
_WRAPPERS = ("_orig_mod.", "_checkpoint_wrapped_module.")


def plain_name(name: str) -> str:
    for wrapper in _WRAPPERS:
        name = name.replace(wrapper, "")
    return name


def leaves(tree: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """Each value that is no container, with its keys joined by dots."""
    if isinstance(tree, Mapping | list | tuple):
        for key, value in tree.items() if isinstance(tree, Mapping) else enumerate(tree):
            yield from leaves(value, f"{path}.{key}")
    else:
        yield plain_name(path), tree


def map_tensors(
    tree: Any, change: Callable[[str, Any], Any], path: str = "", *, kind: type = torch.Tensor
) -> Any:
    """Copied containers, with `change(path, leaf)` in place of each leaf of that `kind`."""
    if isinstance(tree, kind):
        return change(plain_name(path), tree)
    if isinstance(tree, dict):
        changed = copy.copy(tree)  # A module's state dict has its version in an attribute.
        for key, value in tree.items():
            changed[key] = map_tensors(value, change, f"{path}.{key}", kind=kind)
        return changed
    if type(tree) in (list, tuple):
        items = enumerate(tree)
        return type(tree)(map_tensors(each, change, f"{path}.{n}", kind=kind) for n, each in items)
    return tree


def unshard(tensor: torch.Tensor) -> torch.Tensor:
    """The whole tensor. For a sharded one this is a collective."""
    if not isinstance(tensor, DTensor):
        return tensor
    # With CPU offloading, the shards are not on the mesh's device.
    return cast(DTensor, tensor.detach().to(tensor.device_mesh.device_type)).full_tensor().cpu()


def shard_like(saved: Any, live: Any) -> Any:
    """`saved`, with its whole tensors cut as those at the same places in `live` are."""
    sharded = {path: leaf for path, leaf in leaves(live) if isinstance(leaf, DTensor)}

    def shard(path: str, tensor: torch.Tensor) -> torch.Tensor:
        if (like := sharded.get(path)) is None or isinstance(tensor, DTensor):
            return tensor
        return distribute_tensor(tensor, like.device_mesh, like.placements, src_data_rank=None)

    return map_tensors(saved, shard)


def check_loadable(name: str, tree: Any) -> None:
    """Refuse a state that could be saved, but that a restart would not load."""
    file = io.BytesIO()
    try:
        torch.save(map_tensors(tree, lambda *_: None), file)
        torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    except (pickle.PickleError, AttributeError, TypeError) as error:
        raise ConfigError(
            f"the state_dict of {name} has a value that a restart could not load safely; use "
            "tensors, numbers, text, lists and dicts, or call torch.serialization.add_safe_globals"
        ) from error
