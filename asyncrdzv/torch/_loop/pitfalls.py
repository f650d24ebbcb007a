"""Warnings about programs that run, but do not train as their author thinks."""

from collections.abc import Mapping
from typing import Any

import torch
from torch.nn import Module
from torch.optim import Optimizer

from asyncrdzv._rendezvous import RoundHandle
from asyncrdzv._runtime import log
from asyncrdzv.torch._c10d.collectives import Collectives
from asyncrdzv.torch._checksum import checksum
from asyncrdzv.torch._data.place import data_place
from asyncrdzv.torch._data.sampler import samplers
from asyncrdzv.torch._randomness import RandomState
from asyncrdzv.torch._snapshot.capture import LiveState
from asyncrdzv.torch._snapshot.frozen import find_frozen
from asyncrdzv.torch._state.details import is_loader, named_parameters, parts_of
from asyncrdzv.torch._state.windows import flat, is_finite, window
from asyncrdzv.torch._tensors.packing import has_plain_memory
from asyncrdzv.torch._tensors.tree import is_tensor, local_of

#: So many commits in a row must have followed the same draws.
_SAME_DRAWS = 3
#: About so many parameters are looked at in one commit, at most. A NaN soon spreads to all.
_WEIGHTS_AT_ONCE = 8


class Pitfalls:
    """Gives each warning once in a call of `run_elastic`."""

    def __init__(self) -> None:
        self._warned: set[str] = set()
        self._same_draws = 0
        self._random: RandomState | None = None

    def draws(self, now: RandomState) -> int:
        """A checksum of what this rank has drawn since the last call, or 0 if that is no matter."""
        before, self._random = self._random, now
        # A sampler of ours gives each rank its own data, whatever the seeds. And the ranks of a
        # lone tensor-parallel group should draw the same.
        is_harmless = samplers or data_place()[1] == 1 or "draws" in self._warned
        return now.drawn_since(before) if before and not is_harmless else 0

    def note_draws(self, *, same: bool) -> None:
        self._same_draws = self._same_draws + 1 if same else 0
        if self._same_draws == _SAME_DRAWS:
            self._warn(
                "draws",
                "all ranks draw the same random numbers in every step, so they may all train on "
                "the same batches. There is no RANK before run_elastic: use an ElasticSampler, or "
                "seed with membership.rank inside `train` while state.commits is 0, or under "
                "tensor parallelism with the mesh's data-parallel rank",
            )

    def check_weights(self, weights: "WeightWatch", commit: int) -> None:
        if "finite" not in self._warned and (name := weights.first_not_finite(commit)):
            self._warn(
                "finite",
                f"state.{name} is no longer finite at commit {commit}. Training goes on, and the "
                "last checkpoint with finite weights is kept: to go back to it, stop the job and "
                "move the later ones away",
            )

    def check_optimizers(self, objects: Mapping[str, Any], live: LiveState) -> None:
        """Look for a parameter that an optimizer steps, and whose memory is in no commit."""
        kept = {0, *map(_storage, (*live.snapshot.packed.blocks, *live.shards))}
        for name, optimizer in parts_of(objects, Optimizer):
            parameters = (each for group in optimizer.param_groups for each in group["params"])
            for each in (each for each in parameters if _storage(each) not in kept):
                self._warn(
                    f"parameter {name}",
                    f"state.{name} steps a parameter of shape {list(each.shape)} that is not in "
                    "the state, so no rollback, newcomer or checkpoint gets its value; add it, or "
                    "the module that has it, to ElasticState",
                )

    def check_objects(
        self, objects: Mapping[str, Any], round: RoundHandle, group: Collectives
    ) -> None:
        """Compare the ranks' code for objects that have just been loaded. This is a collective."""
        for name in (name for name, each in objects.items() if is_loader(each)):
            self._warn(
                f"loader {name}",
                f"state.{name} is a loader or an iterable dataset, whose place is one rank's. "
                "After a regroup all ranks get rank 0's, and so miss or repeat samples; keep an "
                "ElasticSampler or an ElasticStream in the state in its place",
            )
        build = {"torch": torch.__version__} | {
            f"state.{path}": type(layer).__name__
            for name, module in parts_of(objects, Module)
            for path, layer in module.named_modules(prefix=name)
        }
        digests = group.gather(checksum(build))
        if odd := next((rank for rank, each in enumerate(digests) if each != digests[0]), 0):
            builds = group.gather(build if group.rank in (0, odd) else None)
            first, other = builds[0], builds[odd]
            key = next(key for key in first | other if first.get(key) != other.get(key))
            self._warn(
                f"build {key} {other.get(key)}",
                f"{key} is {other.get(key, 'missing')} on rank {odd} "
                f"({round.roster[odd].node_id!r}) and {first.get(key, 'missing')} on rank 0, so "
                "their steps may differ; run the same code and version of torch on all nodes",
            )

    def _warn(self, key: str, text: str) -> None:
        if key not in self._warned:
            self._warned.add(key)
            log.warning("%s", text)


class WeightWatch:
    """Looks at a window of the trained weights in each commit, for values that are not finite."""

    def __init__(self, objects: Mapping[str, Any]) -> None:
        frozen = {id(each.parameter) for each in find_frozen(objects).values()}
        self._weights = [
            (name, each)
            for name, each in named_parameters(objects).items()
            if is_tensor(local := local_of(each)) and has_plain_memory(local)
            if id(each) not in frozen
        ]
        self._sizes = [local_of(each).nbytes for _, each in self._weights]

    def first_not_finite(self, commit: int) -> str | None:
        for index, start, end in window(self._sizes, commit, len(self._sizes) // _WEIGHTS_AT_ONCE):
            name, weight = self._weights[index][0], flat(local_of(self._weights[index][1]))
            if not is_finite(weight[start // weight.itemsize : end // weight.itemsize]):
                return name
        return None


def _storage(tensor: torch.Tensor) -> int:
    """The address of its storage, or 0 if it has no plain memory."""
    local = local_of(tensor)
    return local.untyped_storage().data_ptr() if is_tensor(local) and has_plain_memory(local) else 0
