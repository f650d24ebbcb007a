"""`accelerator.gather` inside a loss, where TRL and others collect their metrics."""

import contextlib
from collections.abc import Callable, Iterator

import torch
from accelerate import Accelerator
from accelerate.utils import recursively_apply

from asyncrdzv._adapters.ranks import gather_rows


def of_uneven_batches(
    accelerator: Accelerator, counts: bool = True
) -> contextlib.AbstractContextManager[None]:
    """Let the ranks' tensors differ in rows. Unless this rank's batch `counts`, it gives none."""
    return _replaced(accelerator, lambda rows: torch.cat(gather_rows(rows if counts else rows[:0])))


def of_this_rank(accelerator: Accelerator) -> contextlib.AbstractContextManager[None]:
    return _replaced(accelerator, lambda rows: rows)


@contextlib.contextmanager
def _replaced(
    accelerator: Accelerator, gather: Callable[[torch.Tensor], torch.Tensor]
) -> Iterator[None]:
    if accelerator.num_processes > 1:
        accelerator.gather = lambda tree: recursively_apply(
            lambda tensor: gather(torch.atleast_1d(tensor)), tree, error_on_other_type=True
        )
    try:
        yield
    finally:
        vars(accelerator).pop("gather", None)
