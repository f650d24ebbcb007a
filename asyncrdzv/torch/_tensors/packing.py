"""A tree taken apart into an outline and blocks of memory, and put together again.

Copying, sending and comparing a state all work on its blocks, which are plain bytes. So whatever
a tensor is besides its values (dtype, strides, the memory that it shares) is kept by one piece of
code, wherever the state goes.
"""

import copy
import functools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, Self

import torch
from attrs import evolve, frozen

from asyncrdzv.torch._tensors.subclasses import CLASS, flatten, unflatten
from asyncrdzv.torch._tensors.tree import (
    Path,
    dumps,
    is_simple,
    is_tensor,
    leaves,
    loads,
    map_leaves,
)

#: In an outline, this text and a number stand for the tensor of that view.
_HOLE = "\0asyncrdzv tensor "


class View(NamedTuple):
    """How one tensor lies in its block. `offset` is in bytes."""

    block: int
    offset: int
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype
    parameter: bool
    requires_grad: bool

    def of(self, block: torch.Tensor) -> torch.Tensor:
        start = (block.storage_offset() + self.offset) // self.dtype.itemsize
        tensor = torch.empty(0, dtype=self.dtype, device=block.device)
        return tensor.set_(block.untyped_storage(), start, self.shape, self.stride)


class _Run(NamedTuple):
    """The addresses of a block and of its storage, and the index of a tensor in it."""

    start: int
    end: int
    storage: int
    first: int


@frozen(eq=False)
class Layout:
    """All of a state but the bytes of its tensors.

    Tensors share a block exactly if their memory overlaps. Those that have no plain memory, such
    as sparse or empty ones, stay in the outline.
    """

    outline: Any
    views: list[View]
    #: For each block: its bytes, and the type of device on which its tensors live.
    sizes: list[int]
    devices: list[str]

    def dump(self) -> bytearray:
        return dumps([self.outline, [tuple(view) for view in self.views], self.sizes, self.devices])

    @classmethod
    def load(cls, data: bytes | bytearray) -> Self:
        outline, views, sizes, devices = loads(data)
        return cls(outline, [View(*view) for view in views], sizes, devices)

    def views_by_path(self) -> dict[Path, View]:
        found = ((path, self.view_at(leaf)) for path, leaf in leaves(self.outline))
        return {path: view for path, view in found if view}

    def view_at(self, leaf: object) -> View | None:
        """The view for which a leaf of the outline stands, if any."""
        if type(leaf) is str and leaf.startswith(_HOLE):
            return self.views[int(leaf.removeprefix(_HOLE))]
        return None

    def new_block(self, index: int) -> torch.Tensor:
        device = self.devices[index]
        if device == "cuda" and not torch.cuda.is_available():
            device = "cpu"
        return torch.empty(self.sizes[index], dtype=torch.uint8, device=device)


@frozen(eq=False)
class Packed:
    """A layout with its blocks, each a flat tensor of bytes."""

    layout: Layout
    blocks: list[torch.Tensor]

    def tree(self) -> Any:
        """The state. Its tensors lie in the blocks, and all else is a copy."""

        def fill(leaf: Any) -> Any:
            if (view := self.layout.view_at(leaf)) is None:
                return _own_copy(leaf)
            tensor = view.of(self.blocks[view.block])
            if view.parameter:
                return torch.nn.Parameter(tensor, view.requires_grad)
            return tensor.requires_grad_(view.requires_grad)

        return _with_subclasses(map_leaves(self.layout.outline, fill))

    def select(self, names: Sequence[str]) -> "Packed":
        """Some of the state's entries, in the same memory."""
        outline = {name: self.layout.outline[name] for name in names}
        return pack(Packed(evolve(self.layout, outline=outline), self.blocks).tree(), self)


def pack(tree: Any, source: Packed | None = None, ready: Iterable[torch.Tensor] = ()) -> Packed:
    """Take `tree` apart. The blocks are its tensors' own memory, and not a copy.

    Tensors that lie in the blocks of `source` belong on the devices that its layout gives. A block
    among `ready` that is the very memory serves again, since making one is half of the work.
    """
    tensors: list[torch.Tensor] = []
    outline = map_leaves(tree, functools.partial(_take_out, tensors))
    views, runs = _arrange(tuple(map(_facts, tensors)))
    by_memory = {(block.data_ptr(), block.nbytes): block for block in ready}
    known = zip(source.blocks, source.layout.devices, strict=True) if source else ()
    homes = {block.untyped_storage().data_ptr(): device for block, device in known}
    blocks, devices = [], []
    for start, end, storage, first in runs:
        tensor, block = tensors[first], by_memory.get((start, end - start))
        blocks.append(_bytes_at(tensor, start, end) if block is None else block)
        devices.append(homes.get(storage) or ("cpu" if tensor.is_cpu else tensor.device.type))
    return Packed(Layout(outline, views, [run.end - run.start for run in runs], devices), blocks)


