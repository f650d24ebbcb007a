"""A state as checksums by path, to compare it with what was saved or with another rank's."""

from collections import OrderedDict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from asyncrdzv.errors import StateMismatchError
from asyncrdzv.torch._checksum import Known, checksum
from asyncrdzv.torch._state.details import is_loader
from asyncrdzv.torch._tensors.packing import has_plain_memory
from asyncrdzv.torch._tensors.subclasses import flatten, is_subclass
from asyncrdzv.torch._tensors.tree import Path, is_dtensor, is_simple, is_tensor, local_of, plain

#: The checksum of each entry. It covers types and values, but neither strides nor devices.
Sums = dict[Path, str]

_DEEPEST = 32


class Container(NamedTuple):
    """The entry for a dict, a list or the like, apart from what is in it."""

    kind: str


def entries(tree: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """Each tensor and plain value with its path, and the type of each container.

    A list of simple values is one entry, and a sharded tensor counts as this rank's shard.
    """
    tree = local_of(tree) if is_dtensor(tree) else plain(tree)
    kind = dict if type(tree) is OrderedDict else type(tree)
    children: Iterable[tuple[Any, Any]]
    if is_simple(tree) or is_tensor(tree):
        yield path, tree
        return
    if is_subclass(tree):
        children = flatten(tree).items()
    elif isinstance(tree, Mapping):
        children = ((plain(key), value) for key, value in tree.items())
    elif isinstance(tree, list | tuple) and not all(is_simple(plain(each)) for each in tree):
        children = enumerate(tree)
    elif hasattr(tree, "__dict__") and not isinstance(tree, type) and len(path) < _DEEPEST:
        children = vars(tree).items()  # Of a type that the user has allowed.
    else:
        yield path, (kind.__name__, tree)
        return
    yield path, Container(kind.__name__)
    for key, child in children:
        yield from entries(child, (*path, key))


def sums_of(tree: Mapping[str, Any], known: Known | None = None) -> Sums:
    return {
        path: _checksum(leaf, known)
        for name, value in tree.items()
        for path, leaf in entries(value, (name,))
    }


def name_of(path: Path) -> str:
    return ".".join(map(str, ("state", *path)))


def check_load(
    saved: Sums, live: Sums, objects: Mapping[str, Any], source: str, *, may_grow: bool = False
) -> None:
    """Raise unless a load from `source` has given the live objects what was saved.

    With `may_grow`, they may have more than that, as a later version of their code may.
    """
    for path in saved | live:
        owner = objects.get(path[0])
        if saved.get(path) == live.get(path) or is_exempt(owner):
            continue
        # torch's own objects fill in the settings that a saved state lacks.
        if path in saved or not (may_grow or isinstance(owner, Optimizer | LRScheduler)):
            raise StateMismatchError(
                f"state.{path[0]} differs from that of {source} after it was loaded, in the type "
                f"or the value of {name_of(path)}; have load_state_dict restore exactly what "
                "state_dict gives, and run the same code on all nodes"
            )


def is_exempt(value: object) -> bool:
    """A loader takes up its saved place only later, and a scaler turns its scale into a float32."""
    return is_loader(value) or isinstance(value, torch.amp.GradScaler)


def _checksum(leaf: Any, known: Known | None) -> str:
    if not is_tensor(leaf):
        return checksum(leaf)
    if has_plain_memory(leaf) and not leaf.is_contiguous():
        return checksum([type(leaf).__name__, leaf.detach().contiguous()])
    return checksum([type(leaf).__name__, leaf], known)
