"""Puts a trainer's objects into the commits of a round."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from asyncrdzv._adapters.trees import leaves, map_tensors, plain_name
from asyncrdzv.torch import ElasticState
from asyncrdzv.torch._loop import frameworks

#: This text and a path stand for a tensor of an attached object.
_ELSEWHERE = "\0attached "


def new_state(model: nn.Module, optimizer_name: str, /, **values: Any) -> ElasticState:
    """The state of a run whose rounds all attach `model`, and an optimizer under that name."""
    state = ElasticState(stepped=False, **values)
    frameworks.announce(state, model, optimizer_name)
    return state


def attach(state: ElasticState, /, model: nn.Module, **others: Any) -> None:
    """As `state.attach`, but the model's `state_dict` may leave out layers, such as frozen ones.

    Both frameworks can load such a model from a checkpoint.
    """
    with model.register_load_state_dict_post_hook(lambda _, keys: keys.missing_keys.clear()):
        state.attach(model=model, **others)


def has_all_parameters(model: nn.Module) -> bool:
    """Whether a commit has them all, so that DDP need not send rank 0's to every rank."""
    saved = set(map(plain_name, model.state_dict()))
    return all(plain_name(name) in saved for name, _ in model.named_parameters())


def without_attached(tree: Any, objects: Mapping[str, Any]) -> Any:
    """A copy of `tree` with text in place of the tensors of the attached `objects`.

    Otherwise a rollback would make a second copy of each on its device.
    """
    states = {name: each.state_dict() for name, each in objects.items()}
    paths = {_view(leaf): path for path, leaf in leaves(states) if type(leaf) is torch.Tensor}

    def replace(_: str, tensor: torch.Tensor) -> Any:
        path = paths.get(_view(tensor)) if type(tensor) is torch.Tensor and _view(tensor) else None
        return _ELSEWHERE + path if path else tensor

    return map_tensors(tree, replace)


def with_attached(tree: Any, state: ElasticState) -> Any:
    """Undo `without_attached` with the last commit's tensors, before the objects are attached."""
    saved = dict(leaves(frameworks.saved_objects(state)))

    def replace(_: str, text: Any) -> Any:
        return saved[text.removeprefix(_ELSEWHERE)] if text.startswith(_ELSEWHERE) else text

    return map_tensors(tree, replace, kind=str)


def _view(tensor: torch.Tensor) -> tuple[Any, ...] | None:
    if tensor.layout != torch.strided or tensor.is_nested or not tensor.numel():
        return None
    return tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()