def _take_out(tensors: list[torch.Tensor], leaf: Any) -> Any:
    """No closure: one that calls itself is a cycle, which would keep the tensors alive."""
    if not isinstance(leaf, torch.Tensor):
        return _own_copy(leaf)
    if not is_tensor(leaf):
        return map_leaves(flatten(leaf), functools.partial(_take_out, tensors))
    if not has_plain_memory(leaf):
        return _own_copy(leaf)
    tensors.append(leaf)
    return f"{_HOLE}{len(tensors) - 1}"


def _facts(tensor: torch.Tensor) -> tuple[Any, ...]:
    """Its device, its storage's address, its own, its span, and the last fields of its `View`."""
    start = tensor.data_ptr()
    return (
        tensor.get_device(),
        start - tensor.storage_offset() * tensor.itemsize,
        start,
        span(tensor),
        tuple(tensor.shape),
        tensor.stride(),
        tensor.dtype,
        type(tensor) is torch.nn.Parameter,
        tensor.requires_grad and tensor.is_leaf,
    )


@functools.lru_cache(2)  # One commit's tensors mostly lie where the last one's did.
def _arrange(facts: Sequence[tuple[Any, ...]]) -> tuple[list[View], list[_Run]]:
    """Each tensor's view, and the memory of each block."""
    views, runs = dict[int, View](), list[_Run]()
    for start, end, members in _overlapping(facts):
        storage = facts[members[0]][1]
        found = {i: View(len(runs), facts[i][2] - start, *facts[i][4:]) for i in members}
        # From the storage's start, which in a mapped file can be at any address.
        lead = (start - storage) % max(view.dtype.itemsize for view in found.values())
        views |= {i: v._replace(offset=v.offset + lead) if lead else v for i, v in found.items()}
        runs.append(_Run(start - lead, end, storage, members[0]))
    return [views[index] for index in range(len(facts))], runs


def has_plain_memory(tensor: torch.Tensor) -> bool:
    return tensor.layout == torch.strided and not (
        tensor.is_nested
        or tensor.is_quantized
        or tensor.is_meta
        or tensor.is_conj()
        or tensor.is_neg()
        or not tensor.numel()
    )


def span(tensor: torch.Tensor) -> int:
    """The bytes from a tensor's first element to the end of its last."""
    if tensor.is_contiguous():
        return tensor.nbytes
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return (1 + sum((size - 1) * stride for size, stride in steps)) * tensor.itemsize


def is_dense(tensor: torch.Tensor) -> bool:
    """Whether its elements fill their memory, in whatever order."""
    if tensor.is_contiguous():
        return True
    order = sorted(range(tensor.dim()), key=tensor.stride, reverse=True)
    return tensor.permute(order).is_contiguous()


def memory_of(tensor: torch.Tensor) -> torch.Tensor:
    """A tensor's own memory, as a block."""
    return _bytes_at(tensor, tensor.data_ptr(), tensor.data_ptr() + span(tensor))


def _bytes_at(tensor: torch.Tensor, start: int, end: int) -> torch.Tensor:
    storage = tensor.untyped_storage()
    block = torch.empty(0, dtype=torch.uint8, device=tensor.device)
    return block.set_(storage, start - storage.data_ptr(), (end - start,))  # type: ignore[call-overload, no-any-return]


def _overlapping(facts: Sequence[tuple[Any, ...]]) -> list[tuple[int, int, list[int]]]:
    """Runs of memory with the tensors in each, in the order in which the tree first has them."""
    runs: list[tuple[int, int, list[int]]] = []
    last = None
    for device, storage, start, size, index in sorted((*f[:4], i) for i, f in enumerate(facts)):
        end = start + size
        if (device, storage) == last and start < runs[-1][1]:
            runs[-1][2].append(index)
            runs[-1] = runs[-1][0], max(end, runs[-1][1]), runs[-1][2]
        else:
            runs.append((start, end, [index]))
        last = device, storage
    return sorted(runs, key=lambda run: min(run[2]))


def _with_subclasses(tree: Any) -> Any:
    """`tree`, with a tensor in place of each dict that `flatten` has made."""
    if type(tree) in (list, tuple):
        return type(tree)(map(_with_subclasses, tree))
    if isinstance(tree, dict):
        for key, value in tree.items():
            tree[key] = _with_subclasses(value)
        return unflatten(tree) if CLASS in tree else tree
    return tree


def _own_copy(leaf: Any) -> Any:
    if is_simple(leaf):
        return leaf
    return leaf.detach().clone() if is_tensor(leaf) else copy.deepcopy(leaf)
