"""A tensor of a subclass, such as a quantized one, as a dict of plain tensors and values."""

from typing import Any, TypeGuard

import torch

from asyncrdzv.torch._compat import is_wrapper, make_wrapper

#: The key under which such a dict has the class.
CLASS = "\0asyncrdzv subclass"


def is_subclass(leaf: object) -> TypeGuard[torch.Tensor]:
    return isinstance(leaf, torch.Tensor) and type(leaf) not in (torch.Tensor, torch.nn.Parameter)


def flatten(tensor: torch.Tensor) -> dict[str, Any]:
    """Its tensors are not copied. A wrapper has no `data`, and keeps all in its attributes."""
    shape, stride, dtype, data = tuple(tensor.shape), tensor.stride(), tensor.dtype, None
    if not is_wrapper(tensor):
        data = torch.empty(0, dtype=dtype, device=tensor.device)
        data.set_(tensor.untyped_storage(), tensor.storage_offset(), shape, stride)
    form = shape, stride, dtype, tensor.requires_grad
    return {CLASS: type(tensor), "form": form, "data": data, "attributes": dict(vars(tensor))}


def unflatten(fields: dict[str, Any]) -> torch.Tensor:
    kind, data, attributes = fields[CLASS], fields["data"], fields["attributes"]
    shape, stride, dtype, requires_grad = fields["form"]
    if data is None:
        inner = (each.device for each in attributes.values() if isinstance(each, torch.Tensor))
        tensor = make_wrapper(kind, shape, stride, dtype, next(inner, "cpu"), requires_grad)
    else:
        tensor = data.as_subclass(kind)
        tensor = tensor.requires_grad_() if requires_grad else tensor
    vars(tensor).update(attributes)
    return tensor


def copy_into(target: torch.Tensor, source: torch.Tensor) -> None:
    """Give `target` all that `source` has. A subclass's own `copy_` may leave some of it out."""
    if not is_subclass(target):
        target.detach().copy_(source)
        return
    own, theirs = flatten(target), flatten(source)
    if own["data"] is not None:
        own["data"].copy_(theirs["data"])
    for name, value in theirs["attributes"].items():
        if fits(value, vars(target).get(name)):
            copy_into(vars(target)[name], value)
        else:
            vars(target)[name] = value


def fits(source: object, target: Any) -> bool:
    """Whether `copy_into` can fill one tensor from the other."""
    return (
        isinstance(source, torch.Tensor)
        and isinstance(target, torch.Tensor)
        and (type(source) is type(target) or not (is_subclass(source) or is_subclass(target)))
        and source.layout == target.layout == torch.strided
        and (source.shape, source.dtype) == (target.shape, target.dtype)
    )
