"""A commit as it is found in the live objects, before anything is copied."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from attrs import frozen

from asyncrdzv._training.inventory import CommitId
from asyncrdzv.torch._state.registry import HEADER, StateRegistry, Structures
from asyncrdzv.torch._state.sharded import local_shards
from asyncrdzv.torch._state.structure import Structure
from asyncrdzv.torch._tensors.packing import Packed

#: A state can change its form unseen, as when an optimizer takes on a frozen layer.
_FORM_COMMITS = 100


@frozen(eq=False)
class Snapshot:
    """All of one commit that is not sharded."""

    packed: Packed
    structure: Structure

    @property
    def commits(self) -> int:
        return self.packed.layout.outline[HEADER]["commits"]  # type: ignore[no-any-return]

    @property
    def shard_commit(self) -> CommitId | None:
        shards = self.packed.layout.outline[HEADER].get("attached", {}).get("shards")
        return CommitId(*shards) if shards else None


class LiveState(NamedTuple):
    """A commit whose tensors are still the live ones."""

    tree: dict[str, Any]
    #: The same by its blocks.
    snapshot: Snapshot
    #: The sharded tensors by their keys, and this rank's memory of each.
    sharded: dict[str, Any]
    shards: list[torch.Tensor]
    #: Whatever was worked out from the names and sizes of an earlier commit may be out of date.
    has_new_form: bool


class Capturer:
    """Finds the commits of one round. It holds that round's attached objects."""

    def __init__(self, registry: StateRegistry) -> None:
        self._registry = registry
        self._structures: Structures | None = None
        self._form: object = None

    def capture(self, commit: CommitId | None, ready: Iterable[torch.Tensor] = ()) -> LiveState:
        """Raises if the state could not be loaded again. `ready` is as in `pack`."""
        registry = self._registry
        self._structures = structures = registry.structures(self._structures)
        tree, sharded = registry.capture_checked(commit, structures)
        packed, shards = registry.pack(tree, ready), local_shards(sharded)
        period = commit and (commit.token, commit.number // _FORM_COMMITS)
        form = period, [*tree], [*registry.attached], packed.layout.sizes
        has_new_form, self._form = form != self._form, form
        snapshot = Snapshot(packed, structures.own)
        return LiveState(tree, snapshot, sharded, shards, has_new_form)
