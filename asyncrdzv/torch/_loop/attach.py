"""`state.attach`: objects that are made for one round, and may be sharded over its ranks."""

import functools
import gc
import weakref
from collections.abc import Mapping
from typing import Any

import torch
from torch.optim import Optimizer

from asyncrdzv._rendezvous import BlockingMembership, handle_of
from asyncrdzv.errors import ConfigError, StateLostError
from asyncrdzv.torch._c10d.collectives import Collectives
from asyncrdzv.torch._c10d.hangs import hang_detector
from asyncrdzv.torch._checksum import block_checksum
from asyncrdzv.torch._loop import tensor_parallel
from asyncrdzv.torch._loop.context import RunContext
from asyncrdzv.torch._loop.loading import read_shards
from asyncrdzv.torch._snapshot.transfer import Send, transfer
from asyncrdzv.torch._state import details, loader, placement
from asyncrdzv.torch._state.comparison import check_load, sums_of
from asyncrdzv.torch._state.registry import HEADER
from asyncrdzv.torch._state.sharded import Stub, local_shards, targets_of
from asyncrdzv.torch._state.structure import Structure
from asyncrdzv.torch._tensors.packing import Layout, Packed, pack
from asyncrdzv.torch._tensors.tree import check_loadable, map_leaves


def detach_all(context: RunContext) -> None:
    """Forget the last round's objects, and free them before the next round makes its own.

    A model under FSDP2 is a cycle of references. The collector takes long, so it runs only if an
    object is still there that has not outlasted a collection before.
    """
    registry = context.registry
    own = {name: each for name, each in registry.attached.items() if name not in registry.announced}
    parts = details.parts_of(own, torch.nn.Module), details.parts_of(own, Optimizer)
    old = weakref.WeakValueDictionary[int, object]({id(x): x for xs in parts for _, x in xs})
    own.clear()
    registry.attached.clear()
    if set(old) - set(context.lasting):
        gc.collect()
        context.lasting.update(old)


