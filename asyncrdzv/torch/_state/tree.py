"""State as a tree of containers, with tensors and plain values for leaves."""

import copy
import io
from collections import Counter, OrderedDict
from collections.abc import Callable
from typing import Any

import torch

from asyncrdzv.errors import ConfigError

_IMMUTABLE = frozenset({bool, bytes, complex, float, int, str, type(None), torch.Size})
_TENSORS = (torch.Tensor, torch.nn.Parameter)
_DICTS = (dict, OrderedDict, Counter)
_SHARDED = ("DTensor", "ShardedTensor")

_loadable: set[type] = set()


def map_tensors(tree: Any, change: Callable[[torch.Tensor], Any], name: str = "state") -> Any:
    """A copy of `tree` with each tensor passed through `change`, in a fixed order.

    Refuses whatever a peer could not load safely, so that it shows now and not at a regroup.
    """
    kind = type(tree)
    if kind in _IMMUTABLE:
        return tree
    if kind in _TENSORS:
        return change(tree)
    if kind in _DICTS:
        result = copy.copy(tree)  # Keeps the `_metadata` of a module's state_dict.
        for key, value in tree.items():
            map_tensors(key, change, f"a key of {name}")
            result[key] = map_tensors(value, change, name)
        return result
    if kind in (list, tuple, set):
        return kind([map_tensors(item, change, name) for item in tree])
    if kind.__module__ == "numpy" and getattr(tree, "shape", None) == ():
        return map_tensors(tree.item(), change, name)
    if kind not in _loadable:
        _check(tree, name)
        _loadable.add(kind)
    return copy.deepcopy(tree)


def dumps(tree: Any) -> bytearray:
    buffer = io.BytesIO()
    torch.save(tree, buffer)
    return bytearray(buffer.getbuffer())


def loads(data: bytes | bytearray) -> Any:
    """Unpickle only what torch deems safe, and put GPU tensors on this process's own GPU."""

    def place(storage: Any, saved_on: str) -> Any:
        return storage.cuda() if saved_on.startswith("cuda") else storage

    return torch.load(io.BytesIO(data), weights_only=True, map_location=place)


def _check(leaf: object, name: str) -> None:
    kind = type(leaf).__name__
    if kind in _SHARDED:
        raise ConfigError(
            f"{name} is sharded (it holds a {kind}), so no one peer could hand it over; keep it "
            "out of ElasticState and load it from a checkpoint at the start of `train`"
        )
    try:
        loads(dumps(leaf))
    except Exception as error:
        raise ConfigError(
            f"{name} holds a {kind}, which peers would have to unpickle; use tensors, numbers, "
            "text, lists and dicts, pass an object with state_dict and load_state_dict as an "
            "argument of its own, or allow the type with torch.serialization.add_safe_globals"
        ) from error
