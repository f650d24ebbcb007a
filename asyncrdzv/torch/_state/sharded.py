"""Sharded tensors: the stubs that stand for them in a snapshot, and the kinds that are refused."""

import functools
import json
import math
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import torch
from torch.optim import Optimizer

from asyncrdzv._training.resharding import Cell, Cuts, Sharding, box_at
from asyncrdzv._training.shards import Box
from asyncrdzv.errors import ConfigError
from asyncrdzv.torch._compat import STRIDED_SHARD, inner_tensors
from asyncrdzv.torch._tensors.subclasses import is_subclass
from asyncrdzv.torch._tensors.tree import Path, is_dtensor, leaves, local_of, map_with_paths

#: By key: the region of a sharded tensor that this rank wants, and the memory for it.
Targets = dict[str, tuple[Box, torch.Tensor]]

#: In a commit's tree, this text and some JSON stand for a sharded tensor.
_STUB = "\0asyncrdzv shards "
#: Classes whose state differs between ranks, though none of its tensors says so.
_OTHERWISE_SHARDED = ("FullyShardedDataParallel", "ZeroRedundancyOptimizer", "ShardedTensor")
_COVERED = "it covers FSDP2, HSDP and tensor parallelism by rows or columns"


class Stub(NamedTuple):
    """All of a sharded tensor but its values. It is the same on every rank, at any world size."""

    path: tuple[str, ...]
    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def key(self) -> str:
        return ".".join(self.path)

    @functools.lru_cache(2**16)  # noqa: B019 - Every commit asks again, and a stub is small.
    def dump(self) -> str:
        return _STUB + json.dumps([self.path, self.shape, dtype_name(self.dtype)])

    @classmethod
    def at(cls, leaf: object) -> Self | None:
        if not (type(leaf) is str and leaf.startswith(_STUB)):
            return None
        path, shape, dtype = json.loads(leaf.removeprefix(_STUB))
        return cls(tuple(path), tuple(shape), dtype_named(dtype))


def box_of(tensor: torch.Tensor) -> Box:
    """This rank's region, which is all of a tensor that is not sharded."""
    return box_at(tensor.shape, *_cuts_and_cell(tensor))


def targets_of(tensors: Mapping[str, torch.Tensor]) -> Targets:
    return {key: (box_of(tensor), local_of(tensor)) for key, tensor in tensors.items()}


def sharding_of(tensors: Mapping[str, Any]) -> tuple[Sharding, list[Cell]]:
    """How the tensors are divided, and this rank's cell in each kind of them."""
    numbers: dict[object, int] = {}
    kinds, cuts, cells = {}, list[Cuts](), []
    for key in sorted(tensors):
        tensor = tensors[key]
        kind = (tensor.device_mesh, tensor.placements) if is_dtensor(tensor) else None
        kinds[key] = numbers.setdefault(kind, len(numbers))
        if len(numbers) > len(cuts):
            its_cuts, cell = _cuts_and_cell(tensor)
            cuts.append(its_cuts)
            cells.append(cell)
    return Sharding(kinds, cuts), cells


def shallow_state(module: torch.nn.Module) -> dict[str, Any]:
    """Its `state_dict()`, but with its sharded tensors themselves, which are slow to detach."""
    state = module.state_dict(keep_vars=True)
    for key, leaf in state.items():
        if isinstance(leaf, torch.Tensor) and not is_dtensor(leaf):
            state[key] = leaf.detach()
    return state


def take_out_shards(name: str, tree: Any) -> tuple[Any, dict[str, Any]]:
    """`tree` with a stub for each sharded tensor, and those tensors by their stubs' keys."""
    tensors, checked = {}, set()

    def take_out(path: Path, leaf: Any) -> Any:
        if not is_dtensor(leaf):
            return leaf
        if (kind := (id(leaf.device_mesh), leaf.placements)) not in checked:
            _check_placements(path, leaf)
            checked.add(kind)
        stub = Stub(tuple(map(str, path)), tuple(leaf.shape), leaf.dtype)
        tensors[stub.key] = leaf
        return stub.dump()

    return map_with_paths(tree, take_out, (name,)), tensors


