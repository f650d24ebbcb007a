"""The one way in which a saved state gets into live objects, attached or not."""

from collections.abc import Mapping
from typing import Any

import torch
from torch.nn import Module
from torch.optim import Optimizer

from asyncrdzv.errors import ConfigError
from asyncrdzv.torch._compat import loading_code
from asyncrdzv.torch._state import details, placement
from asyncrdzv.torch._state.details import has_state
from asyncrdzv.torch._state.sharded import Stub, box_of
from asyncrdzv.torch._tensors.packing import Layout
from asyncrdzv.torch._tensors.subclasses import copy_into, fits, is_subclass
from asyncrdzv.torch._tensors.tree import (
    Path,
    is_dtensor,
    is_tensor,
    leaves,
    local_of,
    map_leaves,
    map_with_paths,
)

#: Plain tensors that must be loaded in place, by their paths.
Given = Mapping[Path, torch.Tensor]


class MismatchError(ConfigError, RuntimeError):
    """A saved state is for another model. It is a RuntimeError too, as torch's own is."""


def load(
    values: Mapping[str, Any],
    tree: Mapping[str, Any],
    saved: Mapping[str, Any] | None,
    given: Given,
    layout: Layout | None = None,
    *,
    resize: bool = False,
) -> dict[str, Any]:
    """Load the objects in `values` that `tree` has, and return its plain values.

    Args:
        values: The live objects and plain values, by name.
        tree: Their saved state, by name.
        saved: What `details.describe` gave for it. The first release saved none.
        given: The plain tensors to load in place.
        layout: That of `tree`, whose very memory the objects then take, with its dtypes, strides
            and ties. Without it they keep their own, as in torch.
        resize: Let parameters take the saved shapes.
    """
    objects = {name: values[name] for name in tree if has_state(values.get(name))}
    modules = {name: each for name, each in objects.items() if isinstance(each, Module)}
    ties = saved["ties"] if saved else {}
    if layout and saved:
        for name, module in modules.items():
            parameters = {key.removeprefix(f"{name}.") for key in saved["requires_grad"]}
            placement.add_buffers(module, tree[name], parameters)
        slots = placement.find_slots(modules, given)
        parted = placement.rebind(slots, layout, tree, ties, resize=resize)
        given = {path: tensor for path, tensor in given.items() if path not in parted}
    for name, module in modules.items():
        # torch would copy each tensor onto itself, and go through all keys for each child.
        if layout and loads_plainly(module) and placement.is_in_place(module, tree[name]):
            torch.autograd.graph.increment_version([*module.parameters(), *module.buffers()])
        else:
            _load_object(values, name, tree[name], saved)
            _complete_subclasses(module, tree[name])
    plain = {name: value for name, value in tree.items() if name not in objects}
    plain = _load_plain(plain, details.named_parameters(values), given, ties)
    # Optimizers come after the parameters that they hold.
    for name in (name for name in objects if name not in modules):
        is_optimizer, state = isinstance(objects[name], Optimizer), tree[name]
        if is_optimizer and layout:  # Subclasses, which torch might fail to cast, are put in after.
            state = map_leaves(state, lambda leaf: None if _is_own_subclass(leaf) else leaf)
        _load_object({**values, **plain}, name, state, saved)
        if is_optimizer:
            details.mend_optimizer(objects[name], tree[name], exact=layout is not None)
    if saved:
        details.restore_modes(objects | plain, saved)
        details.restore_epochs(objects, saved)
    return plain


def loads_plainly(value: Any) -> bool:
    """Whether only code of torch's or ours saves and loads it, which changes no tensor's value."""
    parts = value.modules() if isinstance(value, Module) else [value] * has_state(value)
    origins = {getattr(each, "__module__", "") for part in parts for each in loading_code(part)}
    return all(str(each).startswith(("torch.", "asyncrdzv.torch.")) for each in origins)


