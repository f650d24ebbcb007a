"""The objects in `extra_state=`, which both trainers keep beside the model and the optimizer."""

import logging
from collections.abc import Mapping
from typing import Any

from torch.optim import Optimizer

from asyncrdzv._adapters.checksums import Objects
from asyncrdzv._adapters.optimizers import restore_dtypes
from asyncrdzv._adapters.trees import check_loadable, map_tensors, shard_like, unshard

log = logging.getLogger("asyncrdzv")


def named(extra_state: Objects | None) -> dict[str, Any]:
    """The user's objects, under names that none of the trainer's own has."""
    return {f"extra_{name}": each for name, each in (extra_state or {}).items()}


def check(objects: Objects) -> None:
    for name, each in objects.items():
        check_loadable(name, each.state_dict())


def dump(objects: Objects) -> dict[str, Any]:
    """The objects' states, with whole tensors. If any is sharded, this is a collective."""
    states = {name: each.state_dict() for name, each in objects.items()}
    return dict(map_tensors(states, lambda _, tensor: unshard(tensor)))


def load(objects: Objects, saved: Mapping[str, Any]) -> None:
    for name, each in objects.items():
        if name not in saved:
            log.warning("the checkpoint has no %s, which keeps its present state", name)
            continue
        each.load_state_dict(shard_like(saved[name], each.state_dict()))
        if isinstance(each, Optimizer):
            restore_dtypes(each, saved[name])
