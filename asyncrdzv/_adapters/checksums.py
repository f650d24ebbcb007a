"""Checksums of the live state, which do not depend on the world size.

Checkpoints store them, so the checksum of a value must never change.
"""

import hashlib
import json
import zlib
from collections import Counter
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from asyncrdzv import StateMismatchError
from asyncrdzv._adapters.optimizers import state_by_index
from asyncrdzv._adapters.ranks import gather
from asyncrdzv._adapters.trees import leaves, plain_name, unshard
from asyncrdzv.torch._checksum import checksums as tensor_checksums

#: Objects with `state_dict`, by name
Objects = Mapping[str, Any]
#: By the path of each value, which begins with its object's name
Checksums = dict[str, int]

_MOST_NAMED = 3


def checksum(value: Any) -> int:
    """Of a tensor or a plain value. For a sharded tensor this is a collective."""
    if isinstance(value, torch.Tensor):
        (result,) = tensor_checksums([unshard(value)]).values()
        return result
    return zlib.crc32(json.dumps(value, default=lambda other: type(other).__name__).encode())


def checksums(objects: Objects) -> Checksums:
    return {
        path: checksum(value)
        for name, each in objects.items()
        for path, value in leaves(
            state_by_index(each) if isinstance(each, Optimizer) else each.state_dict(), name
        )
    }


def check_load(objects: Objects, saved: Checksums, checkpoint: object) -> None:
    """Raise on every rank if one has not got back the saved values. This is a collective."""
    live, names = checksums(objects), tuple(f"{name}." for name in objects)
    wrong = [path for path in saved if path.startswith(names) and live.get(path) != saved[path]]
    if found := next(filter(None, gather(_name_some(wrong))), None):
        raise StateMismatchError(
            f"loading {checkpoint} has not given back {found}. If the checkpoint is damaged, "
            "remove it to go on from an earlier one. Otherwise build the model as in the run that "
            "saved it, from the same base and seed, and have each load_state_dict restore all "
            "that its state_dict gives"
        )


def compare_replicas(objects: Objects, live: Checksums) -> None:
    """Raise on every rank if the ranks' parameters or optimizers differ. This is a collective."""
    optimizers = tuple(f"{name}." for name, each in objects.items() if isinstance(each, Optimizer))
    parameters = {
        f"{name}.{plain_name(path)}"
        for name, each in objects.items()
        if isinstance(each, nn.Module)
        for path, _ in each.named_parameters(remove_duplicate=False)
    }
    own = {path: live[path] for path in live if path in parameters or path.startswith(optimizers)}
    digests = gather(hashlib.sha256(json.dumps(own, sort_keys=True).encode()).hexdigest())
    ((usual, count),) = Counter(digests).most_common(1)
    if count == len(digests):
        return
    ranks, others = gather(own), [rank for rank, each in enumerate(digests) if each != usual]
    first, second = ranks[digests.index(usual)], ranks[others[0]]
    wrong = [path for path in first | second if first.get(path) != second.get(path)]
    raise StateMismatchError(
        f"the ranks {others} differ from rank {digests.index(usual)} in {_name_some(wrong)}, so "
        "this checkpoint is not written. The cause is faulty hardware, or code that changes "
        "weights differently on each rank. If that is intended, set check_replicas=False"
    )


def _name_some(paths: list[str]) -> str:
    more = len(paths) - _MOST_NAMED
    return ", ".join(paths[:_MOST_NAMED]) + f" and {more} more" * (more > 0)
