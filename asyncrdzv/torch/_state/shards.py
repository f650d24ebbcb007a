"""Sharded tensors: how a commit names them, and the pieces of them that a rank holds."""

import json
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Self

import torch
from attrs import define, frozen

from asyncrdzv.errors import ConfigError
from asyncrdzv.torch._compat import local_chunk
from asyncrdzv.torch._tensors.tree import Path, is_dtensor, leaves, local_of, map_with_paths

#: In a commit's tree, this text and some JSON stand for a sharded tensor.
_STUB = "\0asyncrdzv shards "
_ALIGNMENT = 16
#: Classes whose state differs between ranks, though none of its tensors says so.
_OTHERWISE_SHARDED = ("FullyShardedDataParallel", "ZeroRedundancyOptimizer", "ShardedTensor")


class Box(NamedTuple):
    """A part of a tensor."""

    offsets: tuple[int, ...]
    sizes: tuple[int, ...]

    @classmethod
    def of(cls, tensor: Any) -> Self:
        """This rank's part, which is all of a tensor that is not sharded."""
        if not is_dtensor(tensor):
            return cls((0,) * tensor.dim(), tuple(tensor.shape))
        chunk = local_chunk(tensor)
        return cls(tuple(chunk.offsets), tuple(chunk.sizes))

    @classmethod
    def load(cls, fields: Any) -> Self:
        return cls(tuple(fields[0]), tuple(fields[1]))

    @property
    def volume(self) -> int:
        return math.prod(self.sizes)

    def overlap(self, other: "Box") -> "Box":
        starts = tuple(map(max, self.offsets, other.offsets))
        ends = map(min, self.ends, other.ends)
        return Box(starts, tuple(max(0, b - a) for a, b in zip(starts, ends, strict=True)))

    def within(self, outer: "Box") -> tuple[slice, ...]:
        """Where this part lies in a tensor that holds `outer`."""
        spans = zip(self.offsets, self.sizes, outer.offsets, strict=True)
        return tuple(slice(start - base, start - base + size) for start, size, base in spans)

    @property
    def ends(self) -> list[int]:
        return [start + size for start, size in zip(self.offsets, self.sizes, strict=True)]


class Stub(NamedTuple):
    """All of a sharded tensor but its values. It is the same on every rank, at any world size."""

    path: tuple[str, ...]
    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def key(self) -> str:
        return ".".join(self.path)

    def dump(self) -> str:
        return _STUB + json.dumps([self.path, self.shape, _dtype_name(self.dtype)])

    @classmethod
    def at(cls, leaf: object) -> Self | None:
        if not (type(leaf) is str and leaf.startswith(_STUB)):
            return None
        path, shape, dtype = json.loads(leaf.removeprefix(_STUB))
        return cls(tuple(path), tuple(shape), _dtype_named(dtype))


@frozen(eq=False)
class Bundle:
    """One rank's shards at one commit, in one block of host memory. It is constant while kept."""

    #: By key: the part of the whole tensor, its dtype, and where it starts in `data`.
    index: dict[str, tuple[Box, torch.dtype, int]]
    data: torch.Tensor

    @classmethod
    def copy_of(cls, tensors: Mapping[str, Any], room: Callable[[int], torch.Tensor]) -> Self:
        index, size = {}, 0
        for key, tensor in tensors.items():
            index[key] = (box := Box.of(tensor)), tensor.dtype, size
            size += -(-box.volume * tensor.dtype.itemsize // _ALIGNMENT) * _ALIGNMENT
        bundle = cls(index, room(size))
        for key, tensor in tensors.items():
            if index[key][0].volume:
                bundle.piece(key).copy_(local_of(tensor))
        return bundle

    def piece(self, key: str) -> torch.Tensor:
        box, dtype, start = self.index[key]
        return self.data[start : start + box.volume * dtype.itemsize].view(dtype).view(box.sizes)

    def dump_index(self) -> bytearray:
        rows = {key: [box, _dtype_name(dtype), at] for key, (box, dtype, at) in self.index.items()}
        return bytearray(json.dumps(rows).encode())

    @classmethod
    def load(cls, index: bytearray, data: torch.Tensor) -> Self:
        rows = json.loads(index).items()
        return cls(
            {key: (Box.load(box), _dtype_named(dt), at) for key, (box, dt, at) in rows}, data
        )


@define(eq=False)
class Generation:
    """What this rank holds of the shards of one commit, as one round has cut them.

    Ranks with the same shards, as under HSDP, make the same part. It is named by the lowest.
    """

    #: The count and the round's token at which the shards last changed.
    commit: list[int]
    #: The token of the round that cut them.
    cut: int
    parts: list[int]
    #: By part: this rank's own, and the copies in its care.
    bundles: dict[int, Bundle]
    #: The part that this rank writes to a checkpoint when all ranks are there to write theirs.
    duty: int | None
    #: A checkpoint may be reading it, so its memory must not be used again.
    lent: bool = False


def take_out_shards(name: str, tree: Any) -> tuple[Any, dict[str, Any]]:
    """`tree` with a stub for each sharded tensor, and those tensors by their stubs' keys."""
    tensors = {}

    def take_out(path: Path, leaf: Any) -> Any:
        if not is_dtensor(leaf):
            return leaf
        _check_placements(path, leaf)
        stub = Stub(tuple(map(str, path)), tuple(leaf.shape), leaf.dtype)
        tensors[stub.key] = leaf
        return stub.dump()

    return map_with_paths(tree, take_out, (name,)), tensors


def has_stubs(tree: Any) -> bool:
    return any(Stub.at(leaf) for _, leaf in leaves(tree))


def refuse_other_sharding(name: str, value: object) -> None:
    for part in value.modules() if isinstance(value, torch.nn.Module) else [value]:
        for kind in type(part).__mro__:
            if kind.__name__ in _OTHERWISE_SHARDED:
                raise ConfigError(
                    f"state.{name} is sharded by {kind.__name__}, which asyncrdzv cannot cut anew; "
                    "use fully_shard and state.attach, or keep it out of the state"
                )


def _check_placements(path: Path, tensor: Any) -> None:
    for placement in tensor.placements:
        if type(placement).__name__ not in ("Shard", "Replicate"):
            raise ConfigError(
                f"state.{'.'.join(map(str, path))} is sharded as {type(placement).__name__}, which "
                "asyncrdzv cannot cut anew; it covers the Shard and Replicate of FSDP2 and HSDP"
            )


def _dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _dtype_named(name: str) -> torch.dtype:
    dtype = vars(torch).get(name)
    if not isinstance(dtype, torch.dtype):
        raise ConfigError(f"this torch has no dtype {name!r}; use one torch on all nodes")
    return dtype
