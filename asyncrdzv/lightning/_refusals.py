"""What Lightning can do, but not through a regroup or a restart."""

# The private names here are all Lightning's.
# ruff: noqa: SLF001

import torch.distributed as dist
from fsspec.utils import get_protocol
from lightning.pytorch import LightningModule, Trainer, callbacks
from lightning.pytorch.strategies import DDPStrategy, ModelParallelStrategy, Strategy
from lightning.pytorch.utilities.signature_utils import is_param_in_hook_signature
from torch.distributed.optim import PostLocalSGDOptimizer, ZeroRedundancyOptimizer

from asyncrdzv import ConfigError
from asyncrdzv._adapters.refusals import check_sharded, refuse, refuse_with_rendezvous
from asyncrdzv._adapters.saving import looks_like_a_url
from asyncrdzv._adapters.trees import check_loadable

_CALLBACKS = {
    callbacks.GradientAccumulationScheduler: "global_batch_size fixes the accumulation",
    callbacks.BatchSizeFinder: "training would go on from the trial's checkpoint",
    callbacks.LearningRateFinder: "training would go on from the trial's checkpoint",
    callbacks.ModelPruning: "no run can get its masks back from a checkpoint",
    callbacks.SpikeDetection: "it watches each rank's own loss, and cannot load its own state",
    callbacks.StochasticWeightAveraging: "it changes the loop in ways that no checkpoint has",
}
_CALLBACKS_WITH_FSDP = {
    callbacks.BaseFinetuning: "it would freeze and compare parameters that are then replaced",
    callbacks.WeightAveraging: "it cannot average sharded weights",
}
_DDP_OPTIONS = {
    "delay_all_reduce_named_params": "it reduces in every micro-batch, and waits for none",
    "mixed_precision": "it cannot accumulate gradients; Trainer's precision= can",
}


def check_strategy(strategy: str | Strategy, in_process: bool) -> None:
    if isinstance(strategy, str):
        name = strategy
        works = strategy.lower().partition("_find_unused")[0] in ("auto", "ddp")
    else:
        name = type(strategy).__name__
        is_ddp = type(strategy) is DDPStrategy and strategy._start_method == "popen"
        works = is_ddp or type(strategy) is ModelParallelStrategy
    if not works:
        why = "its processes or its state would fit only one world size"
        refuse(f"strategy={name}", why, "use DDP, or FSDP2 with ModelParallelStrategy")
    if isinstance(strategy, DDPStrategy):
        _check_ddp_options(strategy, in_process)
    elif isinstance(strategy, ModelParallelStrategy) and in_process:
        refuse_with_rendezvous(name, "Lightning cannot shard a module anew")


def check_fit(trainer: Trainer, module: LightningModule) -> None:
    check_callbacks(trainer)
    if trainer.overfit_batches:  # type: ignore[attr-defined]
        refuse("overfit_batches", "the samples are dealt out for you")
    if not module.automatic_optimization:
        refuse("automatic_optimization=False", "the gradients are accumulated for you")
    if is_param_in_hook_signature(module.training_step, "dataloader_iter", explicit=True):
        refuse("training_step(dataloader_iter)", "the batches are dealt out for you")
    root = trainer.default_root_dir
    is_url = get_protocol(root) != "file"
    if not (is_url or root.startswith("file:")) and looks_like_a_url(root):
        raise ConfigError(
            "default_root_dir looks like a URL, but Lightning would make a local folder of it; "
            "give a URL as a str, like s3://bucket/folder"
        )
    if is_url and isinstance(trainer.strategy, ModelParallelStrategy):
        why = "Lightning writes shards only to a file system"
        refuse("ModelParallelStrategy and a URL as default_root_dir", why, "use a shared folder")


def check_callbacks(trainer: Trainer) -> None:
    is_sharded = isinstance(trainer.strategy, ModelParallelStrategy)
    for callback in trainer.callbacks:  # type: ignore[attr-defined]
        name = type(callback).__name__
        for kind, why in _CALLBACKS.items():
            if isinstance(callback, kind):
                refuse(kind.__name__, why)
        if not is_sharded:
            continue
        for kind, why in _CALLBACKS_WITH_FSDP.items():
            if isinstance(callback, kind):
                refuse(f"{name} and ModelParallelStrategy", why)
        saves = getattr(callback, "save_on_exception", False)
        if saves or isinstance(callback, callbacks.OnExceptionCheckpoint):
            refuse(f"a {name} that saves shards at an exception", "a rank may be gone by then")


def check_setup(trainer: Trainer, in_process: bool, weights_only: bool | None) -> None:
    """Once the module has been wrapped or sharded, and has its optimizers."""
    if isinstance(trainer.strategy, ModelParallelStrategy):
        check_sharded(trainer.lightning_module)
    for optimizer in trainer.optimizers:
        if isinstance(optimizer, PostLocalSGDOptimizer):
            refuse("PostLocalSGDOptimizer", "each rank would have weights of its own")
        if isinstance(optimizer, ZeroRedundancyOptimizer) and in_process:
            refuse_with_rendezvous("ZeroRedundancyOptimizer", "a dead rank's part would be lost")
    if weights_only is not False:
        for callback in trainer.callbacks:  # type: ignore[attr-defined]
            check_loadable(type(callback).__name__, callback.state_dict())


def _check_ddp_options(strategy: DDPStrategy, in_process: bool) -> None:
    options, state = strategy._ddp_kwargs, strategy._ddp_comm_state
    for name, why in _DDP_OPTIONS.items():
        if options.get(name) is not None:
            refuse(f"DDPStrategy({name}=...)", why)
    if not isinstance(state, dist.ProcessGroup | None):
        why = "each rank has a state of its own there, which no checkpoint has"
        refuse(f"ddp_comm_state={type(state).__name__}", why)
    mesh = options.get("device_mesh")
    for name, group in (
        ("ddp_comm_state", state),
        ("process_group", options.get("process_group")),
        ("device_mesh", mesh),
    ):
        if group is not None and in_process:
            refuse_with_rendezvous(f"DDPStrategy({name}=...)", "each round has a new group")
        if group is not None and group.size() != dist.get_world_size():
            refuse(f"DDPStrategy({name}=...) of some ranks", "all ranks share each global batch")
