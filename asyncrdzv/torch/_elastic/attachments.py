"""`state.attach`: objects that are made for one round, and may be sharded over its ranks."""

import functools
from collections.abc import Mapping
from typing import Any

import torch
from torch.optim import Optimizer

from asyncrdzv._rendezvous import BlockingMembership, handle_of
from asyncrdzv.errors import ConfigError
from asyncrdzv.torch._checksum import checksum
from asyncrdzv.torch._elastic.holding import Holding
from asyncrdzv.torch._state import details
from asyncrdzv.torch._state.collectives import Collectives
from asyncrdzv.torch._state.contents import MismatchError, load_object
from asyncrdzv.torch._state.shard_keeper import Targets, choose_keepers
from asyncrdzv.torch._state.shards import (
    Box,
    Bundle,
    Generation,
    Stub,
    take_out_shards,
)
from asyncrdzv.torch._state.transfer import receive_whole, send_whole
from asyncrdzv.torch._tensors.tree import (
    Path,
    check_loadable,
    is_dtensor,
    is_tensor,
    leaves,
    local_of,
    map_leaves,
    map_with_paths,
)


class Attachments:
    """The attached objects of one round. Every method is a collective.

    What is not sharded in them is part of the commit like any other value, and waits in the ledger
    until they are attached. What is sharded is with the ranks' `ShardKeeper`s.
    """

    def __init__(
        self, membership: BlockingMembership, collectives: Collectives, holding: Holding
    ) -> None:
        self._membership, self._collectives, self._holding = membership, collectives, holding
        self._ledger = holding.contents.ledger
        #: By rank: the part that it makes, and the rank that keeps a copy. Empty without shards.
        self._parts: list[int] = []
        self._keepers: list[int] = []

    def attach(self, objects: Mapping[str, Any]) -> None:
        ledger = self._ledger
        trees = {name: take_out_shards(name, each.state_dict()) for name, each in objects.items()}
        sharded = {key: each for _, tensors in trees.values() for key, each in tensors.items()}
        for name, (tree, _) in trees.items():
            check_loadable(tree, f"state.{name}")
        self._check(objects, sharded)
        ledger.attached.update(objects)
        if self._parts or sharded:
            self._survey()
        if fresh := {name: trees[name][0] for name in objects if name not in ledger.parked}:
            self._take_from_rank_0(fresh)
        if saved := {name: ledger.parked.pop(name) for name in objects if name in ledger.parked}:
            self._restore(saved)
            shards, commit = self._holding.shards, ledger.shard_commit
            if commit and self._parts and not (ledger.parked or shards.on_disk):
                shards.replace_copies(commit, self._collectives, self._hosts)
                self._collectives.count()

    def stage(self) -> None:
        """Before the vote at a commit, which then also confirms the copies."""
        ledger = self._ledger
        if ledger.attached and ledger.parked:
            raise ConfigError(
                f"the state also has {', '.join(ledger.parked)}; attach the same objects in every "
                "round, before its first commit"
            )
        if self._parts:
            self._stage()

    def confirm(self) -> None:
        """After that vote, and before the rest of the state is kept."""
        if self._parts:
            self._holding.shards.confirm()
            self._ledger.shard_commit = self._holding.shards.generations[-1].commit
        elif self._ledger.attached:
            self._holding.shards.keep_only(None)
            self._ledger.shard_commit = None

    def hand_on(self, leaving: bool) -> None:
        """Let no shard leave together with its copy."""
        if self._parts:
            leaves = self._collectives.gather(leaving)
            if staying := [rank for rank, goes in enumerate(leaves) if not goes]:
                both = [r for r, keeper in enumerate(self._keepers) if leaves[r] and leaves[keeper]]
                keepers = {rank: staying[n % len(staying)] for n, rank in enumerate(both)}
                self._holding.shards.copy(self._collectives, keepers)

    def outlast(self, ranks: set[int]) -> bool:
        """Whether every shard has a holder besides these ranks. This alone is no collective."""
        pairs = enumerate(zip(self._parts, self._keepers, strict=False))
        kept = {part for rank, (part, keeper) in pairs if not {rank, keeper} <= ranks}
        return kept == set(self._parts)

    def _check(self, objects: Mapping[str, Any], sharded: Mapping[str, Any]) -> None:
        for name, each in objects.items():
            if isinstance(each, torch.nn.Module) and any(p.is_meta for p in each.parameters()):
                raise ConfigError(f"state.{name} is on the meta device; call its to_empty first")
        if not sharded:
            return
        if self._holding.recovery.agrees_before_a_step:
            raise ConfigError(
                f"state.{next(iter(sharded))} is sharded, and a dead rank's shard needs a copy; "
                "leave copy_weights True"
            )
        if not self._collectives.has_gloo:
            raise ConfigError("shards are copied over gloo; use backend='cpu:gloo,cuda:nccl'")

    def _sharded(self) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for name, each in self._ledger.attached.items():
            found |= take_out_shards(name, each.state_dict())[1]
        return found

    def _survey(self) -> None:
        tensors = self._sharded()
        whole = checksum({key: [each.shape, each.dtype] for key, each in tensors.items()})
        answers = self._collectives.gather(
            [whole, checksum({key: Box.of(each) for key, each in tensors.items()})]
        )
        if any(answer[0] != whole for answer in answers):
            raise ConfigError(
                "the ranks have attached different sharded tensors, as the stages of a pipeline "
                "do; every rank must attach the same model"
            )
        self._parts = [answers.index(answer) for answer in answers]
        self._keepers = choose_keepers(self._hosts)

    @functools.cached_property
    def _hosts(self) -> list[str]:
        """By rank. Whole hosts are told apart by their ranks, since their names can repeat."""
        if size := handle_of(self._membership).settings.nodes_per_host:
            return [str(rank - rank % size) for rank in range(self._collectives.world_size)]
        return [node.host for node in self._membership.nodes()]

    def _stage(self) -> None:
        tensors, rank = self._sharded(), self._collectives.rank
        for name, optimizer in self._ledger.attached.items():
            if isinstance(optimizer, Optimizer):
                _check_like_its_parameters(name, optimizer)
        part = self._parts[rank]
        generation = Generation(
            [self._ledger.commits + 1, self._membership.fencing_token],
            self._membership.fencing_token,
            sorted(set(self._parts)),
            {part: Bundle.copy_of(tensors, self._holding.shards.room)},
            part if part == rank else None,
        )
        self._holding.shards.stage(generation, self._collectives, self._keepers)

    def _take_from_rank_0(self, trees: dict[str, Any]) -> None:
        """Objects that no commit has yet begin alike on all ranks, apart from their shards."""
        if self._collectives.rank == 0:
            send_whole(self._collectives, trees)
            return
        for name, tree in receive_whole(self._collectives, 0).items():
            own = take_out_shards(name, self._ledger.attached[name].state_dict())[1]
            tree = map_leaves(tree, lambda x, own=own: own[s.key] if (s := Stub.at(x)) else x)  # type: ignore[misc]
            load_object(self._ledger.attached, name, tree, None)

    def _restore(self, saved: Mapping[str, Any]) -> None:
        objects, saved_details = self._ledger.attached, self._ledger.parked_details
        targets: dict[str, tuple[Box, torch.Tensor]] = {}
        trees = {}
        # Optimizers come after the parameters that they hold.
        for name in sorted(saved, key=lambda name: isinstance(objects[name], Optimizer)):
            if isinstance(objects[name], Optimizer):
                details.restore_groups(objects, name, saved_details)
            trees[name] = _with_live_tensors(name, objects[name], saved[name], targets)
        self._fill(targets)
        for name in saved:
            load_object(objects, name, trees[name], saved_details)
            if isinstance(objects[name], Optimizer):
                details.mend_optimizer(objects[name], trees[name], exact=True)
        restored = {name: objects[name] for name in saved}
        details.restore_modes(restored, saved_details)
        details.restore_epochs(restored, saved_details)

    def _fill(self, targets: Targets) -> None:
        shards, commit, writer = (
            self._holding.shards,
            self._ledger.shard_commit,
            self._holding.writer,
        )
        if not targets:
            return
        assert commit
        if shards.on_disk and writer:
            writer.folder.read_shards(shards.on_disk[1], targets)
        else:
            shards.fill(targets, commit, self._collectives)


