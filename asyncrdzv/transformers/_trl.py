"""What TRL's trainers need beyond `Trainer`. It imports no TRL, and knows its classes by name."""

from collections.abc import Mapping
from typing import Any

from torch.distributed.fsdp import FSDPModule
from transformers import Trainer

from asyncrdzv._adapters.ranks import gather
from asyncrdzv._adapters.refusals import refuse

#: Their batches have all chosen rows, and then all rejected ones.
PAIRED = {"DPOTrainer", "RewardTrainer"}
#: Their losses have a mean over the tokens of a micro-batch.
_BATCH_DEPENDENT = {"CPOTrainer", "ORPOTrainer"}
_BATCH_DEPENDENT_DPO_LOSSES = {"aot", "aot_unpaired", "sft"}
_SUPPORTED = {"SFTTrainer", *PAIRED, *_BATCH_DEPENDENT}


def classes_of(kind: type) -> set[str]:
    """The names of TRL's public classes among the bases of `kind`."""
    ours = (each for each in kind.__mro__ if each.__module__.startswith("trl."))
    return {each.__name__ for each in ours if not each.__name__.startswith("_")}


def check_class(kind: type) -> None:
    for name in sorted(classes_of(kind) - _SUPPORTED):
        refuse(
            f"TRL's {name}",
            "its samples, its loss or its state would change at a regroup",
            "use SFTTrainer, DPOTrainer or RewardTrainer",
        )


def check_callbacks(trainer: Trainer) -> None:
    if any("BEMACallback" in classes_of(type(each)) for each in trainer.callback_handler.callbacks):
        refuse("TRL's BEMACallback", "it starts its average anew after each regroup or restart")


def batch_dependent_loss(trainer: Trainer) -> str | None:
    """The name of the loss, if it depends on which samples share a micro-batch."""
    names = classes_of(type(trainer))
    found = names & _BATCH_DEPENDENT
    if "DPOTrainer" in names:
        losses = _BATCH_DEPENDENT_DPO_LOSSES.intersection(trainer.args.loss_type)  # type: ignore[attr-defined]
        found |= {f"loss_type={loss!r}" for loss in losses}
    return min(found) if found and trainer.args.train_batch_size > 1 else None


def reshard_reference(trainer: Trainer) -> None:
    """Call it at a step's end, before `sync_ref_model` acts, which fails on gathered weights.

    FSDP2 leaves some gathered until the backward pass, which a reference model never has.
    """
    args: Any = trainer.args
    reference = getattr(trainer, "ref_model", None)
    if not (isinstance(reference, FSDPModule) and getattr(args, "sync_ref_model", False)):
        return
    if trainer.state.global_step % args.ref_model_sync_steps == 0:
        for module in reference.modules():  # type: ignore[attr-defined]
            if isinstance(module, FSDPModule):
                module.reshard()


class Metrics:
    """The lists, with a value for each batch, whose means a trainer of TRL logs."""

    def __init__(self, trainer: Trainer) -> None:
        self._attributes = vars(trainer) if classes_of(type(trainer)) else {}
        self._lists: dict[str, dict[str, list[float]]] = self._attributes.get("_metrics", {})

    def __bool__(self) -> bool:
        return bool(self._lists)

    def clear(self) -> None:
        for lists in self._lists.values():
            lists.clear()

    def forget_last_evaluated(self) -> None:
        for values in self._lists.get("eval", {}).values():
            del values[-1:]

    def pool_evaluated(self) -> None:
        """Give every rank the mean over all ranks' batches. This is a collective."""
        own = self._lists["eval"]
        ranks = gather({name: [sum(values), len(values)] for name, values in own.items()})
        for name in own:
            total, count = map(sum, zip(*(each.get(name, (0, 0)) for each in ranks), strict=True))
            own[name] = [total / max(count, 1)]

    def state_dict(self) -> dict[str, int]:
        return {"tokens": self._attributes["_total_train_tokens"]}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        self._attributes["_total_train_tokens"] = state_dict["tokens"]
