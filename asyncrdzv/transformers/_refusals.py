"""The settings of `Trainer` that cannot work when the world size changes."""

import logging
import os
from collections.abc import Collection

from torch.utils.data import IterableDataset
from transformers import Trainer, TrainingArguments

from asyncrdzv import BlockingRendezvous
from asyncrdzv._adapters.refusals import refuse, refuse_with_rendezvous
from asyncrdzv._adapters.saving import looks_like_a_url
from asyncrdzv._adapters.streams import check_dataset
from asyncrdzv.transformers import _trl

log = logging.getLogger("asyncrdzv")

_SHARDS = "it shards the state, which then fits only one world size"


def check_arguments(args: TrainingArguments, in_process: bool) -> None:
    """Before `Trainer` acts on them."""
    if looks_like_a_url(str(args.output_dir)):
        why = "Trainer would make a local folder of that name"
        refuse("a URL as output_dir", why, "use a folder that all hosts share")
    accumulation = args.accelerator_config.gradient_accumulation_kwargs or {}  # type: ignore[union-attr]
    fsdp = args.fsdp_config if args.fsdp and isinstance(args.fsdp_config, dict) else {}
    strategy = args.train_sampling_strategy
    for name, is_set, why in (
        ("DeepSpeed", args.deepspeed or _is_on("ACCELERATE_USE_DEEPSPEED"), _SHARDS),
        ("FSDP on XLA", fsdp.get("xla"), _SHARDS),
        ("FSDP1", int(fsdp.get("version", 2)) == 1, _SHARDS),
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
    if in_process and (args.fsdp or _is_on("ACCELERATE_USE_FSDP")):
        refuse_with_rendezvous("FSDP", "Trainer cannot shard a model anew")


def check_class(kind: type[Trainer], ours: type[Trainer]) -> None:
    _trl.check_class(kind)
    for base in set(kind.__mro__) - set(ours.__mro__):
        for name in "get_train_dataloader", "_get_train_sampler":
            if name in vars(base):
                refuse(f"{base.__name__}.{name}", "the samples are dealt out for you")


def check_trainer(trainer: Trainer, rendezvous: BlockingRendezvous | None) -> None:
    """Once `Trainer` has been made, and again before it trains."""
    check_dataset(trainer.train_dataset)
    _trl.check_callbacks(trainer)
    if trainer.is_distributed_loading_by_transformers:
        refuse("distributed_config", "it shards the model for one world size")
    if trainer.is_fsdp_enabled:
        plugin = trainer.accelerator.state.fsdp_plugin
        if plugin.fsdp_version != 2:  # From the variables of `accelerate launch`
            refuse("FSDP1", _SHARDS, "use version 2")
        if "LOCAL" in str(plugin.state_dict_type):
            refuse("LOCAL_STATE_DICT", _SHARDS, "use another state_dict_type")
    sets = trainer.eval_dataset
    sets = sets.values() if isinstance(sets, dict) else [sets]
    is_paired = _trl.PAIRED & _trl.classes_of(type(trainer))
    is_alone = trainer.args.world_size == 1 and not _size_may_change(rendezvous)
    if is_paired and not is_alone and any(isinstance(each, IterableDataset) for each in sets):
        why = "Accelerate would cut its batches of pairs apart"
        refuse("an IterableDataset as eval_dataset", why, "use a dataset with indices")


def needs_fixed_size(trainer: Trainer, rendezvous: BlockingRendezvous | None) -> bool:
    """Whether the result is right only as long as the world size stays the same."""
    if not (loss := _trl.batch_dependent_loss(trainer)):
        return False
    why = "its loss depends on which samples share a micro-batch"
    if _size_may_change(rendezvous):
        remedy = "set per_device_train_batch_size=1, or a fixed number of nodes"
        refuse(f"{loss} in a job whose size may change", why, remedy)
    log.warning("with %s, the world size must stay the same, since %s", loss, why)
    return True


def check_precomputing(given: Collection[object]) -> None:
    """`given` has the constructor's arguments, in a job whose ranks are made by a launcher."""
    precomputes = any(getattr(each, "precompute_ref_log_probs", False) for each in given)
    is_in_memory = any(getattr(each, "cache_files", None) == [] for each in given)
    has_peers = int(os.environ.get("WORLD_SIZE", 1)) > 1 or _size_may_change(None)
    if precomputes and is_in_memory and has_peers:
        refuse(
            "precompute_ref_log_probs and a dataset in memory",
            "TRL would write a file that only one rank finds",
            "load the dataset from a folder that all hosts share",
        )


def _size_may_change(rendezvous: BlockingRendezvous | None) -> bool:
    """Whether the job has a range of sizes. An agent that does not tell is taken to have none."""
    agents = os.environ.get("ASYNCRDZV_AGENT_NNODES", "").split(":")
    return len(set(rendezvous.node_range if rendezvous else agents)) > 1


def _is_on(variable: str) -> bool:
    return os.environ.get(variable, "").lower() == "true"
