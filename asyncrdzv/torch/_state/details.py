"""What the `state_dict()` of modules, optimizers, scalers and samplers leaves out."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

import torch
from torch.nn import Embedding, EmbeddingBag, Module, Parameter
from torch.optim import Optimizer

from asyncrdzv._runtime import log
from asyncrdzv.errors import ConfigError
from asyncrdzv.torch._checksum import checksum
from asyncrdzv.torch._compat import write_count
from asyncrdzv.torch._data.sampler import ElasticSampler, epoch_end_of, pass_epoch_end
from asyncrdzv.torch._tensors.subclasses import is_subclass
from asyncrdzv.torch._tensors.tree import is_dtensor, is_tensor, leaves, local_of, map_leaves

T = TypeVar("T")
Values = Mapping[str, Any]

_SMALL = 4096


def has_state(value: object) -> bool:
    return hasattr(value, "state_dict") and hasattr(value, "load_state_dict")


def is_loader(value: object) -> bool:
    """Whether it iterates over one rank's data. Not all such classes derive from torch's."""
    names = (kind.__name__ for kind in type(value).__mro__)
    return has_state(value) and any(name.endswith(("Loader", "IterableDataset")) for name in names)


def renormed_weights(module: Module) -> list[torch.Tensor]:
    """The parameters that a forward pass changes."""
    layers = (each for each in module.modules() if isinstance(each, Embedding | EmbeddingBag))
    return [layer.weight for layer in layers if layer.max_norm]


def restore_modes(values: Values, details: Mapping[str, Any]) -> None:
    modules = dict(named_modules(values))
    for name, training in details["training"].items():
        if name in modules:
            modules[name].training = training
    missing = [name for name in details["training"] if name not in modules]
    if missing := [name for name in missing if name.partition(".")[0] in values]:
        log.warning(
            "the state that was loaded has the layer state.%s, which this node lacks; make every "
            "layer before run_elastic",
            missing[0],
        )
    for name, parameter in named_parameters(values).items():
        if parameter.is_floating_point() or parameter.is_complex():
            parameter.requires_grad_(details["requires_grad"].get(name, parameter.requires_grad))


def restore_epochs(values: Values, details: Mapping[str, Any]) -> None:
    for name, sampler in parts_of(values, ElasticSampler):
        if name in details["ended"]:
            pass_epoch_end(sampler)


def fingerprint(values: Values) -> str:
    """A cheap checksum of a state, from torch's count of writes for all but small tensors."""

    def shorten(leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor) and not (is_tensor(leaf) and leaf.numel() <= _SMALL):
            return write_count(local_of(leaf))
        return leaf

    tree = {name: each.state_dict() if has_state(each) else each for name, each in values.items()}
    return checksum(map_leaves(tree, shorten))


def note_commit(values: Values) -> None:
    for _, sampler in parts_of(values, ElasticSampler):
        if end := epoch_end_of(sampler):
            end.note_commit(lambda: fingerprint(values))


def restore_groups(values: Values, name: str, details: Mapping[str, Any]) -> None:
    """Give an optimizer the parameters that it had, since its state_dict only counts them."""
    optimizer, saved = values[name], details["optimizers"].get(name)
    if saved is None:
        return
    if saved["class"] != type(optimizer).__name__:
        raise ConfigError(f"it was a {saved['class']} there, and is a {type(optimizer).__name__}")
    parameters = named_parameters(values)
    # Parameters that the state does not hold have no name, so they can only go by their order.
    named = set(map(id, parameters.values()))
    present = [each for group in optimizer.param_groups for each in group["params"]]
    unnamed = iter(each for each in present if id(each) not in named)
    groups = [
        [parameters[key] if key in parameters else next(unnamed, None) for key in group]
        for group in saved["groups"]
    ]
    if any(each is None for group in groups for each in group):
        return  # Its own load_state_dict goes by position, and refuses what does not fit.
    if ids_of(groups) != ids_of([group["params"] for group in optimizer.param_groups]):
        optimizer.param_groups[:] = [optimizer.defaults | {"params": group} for group in groups]


