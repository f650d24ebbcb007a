"""The rank and the device, which `TrainingArguments` and Accelerate look up once and keep."""

import contextlib
import copy
import os
from collections.abc import Iterator

import torch
import torch.distributed as dist
from accelerate.state import AcceleratorState, PartialState
from accelerate.utils import DistributedType, FullyShardedDataParallelPlugin, patch_environment
from transformers import Trainer, TrainingArguments

from asyncrdzv import ConfigError


def let_arguments_be_made_before_a_round() -> None:
    """With `LOCAL_RANK` set, `TrainingArguments()` starts a process group from the environment.

    A process that is yet to join a round has nothing else of that, so let it be a group of one.
    """
    if "LOCAL_RANK" in os.environ and "RANK" not in os.environ:
        os.environ.update(RANK="0", WORLD_SIZE="1", MASTER_ADDR="127.0.0.1", MASTER_PORT="0")


def look_up_again(args: TrainingArguments) -> None:
    vars(args).pop("_setup_devices", None)
    args.device  # noqa: B018


def shard_on_cpus(trainer: Trainer) -> None:
    """Turn on the FSDP2 that was asked for. On CPUs, Accelerate would silently use DDP."""
    if not dist.is_initialized():
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    state = trainer.accelerator.state
    state.fsdp_plugin = FullyShardedDataParallelPlugin(**trainer.args.fsdp_plugin_args)
    if state.mixed_precision != "no":
        state.fsdp_plugin.set_mixed_precision(state.mixed_precision)
    state.distributed_type = PartialState().distributed_type = DistributedType.FSDP
    trainer.is_fsdp_enabled = True


def forget_the_group() -> None:
    """Before the first round."""
    if dist.is_initialized():
        if dist.get_world_size() > 1:
            raise ConfigError(
                "rendezvous= cannot be used under torchrun, which has made a process group "
                "already; leave it out, or start the script with `asyncrdzv run --in-process`"
            )
        dist.destroy_process_group()
    AcceleratorState._reset_state(reset_partial_state=True)  # noqa: SLF001


@contextlib.contextmanager
def autocast_for_one_round(model: object) -> Iterator[None]:
    """Take Accelerate's wrapper off `forward` at the end. `unwrap_model` would take TRL's too."""
    names, attributes = ("forward", "_original_forward"), vars(model)
    before = {name: attributes[name] for name in names if name in attributes}
    try:
        yield
    finally:
        for name in names:
            attributes.pop(name, None)
        attributes.update(before)


def go_on_alone(args: TrainingArguments, rank: int, device: torch.device) -> None:
    """After the last round. The process keeps its GPU and its rank, so that only one saves."""
    with patch_environment(LOCAL_RANK=-1, WORLD_SIZE=1, ACCELERATE_TORCH_DEVICE=device):
        args.ddp_backend = None
        # `TrainingArguments` would go back to GPU 0 here, and start CUDA on it.
        AcceleratorState._reset_state(reset_partial_state=True)  # noqa: SLF001
        alone = PartialState(cpu=device.type == "cpu")
    vars(args).update(_setup_devices=device)
    args.distributed_state = state = copy.copy(alone)
    state.process_index = state.local_process_index = rank