def _with_live_tensors(
    name: str, live: Any, saved: Any, targets: dict[str, tuple[Box, torch.Tensor]]
) -> Any:
    """`saved`, with tensors that are cut as `live` is. Those yet to be filled go in `targets`."""
    models = dict(leaves(live.state_dict()))
    if isinstance(live, Optimizer):
        models = _parameters_by_path(live, saved)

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
        box = Box.of(tensor)
        if stub:
            targets[stub.key] = box, local_of(tensor)
        elif box.volume:  # It was not sharded in the last round.
            local_of(tensor).copy_(leaf[box.within(Box.of(leaf))])
        return tensor

    return map_with_paths(saved, convert)


def _parameters_by_path(optimizer: Optimizer, saved: Any) -> dict[Path, Any]:
    """For each entry of an optimizer's saved state, the parameter that it belongs to."""
    indices = [index for group in saved["param_groups"] for index in group["params"]]
    parameters = [each for group in optimizer.param_groups for each in group["params"]]
    by_index = dict(zip(indices, parameters, strict=False))
    return {path: by_index.get(path[1]) for path, _ in leaves(saved["state"], ("state",))}


def _check_like_its_parameters(name: str, optimizer: Optimizer) -> None:
    for parameter, state in optimizer.state.items():
        for path, leaf in leaves(state):
            like = is_dtensor(leaf) and is_dtensor(parameter) and leaf.shape == parameter.shape
            if is_dtensor(leaf) and not (like and leaf.placements == parameter.placements):  # type: ignore[attr-defined]
                raise ConfigError(
                    f"state.{name}, a {type(optimizer).__name__}, shards its {path[0]} unlike the "
                    "parameter, which asyncrdzv cannot cut anew; use an optimizer such as AdamW"
                )
