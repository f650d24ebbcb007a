"""The refusals that both trainers make."""

from collections.abc import Mapping
from typing import NoReturn

from torch import nn
from torch.distributed.tensor import DTensor

from asyncrdzv import ConfigError


def refuse(name: str, why: str, remedy: str = "train without it") -> NoReturn:
    raise ConfigError(f"ElasticTrainer cannot work with {name}, since {why}; {remedy}")


def refuse_with_rendezvous(name: str, why: str) -> NoReturn:
    remedy = "leave rendezvous= out, and let `asyncrdzv run` or torchrun restart the workers"
    refuse(f"{name} and rendezvous=", why, remedy)


def check_options(global_batch_size: object, extra_state: object, check_replicas: object) -> None:
    if type(global_batch_size) is not int or global_batch_size < 1:
        raise ConfigError(
            f"global_batch_size must be a whole number, 1 or more, not {global_batch_size!r}"
        )
    if not isinstance(check_replicas, bool):
        raise ConfigError(f"check_replicas must be True or False, not {check_replicas!r}")
    if not isinstance(extra_state, Mapping | None):
        raise ConfigError(
            f"extra_state must be a dict of objects by name, not a {type(extra_state).__name__}"
        )
    for name, value in (extra_state or {}).items():
        if not isinstance(name, str):
            raise ConfigError(f"the names in extra_state must be text, and {name!r} is not")
        if not (hasattr(value, "state_dict") and hasattr(value, "load_state_dict")):
            raise ConfigError(
                f"extra_state[{name!r}], a {type(value).__name__}, needs the methods state_dict "
                "and load_state_dict"
            )


def check_copy_weights(copy_weights: object, *, has_rendezvous: bool) -> None:
    if not isinstance(copy_weights, bool):
        raise ConfigError(f"copy_weights must be True or False, not {copy_weights!r}")
    if not (copy_weights or has_rendezvous):
        raise ConfigError("copy_weights needs rendezvous=; under a launcher, nothing is copied")


def check_sharded(model: nn.Module) -> None:
    """Refuse a trainable parameter that FSDP2 does not manage."""
    for name, parameter in model.named_parameters():
        if parameter.requires_grad and not isinstance(parameter, DTensor):
            refuse(
                f"FSDP2 and the unsharded parameter {name}",
                "nothing averages its gradients",
                "shard it or freeze it",
            )
