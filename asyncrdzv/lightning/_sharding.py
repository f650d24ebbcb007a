"""FSDP2 under `ModelParallelStrategy`: one mesh of all ranks, and checkpoints that are folders."""

# The private names here are all Lightning's.
# ruff: noqa: SLF001

import contextlib
from collections.abc import Iterator

from lightning.pytorch.strategies import ModelParallelStrategy

from asyncrdzv._adapters.optimizers import state_for_unused_parameters
from asyncrdzv._adapters.refusals import refuse

#: In a sharded checkpoint: all but the weights and the optimizers. It is written last.
META_NAME = "meta.pt"


def shard_over_all_ranks(strategy: ModelParallelStrategy) -> None:
    """Replace `data_parallel_size` with the world size."""
    size = strategy._tensor_parallel_size
    if (strategy.num_processes if size == "auto" else size) != 1:
        why = "the ranks of one tensor-parallel group need the same samples"
        refuse(f"tensor_parallel_size={size!r}", why, "set it to 1")
    strategy._data_parallel_size, strategy._tensor_parallel_size = strategy.world_size, 1


@contextlib.contextmanager
def saving_shards(strategy: ModelParallelStrategy) -> Iterator[None]:
    """A block in which checkpoints are sharded, whatever the user's own are."""
    usual, strategy._save_distributed_checkpoint = strategy._save_distributed_checkpoint, True
    try:
        with contextlib.ExitStack() as stack:
            for optimizer in strategy.optimizers:
                stack.enter_context(state_for_unused_parameters(optimizer))
            yield
    finally:
        strategy._save_distributed_checkpoint = usual