@torch.no_grad()
def local_shards(tensors: Mapping[str, Any]) -> list[torch.Tensor]:
    """This rank's memory of each sharded tensor, unless it is more than a view of one tensor."""
    shards = [*map(local_of, tensors.values())]
    for key, local in zip(tensors, shards, strict=True):
        inner = inner_tensors(local).values() if is_subclass(local) else ()
        if [(each.shape, each.dtype) for each in inner] not in ([], [(local.shape, local.dtype)]):
            raise ConfigError(
                f"state.{key} is sharded, and its shards are of the subclass "
                f"{type(local).__name__}, which asyncrdzv cannot reshard; use plain tensors there, "
                "as torch.optim.AdamW does, or do not shard the model"
            )
    return shards


def has_stubs(tree: Any) -> bool:
    return any(Stub.at(leaf) for _, leaf in leaves(tree))


def refuse_other_sharding(name: str, value: object) -> None:
    for part in value.modules() if isinstance(value, torch.nn.Module) else [value]:
        for kind in type(part).__mro__:
            if kind.__name__ in _OTHERWISE_SHARDED:
                raise ConfigError(
                    f"state.{name} is sharded by {kind.__name__}, which asyncrdzv cannot reshard; "
                    "use fully_shard and state.attach, or keep it out of the state"
                )


def check_optimizer(name: str, optimizer: Optimizer) -> None:
    """Refuse optimizer state that is sharded unlike its parameter."""
    for parameter, state in optimizer.state.items():
        for path, leaf in leaves(state):
            like = is_dtensor(leaf) and is_dtensor(parameter) and leaf.shape == parameter.shape
            if is_dtensor(leaf) and not (like and leaf.placements == parameter.placements):  # type: ignore[attr-defined]
                raise ConfigError(
                    f"state.{name}, a {type(optimizer).__name__}, shards its {path[0]} unlike the "
                    "parameter, which asyncrdzv cannot reshard; use an optimizer such as AdamW"
                )


def _check_placements(path: Path, tensor: Any) -> None:
    for placement in tensor.placements:
        if type(placement).__name__ not in ("Shard", "Replicate", STRIDED_SHARD):
            raise ConfigError(
                f"state.{'.'.join(map(str, path))} is sharded as {type(placement).__name__}, which "
                f"asyncrdzv cannot reshard; {_COVERED}"
            )
    if _order_of_cuts(tensor) is None:
        raise ConfigError(
            f"state.{'.'.join(map(str, path))} is sharded as {tensor.placements}, in interleaved "
            f"slices, which asyncrdzv cannot reshard; {_COVERED}"
        )


def _cuts_and_cell(tensor: Any) -> tuple[Cuts, Cell]:
    if not is_dtensor(tensor):
        return (), ()
    mesh, order = tensor.device_mesh, _order_of_cuts(tensor)
    assert order is not None
    cuts = tuple((tensor.placements[axis].dim, mesh.size(axis)) for axis in order)
    place = mesh.get_coordinate()
    return cuts, None if place is None else tuple(place[axis] for axis in order)


def _order_of_cuts(tensor: Any) -> list[int] | None:
    """The mesh's dimensions that cut a tensor, in turn. `None` if a rank has several regions of it.

    FSDP2 comes first in a mesh, but cuts what tensor parallelism has left. It says so with a
    strided shard, whose factor is the number of chunks that there were already.
    """
    order: list[int] = []
    placements = tensor.placements
    for axis in reversed(range(len(placements))):
        if (dim := getattr(placements[axis], "dim", None)) is None:
            continue
        factor, at = getattr(placements[axis], "split_factor", 1), 0
        while factor != math.prod(
            tensor.device_mesh.size(each) for each in order[:at] if placements[each].dim == dim
        ):
            if (at := at + 1) > len(order):
                return None
        order.insert(at, axis)
    return order


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def dtype_named(name: str) -> torch.dtype:
    dtype = vars(torch).get(name)
    if not isinstance(dtype, torch.dtype):
        raise ConfigError(f"this torch has no dtype {name!r}; use one torch on all nodes")
    return dtype
