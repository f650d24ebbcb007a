"""Which parameters are frozen. Training can change that, and no state dict has it."""

from collections.abc import Iterable

from torch import nn

from asyncrdzv._adapters.trees import plain_name


def frozen_names(model: nn.Module) -> list[str]:
    return [plain_name(name) for name, each in model.named_parameters() if not each.requires_grad]


def freeze_only(model: nn.Module, names: Iterable[str]) -> None:
    frozen = set(map(plain_name, names))
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(plain_name(name) not in frozen)