def bind_shards(name: str, live: Any, saved: Any, unfilled: dict[str, torch.Tensor]) -> Any:
    """`saved`, with tensors sharded as in `live`. Those yet to be filled go in `unfilled`."""
    is_optimizer = isinstance(live, Optimizer)
    models = _parameters_by_path(live, saved) if is_optimizer else dict(leaves(live.state_dict()))

    def convert(path: Path, leaf: Any) -> Any:
        stub, model = Stub.at(leaf), models.get(path)
        whole = stub or leaf
        if not stub and not (is_tensor(leaf) and is_dtensor(model) and leaf.shape == model.shape):  # type: ignore[union-attr]
            return leaf
        if not isinstance(model, torch.Tensor) or tuple(model.shape) != tuple(whole.shape):
            raise MismatchError(
                f"the saved state has state.{'.'.join(map(str, (name, *path)))} of shape "
                f"{list(whole.shape)}, and this one has not; make it the same in every round"
            )
        in_place = isinstance(live, torch.nn.Module) and model.dtype == whole.dtype
        tensor = model if in_place else torch.empty_like(model.detach(), dtype=whole.dtype)
        if stub:
            unfilled[stub.key] = tensor
        elif (box := box_of(tensor)).volume:  # It was not sharded in the last round.
            local_of(tensor).copy_(leaf[box.within(box_of(leaf))])
        return tensor

    return map_with_paths(saved, convert)


def _parameters_by_path(optimizer: Optimizer, saved: Any) -> dict[Path, Any]:
    """For each entry of an optimizer's saved state, the parameter that it belongs to."""
    indices = [index for group in saved["param_groups"] for index in group["params"]]
    parameters = [each for group in optimizer.param_groups for each in group["params"]]
    by_index = dict(zip(indices, parameters, strict=False))
    return {path: by_index.get(path[1]) for path, _ in leaves(saved["state"], ("state",))}


def _load_object(
    values: Mapping[str, Any], name: str, tree: Any, saved: Mapping[str, Any] | None
) -> None:
    value = values[name]
    if not isinstance(value, Module | Optimizer):
        value.load_state_dict(tree)
        return
    try:
        if isinstance(value, Optimizer) and saved:
            details.restore_groups(values, name, saved)
        value.load_state_dict(tree)
    except torch.OutOfMemoryError:
        raise
    except (RuntimeError, ValueError) as error:
        raise MismatchError(
            f"state.{name} cannot take the saved state: {error}\nMake it in the same way "
            "everywhere. If it grows or is replaced during training, make all of it before "
            "run_elastic and freeze what is not needed yet, or let it grow in a hook of "
            "register_load_state_dict_pre_hook."
        ) from error


def _complete_subclasses(module: Module, tree: Mapping[str, Any]) -> None:
    if any(map(_is_own_subclass, tree.values())):
        for key, tensor in (*module.named_parameters(), *module.named_buffers()):
            if _is_own_subclass(tensor) and fits(tree.get(key), tensor):
                copy_into(tensor, tree[key])


def _is_own_subclass(leaf: object) -> bool:
    return is_subclass(leaf) and not is_dtensor(leaf)


def _load_plain(
    plain: dict[str, Any],
    parameters: dict[str, torch.Tensor],
    given: Given,
    ties: Mapping[str, str],
) -> dict[str, Any]:
    live: dict[int, torch.Tensor] = {}
    for path, leaf in leaves(plain):
        name = ".".join(map(str, path))
        if path in given and fits(leaf, given[path]):
            copy_into(given[path], leaf)  # In place, since an optimizer may hold this tensor.
            live[id(leaf)] = given[path]
        elif name in ties and ties[name] in parameters:
            live[id(leaf)] = parameters[ties[name]]
        if isinstance(leaf, torch.Tensor):
            parameters[name] = live.get(id(leaf), leaf)
    return map_leaves(plain, lambda leaf: live.get(id(leaf), leaf))  # type: ignore[no-any-return]
