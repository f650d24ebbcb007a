"""Where a saved state's bytes go in the live objects, so that none is copied twice."""

from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch.nn import Module, Parameter
from torch.optim import Optimizer

from asyncrdzv.torch._compat import EXTRA_STATE
from asyncrdzv.torch._tensors.packing import (
    Layout,
    has_plain_memory,
    is_dense,
    memory_of,
    pack,
)
from asyncrdzv.torch._tensors.tree import Path, is_dtensor, is_tensor, leaves, local_of


class Slot(NamedTuple):
    """A live tensor that others may hold too, so that it must be restored in place."""

    tensor: torch.Tensor
    #: The module that has it under the path's last name; `None` for a plain value.
    owner: Module | None


def find_slots(values: Mapping[str, Any], given: Mapping[Path, torch.Tensor]) -> dict[Path, Slot]:
    """The modules' parameters and buffers, and then the plain tensors in `given`."""
    slots = {}
    for name, module in values.items():
        if not isinstance(module, Module):
            continue
        saved = module.state_dict()
        for prefix, owner in module.named_modules(remove_duplicate=False):
            parameters = owner.named_parameters(prefix, recurse=False, remove_duplicate=False)
            buffers = owner.named_buffers(prefix, recurse=False, remove_duplicate=False)
            for key, tensor in (*parameters, *buffers):
                # A module that saves something else under this name knows best how to load it.
                if is_tensor(tensor) and _same_memory(saved.get(key), tensor):
                    slots[name, key] = Slot(tensor, owner)
    return slots | {path: Slot(tensor, None) for path, tensor in given.items() if is_tensor(tensor)}


def destinations(
    values: Mapping[str, Any], given: Mapping[Path, torch.Tensor], layout: Layout
) -> dict[int, torch.Tensor]:
    """By block: the memory of the live tensor that it belongs in, for those that have one."""
    live = {path: slot.tensor for path, slot in find_slots(values, given).items()}
    for name, optimizer in values.items():
        if isinstance(optimizer, Optimizer):
            states = leaves(optimizer.state_dict().get("state"), (name, "state"))
            live |= {path: leaf for path, leaf in states if is_tensor(leaf)}
    live = {path: each for path, each in live.items() if has_plain_memory(each) and is_dense(each)}
    saved = layout.views_by_path()
    chosen: dict[int, torch.Tensor] = {}
    taken: set[int] = set()  # Live tensors that overlap can take only one block between them.
    for (path, tensor), now in zip(live.items(), pack([*live.values()]).layout.views, strict=True):
        view = saved.get(path)
        if (
            view
            and view.block not in chosen
            and now.block not in taken
            and (view.shape, view.stride, view.dtype) == (now.shape, now.stride, now.dtype)
            and tensor.nbytes == layout.sizes[view.block]
            and (tensor.is_cuda or layout.devices[view.block] == tensor.device.type)
        ):
            chosen[view.block] = memory_of(tensor)
            taken.add(now.block)
    return chosen


def rebind(
    slots: Mapping[Path, Slot], layout: Layout, tree: Any, ties: Mapping[str, str], *, resize: bool
) -> set[Path]:
    """Make each slot the very memory that `tree` has for it, with its dtype, strides and ties.

    Without `resize` a parameter keeps its shape, so that loading refuses another model's weights.
    Returns the plain values that have parted from a tensor that they shared, and must be replaced.
    """
    saved, views = dict(leaves(tree)), layout.views_by_path()
    sharing = Counter(view.block for view in layout.views)
    by_name: dict[str, torch.Tensor] = {}
    bound: dict[int, torch.Tensor] = {}
    parted = set()
    for path, (tensor, owner) in slots.items():
        name, was = ".".join(map(str, path)), saved.get(path)
        if not (isinstance(was, torch.Tensor) and was.layout == tensor.layout == torch.strided):
            continue
        if was.shape != tensor.shape and isinstance(tensor, Parameter) and not resize:
            continue
        wanted = by_name.get(ties.get(name, name), tensor)
        if name not in ties and id(tensor) in bound and not _same_memory(bound[id(tensor)], was):
            wanted = Parameter(was, tensor.requires_grad) if isinstance(tensor, Parameter) else was
        if wanted is not tensor and owner is None:
            parted.add(path)
        elif wanted is not tensor:
            setattr(owner, path[-1].rpartition(".")[2], wanted)
        elif not _same_memory(tensor, was):
            alone = path not in views or sharing[views[path].block] == 1
            # A slice with gaps stays a slice of whatever it is cut from. Loading fills it.
            if not (alone and _form(tensor) == _form(was) and not is_dense(tensor)):
                tensor.data = was.detach().to(tensor.device) if tensor.is_cuda else was.detach()
        by_name[name], bound[id(wanted)] = wanted, was
    return parted


def add_buffers(module: Module, saved: Mapping[str, Any], parameters: set[str]) -> None:
    """Register the buffers that have appeared in the saved module since it was made."""
    present = module.state_dict()
    for key, tensor in saved.items():
        prefix, _, name = key.rpartition(".")
        if key in present or key in parameters or not is_tensor(tensor) or name == EXTRA_STATE:
            continue
        try:
            module.get_submodule(prefix).register_buffer(name, tensor)
        except (AttributeError, KeyError):
            continue  # It is more than a buffer that is missing, as loading will say.


def is_in_place(module: Module, saved: Mapping[str, Any]) -> bool:
    """Whether `saved` is the very memory of the module's own state."""
    live = module.state_dict(keep_vars=True)
    return live.keys() == saved.keys() and all(
        is_tensor(own := local_of(live[key]) if is_dtensor(live[key]) else live[key])
        and _same_memory(local_of(each) if is_dtensor(each) else each, own)
        for key, each in saved.items()
    )


def _form(tensor: torch.Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.stride(), tensor.dtype


def _same_memory(one: object, other: torch.Tensor) -> bool:
    return (
        isinstance(one, torch.Tensor)
        and one.layout == other.layout == torch.strided
        and (one.data_ptr(), one.device) == (other.data_ptr(), other.device)
        and _form(one) == _form(other)
    )
