"""Which parameters are frozen, and in which groups an optimizer has them.

Training can change both, and no state dict has them.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from torch import nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from asyncrdzv._adapters.optimizers import parameters_of
from asyncrdzv._adapters.trees import plain_name


def frozen_names(model: nn.Module) -> list[str]:
    return [plain_name(name) for name, each in model.named_parameters() if not each.requires_grad]


def freeze_only(model: nn.Module, names: Iterable[str]) -> None:
    frozen = set(map(plain_name, names))
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(plain_name(name) not in frozen)


def describe(model: nn.Module, optimizers: Sequence[Optimizer]) -> dict[str, Any]:
    """The entries `frozen`, `frozen_without_state` and `groups`, with names for parameters."""
    frozen, parameters = frozen_names(model), _by_name(model)
    return {
        "frozen": frozen,
        "frozen_without_state": [
            name for name in frozen if not any(o.state.get(parameters[name]) for o in optimizers)
        ],
        "groups": [_groups(optimizer, parameters) for optimizer in optimizers],
    }


def prepare_load(
    model: nn.Module, optimizers: Sequence[Optimizer], saved: Mapping[str, Any]
) -> None:
    """Make the optimizers fit their saved state. Afterwards, freeze `saved["frozen"]` again."""
    parameters = _by_name(model)
    if any(isinstance(each, DTensor) for each in parameters.values()):
        # torch loads sharded state only for trainable parameters.
        freeze_only(model, saved["frozen_without_state"])
    for optimizer, groups in zip(optimizers, saved["groups"], strict=False):
        names = [group["params"] for group in groups]
        is_known = all(name in parameters for group in names for name in group)
        if is_known and names != [group["params"] for group in _groups(optimizer, parameters)]:
            optimizer.param_groups = [
                group | {"params": [parameters[name] for name in group["params"]]}
                for group in groups
            ]
            for parameter in optimizer.state.keys() - set(parameters_of(optimizer)):
                del optimizer.state[parameter]


def _by_name(model: nn.Module) -> dict[str, nn.Parameter]:
    return {plain_name(name): parameter for name, parameter in model.named_parameters()}


def _groups(optimizer: Optimizer, parameters: Mapping[str, nn.Parameter]) -> list[dict[str, Any]]:
    """A parameter that is not the model's has an empty name."""
    names = {parameter: name for name, parameter in parameters.items()}
    return [
        group | {"params": [names.get(parameter, "") for parameter in group["params"]]}
        for group in optimizer.param_groups
    ]
