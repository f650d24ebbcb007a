"""The one option of DDP that Accelerate does not pass on."""

import dataclasses

from accelerate.utils import DistributedDataParallelKwargs
from transformers import Trainer

from asyncrdzv._adapters.attaching import has_all_parameters


@dataclasses.dataclass
class _Options(DistributedDataParallelKwargs):  # type: ignore[misc]
    init_sync: bool = True


def skip_first_broadcast(trainer: Trainer) -> None:
    """Have DDP leave each rank its weights, if all of them are about to be a commit's."""
    assert trainer.model is not None
    if has_all_parameters(trainer.model):
        given = trainer.accelerator.ddp_handler
        trainer.accelerator.ddp_handler = _Options(**vars(given) if given else {}, init_sync=False)
