"""The settings of `Trainer` that cannot work when the world size changes."""

import os
from collections.abc import Sized
from typing import NoReturn

from torch.utils.data import IterableDataset
from transformers import Trainer, TrainingArguments

from asyncrdzv import ConfigError

_SHARDS = "it shards the state, which then fits only one world size"


def check_arguments(args: TrainingArguments) -> None:
    """Before `Trainer` acts on them."""
    accumulation = args.accelerator_config.gradient_accumulation_kwargs or {}  # type: ignore[union-attr]
    strategy = args.train_sampling_strategy
    for name, is_set, why in (
        ("DeepSpeed", args.deepspeed or _is_on("ACCELERATE_USE_DEEPSPEED"), _SHARDS),
        ("FSDP", args.fsdp or _is_on("ACCELERATE_USE_FSDP"), _SHARDS),
        ("parallelism_config", args.parallelism_config, _SHARDS),
        ("auto_find_batch_size", args.auto_find_batch_size, "the ranks could come to differ"),
        ("ignore_data_skip", args.ignore_data_skip, "samples would be seen twice"),
        ("save_only_model", args.save_only_model, "no run can go on from such a checkpoint"),
        (
            "enable_jit_checkpoint",
            args.enable_jit_checkpoint,
            "a checkpoint is saved at SIGTERM anyway",
        ),
        ("sync_each_batch", accumulation.get("sync_each_batch"), "ranks differ in micro-batches"),
        (
            f"train_sampling_strategy={strategy!r}",
            strategy not in ("random", "sequential"),
            "its batches depend on the world size",
        ),
    ):
        if is_set:
            refuse(name, why)


def check_trainer(trainer: Trainer, ours: type[Trainer]) -> None:
    if trainer.is_distributed_loading_by_transformers:
        refuse("distributed_config", "it shards the model for one world size")
    for kind in set(type(trainer).__mro__) - set(ours.__mro__):
        for name in "get_train_dataloader", "_get_train_sampler":
            if name in vars(kind):
                refuse(f"{kind.__name__}.{name}", "the samples are dealt out for you")


def check_dataset(dataset: object) -> None:
    if isinstance(dataset, IterableDataset) or not isinstance(dataset, Sized | None):
        refuse(
            f"a dataset without a length and indices, such as this {type(dataset).__name__}",
            "its samples cannot be dealt out anew after a regroup",
        )


def refuse(name: str, why: str) -> NoReturn:
    raise ConfigError(f"ElasticTrainer cannot work with {name}, since {why}; train without it")


def _is_on(variable: str) -> bool:
    return os.environ.get(variable, "").lower() == "true"
