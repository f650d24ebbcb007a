"""State as a tree of containers, with tensors and plain values for leaves."""

import contextlib
import io
import sys
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterator
from typing import Any

import torch

from asyncrdzv.errors import ConfigError
from asyncrdzv.torch._tensors.subclasses import flatten, is_subclass

#: The keys and indices that lead to a leaf.
Path = tuple[Any, ...]

_DICTS = (dict, OrderedDict, Counter)
_SIMPLE = frozenset({bool, bytes, complex, float, str, type(None), torch.Size, torch.dtype})
_TENSORS = (torch.Tensor, torch.nn.Parameter)
_SHARDED = ("DTensor", "ShardedTensor")
#: `weights_only` does not know the pickle opcode for longer integers.
_MOST_BITS = 2032

# pickle writes b"" as a call of `bytes`, which torch refuses though it loads all other bytes.
torch.serialization.add_safe_globals([bytes])


def map_leaves(tree: Any, change: Callable[[Any], Any]) -> Any:
    """A copy of `tree` with each leaf passed through `change`, in a fixed order.

    numpy's numbers become Python's on the way, in keys too.
    """
    kind = type(tree)
    if kind in _DICTS:
        result = _empty_like(tree)
        for key, value in tree.items():
            plain_key = key if type(key) is str else map_leaves(key, lambda leaf: leaf)
            result[plain_key] = map_leaves(value, change)
        return result
    if kind in (list, tuple, set):
        return kind([map_leaves(item, change) for item in tree])
    return change(tree if kind in _SIMPLE or kind in _TENSORS else plain(tree))


def plain(leaf: Any) -> Any:
    """Python's number for one of numpy's, and otherwise `leaf`."""
    return leaf.item() if _is_numpy_scalar(leaf) else leaf


def map_tensors(tree: Any, change: Callable[[torch.Tensor], Any]) -> Any:
    return map_leaves(tree, lambda leaf: change(leaf) if is_tensor(leaf) else leaf)


def map_with_paths(tree: Any, change: Callable[[Path, Any], Any], path: Path = ()) -> Any:
    """A copy of `tree` with what `leaves` gives passed through `change`."""
    if type(tree) in _DICTS:
        result = _empty_like(tree)
        for key, value in tree.items():
            result[key] = map_with_paths(value, change, (*path, key))
        return result
    if type(tree) in (list, tuple):
        return type(tree)(map_with_paths(item, change, (*path, n)) for n, item in enumerate(tree))
    return change(path, tree)


def leaves(tree: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """Each leaf with its path. A set counts as one leaf."""
    if type(tree) in _DICTS:
        for key, value in tree.items():
            yield from leaves(value, (*path, key))
    elif type(tree) in (list, tuple):
        for index, item in enumerate(tree):
            yield from leaves(item, (*path, index))
    else:
        yield path, tree


def is_tensor(leaf: object) -> bool:
    return type(leaf) in _TENSORS


def is_dtensor(leaf: object) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(leaf, module.DTensor)


def local_of(tensor: Any) -> torch.Tensor:
    """This rank's own memory of a tensor, sharded or not. It is quicker under `no_grad`."""
    local: torch.Tensor = tensor
    if is_dtensor(tensor):
        with torch.no_grad() if torch.is_grad_enabled() else contextlib.nullcontext():
            local = tensor.to_local()
    return local.detach() if is_tensor(local) else local


def is_simple(leaf: object) -> bool:
    """Whether `leaf` is immutable, and sure to load."""
    return type(leaf) in _SIMPLE or (type(leaf) is int and leaf.bit_length() <= _MOST_BITS)


def check_loadable(tree: Any, name: str) -> None:
    """Refuse whatever `weights_only` could not load, so that it shows now and not at a regroup."""
    if is_simple(tree) or is_tensor(tree):
        return
    if type(tree) in _DICTS:
        for key, value in tree.items():
            check_loadable(key, name)
            check_loadable(value, name)
    elif type(tree) in (list, tuple, set):
        for item in tree:
            check_loadable(item, name)
    elif _is_numpy_scalar(tree):
        check_loadable(tree.item(), name)
    elif is_subclass(tree):
        _check_subclass(tree, name)
    else:
        _check_by_trial(tree, type(tree).__name__, name)


def dumps(tree: Any) -> bytearray:
    buffer = io.BytesIO()
    torch.save(tree, buffer)
    return bytearray(buffer.getbuffer())


def loads(data: bytes | bytearray) -> Any:
    """Unpickle only what torch deems safe, and put GPU tensors on this process's own GPU."""

    def place(storage: Any, saved_on: str) -> Any:
        on_gpu = saved_on.startswith("cuda") and torch.cuda.is_available()
        return storage.cuda() if on_gpu else storage

    return torch.load(io.BytesIO(data), weights_only=True, map_location=place)


def _empty_like(mapping: Any) -> Any:
    """With its attributes, such as the `_metadata` of a module's state_dict."""
    empty = type(mapping)()
    if type(mapping) is not dict:
        vars(empty).update(vars(mapping))
    return empty


def _is_numpy_scalar(leaf: object) -> bool:
    return type(leaf).__module__ == "numpy" and getattr(leaf, "shape", None) == ()


def _check_subclass(leaf: torch.Tensor, name: str) -> None:
    kind = type(leaf).__name__
    if kind in _SHARDED:
        raise ConfigError(
            f"{name} is sharded (it holds a {kind}), so no one peer could hand it over; make the "
            "model with fully_shard inside `train`, and pass it to state.attach"
        )
    if torch.nn.parameter.is_lazy(leaf):
        raise ConfigError(
            f"{name} has a lazy layer, whose shape is not known yet; pass one batch through it "
            "before run_elastic"
        )
    fields = flatten(leaf)
    values = [fields["data"], *fields["attributes"].values()]
    if leaf.numel() and not any(isinstance(each, torch.Tensor) for each in values):
        raise ConfigError(
            f"{name} holds a {kind}, whose values are in no attribute of its own; give a plain "
            "tensor in state_dict, and make the subclass again in load_state_dict"
        )
    if type(leaf) not in torch.serialization.get_safe_globals():
        _check_by_trial(type(leaf), kind, name)
    check_loadable(values, name)


def _check_by_trial(leaf: object, kind: str, name: str) -> None:
    try:
        loads(dumps(leaf))
    except Exception as error:
        if kind == "ndarray":  # To allow it would take four of numpy's names, one of them private.
            raise ConfigError(
                f"{name} holds a ndarray, which peers would have to unpickle; keep it as a tensor, "
                "with torch.from_numpy and tensor.numpy(), neither of which copies it"
            ) from error
        raise ConfigError(
            f"{name} holds a {kind}, which peers would have to unpickle; use tensors, numbers, "
            "text, lists and dicts, pass an object with state_dict and load_state_dict as an "
            "argument of its own, or allow the type with torch.serialization.add_safe_globals"
        ) from error