class Attachments:
    """Loads the last commit into the objects that `train` attaches in one round."""

    def __init__(self, membership: BlockingMembership, group: Collectives, run: RunContext) -> None:
        self._membership, self._group, self._context = membership, group, run
        self._registry, self._shards = run.registry, run.store.shards
        #: The checksums of the blocks that are live weights, and so within reach of `train`.
        blocks = run.registry.pending.blocks if run.registry.pending else []
        self._shared = {b.data_ptr(): block_checksum(b) for b in blocks if run.store.shares(b)}

    def attach(self, objects: Mapping[str, Any]) -> None:
        """A collective. An object that no commit has yet takes rank 0's values, but for shards."""
        registry, group = self._registry, self._group
        registry.attached.update(objects)
        try:
            tree, sharded = registry.capture_attached(Structure(registry.attached))
            self._check(objects, tree, sharded)
        except ConfigError:
            registry.attached = {k: v for k, v in registry.attached.items() if k not in objects}
            raise
        registry.own_samplers()
        if sharded:
            settings = handle_of(self._membership).settings
            together = tensor_parallel.find_group(registry.attached, sharded, settings, group)
            tensor_parallel.share_inputs(together, group)
            self._shards.place(sharded, self._hosts, group)
            hang_detector.protect(self._shards.holders())
        saved = [name for name in objects if name in registry.pending_names]
        if fresh := [name for name in objects if name not in saved]:
            self._take_from_rank_0(pack({name: tree[name] for name in (HEADER, *fresh)}), sharded)
        if saved:
            self._restore(registry.take_pending(saved))
        self._context.store.note_attached()
        self._context.pitfalls.check_objects(objects, handle_of(self._membership), group)

    def _check(self, objects: Mapping[str, Any], tree: Any, sharded: Mapping[str, Any]) -> None:
        for name, each in objects.items():
            check_loadable(tree[name], f"state.{name}")
            if isinstance(each, torch.nn.Module) and any(p.is_meta for p in each.parameters()):
                raise ConfigError(f"state.{name} is on the meta device; call its to_empty first")
        local_shards(sharded)
        if sharded and self._context.store.inventory().votes_before_step:
            raise ConfigError(
                f"state.{next(iter(sharded))} is sharded, and a dead rank's shard needs a copy; "
                "leave copy_weights True"
            )
        if sharded and not self._group.has_gloo:
            raise ConfigError("shards are copied over gloo; use backend='cpu:gloo,cuda:nccl'")

    @functools.cached_property
    def _hosts(self) -> list[str]:
        """By rank. Whole hosts are told apart by their ranks, since their names can repeat."""
        if size := handle_of(self._membership).settings.nodes_per_host:
            return [str(rank - rank % size) for rank in range(self._group.world_size)]
        return [node.host for node in self._membership.nodes()]

    def _take_from_rank_0(self, own: Packed, sharded: Mapping[str, Any]) -> None:
        group, others = self._group, tuple(range(1, self._group.world_size))
        data = group.broadcast_bytes(None if group.rank else own.layout.dump(), 0)
        packed = self._destinations(Layout.load(data)) if group.rank else own
        transfer(group, [Send(0, others, block) for block in packed.blocks])
        if group.rank:
            tree = map_leaves(packed.tree(), lambda x: sharded[s.key] if (s := Stub.at(x)) else x)
            self._load(tree, tree.pop(HEADER)["attached"]["details"], packed.layout, "rank 0")

    def _restore(self, pending: Packed) -> None:
        objects, packed = self._registry.attached, self._destinations(pending.layout)
        for index, source in enumerate(pending.blocks):
            if source.data_ptr() in self._shared:
                packed.blocks[index] = self._unchanged(source)
                continue
            if packed.blocks[index].data_ptr() == source.data_ptr():  # It was lent to a trainer.
                packed.blocks[index] = pending.layout.new_block(index)
            packed.blocks[index].copy_(source)
        tree, targets = packed.tree(), dict[str, torch.Tensor]()
        saved = tree.pop(HEADER)["attached"]["details"]
        for name in tree:
            if isinstance(objects[name], Optimizer):
                details.restore_groups(objects, name, saved)
            tree[name] = loader.bind_shards(name, objects[name], tree[name], targets)
        commit, writer = self._context.store.inventory().shard_commit, self._context.writer
        checkpoint = self._shards.sets[commit].checkpoint if commit else ""
        if targets and checkpoint and writer:
            read_shards(checkpoint, targets_of(targets), self._group, self._context)
        elif targets and commit:
            parameters = details.named_parameters(objects).items()
            frozen = [name for name, each in parameters if not each.requires_grad]
            self._shards.fill(commit, targets, frozen, self._group)
        self._load(tree, saved, packed.layout, f"commit {self._registry.commits}")
        if commit and not (checkpoint or self._registry.pending):
            self._shards.replicate(commit, self._hosts, self._group)
            self._group.table()

    def _unchanged(self, block: torch.Tensor) -> torch.Tensor:
        if block_checksum(block) != self._shared[block.data_ptr()]:
            self._context.store.discard()
            raise StateLostError(
                "the weights were changed while training was being set up again, as by a hook "
                "that loads or initializes them, and there is no copy; do that only once, or leave "
                "copy_weights True"
            )
        return block

    def _load(self, tree: dict[str, Any], saved: Any, layout: Layout, source: str) -> None:
        """Load some attached objects, and check that they have got what `tree` has."""
        objects, before = self._registry.attached, sums_of(tree)
        loader.load(objects, tree, saved, {}, layout)
        details.drop_half_step({name: objects[name] for name in tree})
        after = sums_of({name: objects[name].state_dict() for name in tree})
        check_load(before, after, objects, source, may_grow=True)

    def _destinations(self, layout: Layout) -> Packed:
        """The memory to load into: the attached objects' own, where they have some that fits."""
        live = placement.destinations(self._registry.attached, {}, layout)
        indices = range(len(layout.sizes))
        return Packed(layout, [live[i] if i in live else layout.new_block(i) for i in indices])