def mend_optimizer(optimizer: Optimizer, saved: Mapping[str, Any], *, exact: bool) -> None:
    """Undo what loading does to an optimizer's state, and what may have been done on the way.

    torch casts it to the parameter's dtype, which ruins master weights; with `exact` that is
    undone. And fused optimizers need it to have the parameter's strides, but do not check.
    """
    if not {"state", "param_groups"} <= saved.keys():
        return
    for group, saved_group in zip(optimizer.param_groups, saved["param_groups"], strict=False):
        for parameter, index in zip(group["params"], saved_group["params"], strict=False):
            state = optimizer.state.get(parameter, {})
            for key, was in saved["state"].get(index, {}).items():
                now = state.get(key)
                # torch takes text for a container, and garbles it. Subclasses it may dequantize.
                if isinstance(was, str) or (is_subclass(was) and not is_dtensor(was) and exact):
                    optimizer.state[parameter][key] = was
                    continue
                if not (isinstance(now, torch.Tensor) and isinstance(was, torch.Tensor)):
                    continue
                if exact and was.dtype != now.dtype:
                    now = was.to(now.device)
                if group.get("fused") and _other_strides(now, parameter):
                    now = torch.empty_like(parameter, dtype=now.dtype).copy_(now)
                state[key] = now


def drop_half_step(values: Values) -> None:
    """Forget what a step that was cut short has left: gradients, and a scaler's marks."""
    for _, part in parts_of(values, object):
        if isinstance(part, Module | Optimizer):
            part.zero_grad()
        if isinstance(part, Optimizer):
            # A scaler sets these for a fused step, on the optimizer inside if it is Accelerate's.
            for each in part, getattr(part, "optimizer", part):
                vars(each).pop("grad_scale", None)
                vars(each).pop("found_inf", None)
        elif isinstance(part, torch.amp.GradScaler) and part.is_enabled():
            with contextlib.suppress(AssertionError):  # It has never scaled anything.
                part.update(float(part.get_scale()))
    for parameter in named_parameters(values).values():
        parameter.grad = None


def named_parameters(values: Values) -> dict[str, torch.Tensor]:
    """All that an optimizer could hold, under each name that it has in the state."""
    found: dict[str, torch.Tensor] = {}
    for name, module in parts_of(values, Module):
        found.update(module.named_parameters(name, remove_duplicate=False))
    return found | loose_parameters(values)


def loose_parameters(values: Values) -> dict[str, torch.Tensor]:
    """Those that are plain values, and so in no module."""
    found = leaves(dict(values))
    return {".".join(map(str, path)): leaf for path, leaf in found if is_trainable(leaf)}


def is_trainable(leaf: object) -> bool:
    return isinstance(leaf, Parameter) or (
        isinstance(leaf, torch.Tensor) and leaf.requires_grad and leaf.is_leaf
    )


def parts_of(values: Values, kind: type[T]) -> Iterator[tuple[str, T]]:
    """The state's objects of one kind, and those inside a wrapper of the user's own."""
    own = set(map(id, values.values()))
    for name, value in values.items():
        if isinstance(value, kind):
            yield name, value
        if has_state(value) and not isinstance(value, Module | Optimizer):
            for key, inner in getattr(value, "__dict__", {}).items():
                if isinstance(inner, kind) and id(inner) not in own:
                    yield f"{name}.{key}", inner


def named_modules(values: Values) -> Iterator[tuple[str, Module]]:
    for name, module in parts_of(values, Module):
        yield from module.named_modules(prefix=name)


def ids_of(groups: list[list[Any]]) -> list[list[int]]:
    return [list(map(id, group)) for group in groups]


def _other_strides(tensor: torch.Tensor, parameter: torch.Tensor) -> bool:
    return tensor.shape == parameter.shape and tensor.stride() != parameter.stride()
