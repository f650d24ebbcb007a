"""Adds up a step's micro-batches to the gradient of the global batch, at any world size."""

import copy
import enum
import logging
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from accelerate.utils import send_to_device
from attrs import frozen
from torch.nn.parallel import DistributedDataParallel
from transformers import Trainer

from asyncrdzv._adapters.modes import frozen_names
from asyncrdzv._adapters.ranks import gather
from asyncrdzv.transformers import _gathers
from asyncrdzv.transformers._trl import Metrics

log = logging.getLogger("asyncrdzv")

#: Times the count of tokens, this leaves nothing of a term that is divided by it.
_HUGE = 2.0**50


class _Loss(enum.Enum):
    #: A mean over the micro-batch, which ignores `num_items_in_batch`
    MEAN = enum.auto()
    #: The micro-batch's share of the step's loss
    SHARE = enum.auto()
    #: Such a share plus a mean, as when a mixture of experts adds its router's loss
    SHARE_AND_MEAN = enum.auto()


@frozen
class _Pass:
    """One forward and backward pass."""

    weight: float
    #: A micro-batch that this rank runs a second time, only to take part in the collectives
    repeat: Any = None


class Gradients:
    """The steps of one call of `Trainer.train`. Make it once the model has been wrapped."""

    def __init__(self, trainer: Trainer, counts_items: bool) -> None:
        self._trainer, self._model = trainer, trainer.accelerator.unwrap_model(trainer.model)
        wrappers = trainer.model_wrapped.modules()
        self._ddp = next((m for m in wrappers if isinstance(m, DistributedDataParallel)), None)
        self._frozen = frozen_names(self._model)
        self._loss = _Loss.MEAN if counts_items else None
        #: For each batch that `Trainer` has been given. With `None`, it is a filler.
        self._passes: Iterator[_Pass | None] = iter(())
        self._is_new_step = False
        # Only with micro-batches of one sample can a rank have fewer than another.
        self._repeats = trainer.args.train_batch_size == 1 and self._may_make_collectives()

    def plan(self, step: list[tuple[Any, float]], tokens: Any, length: int) -> tuple[Any, Any]:
        """The batches and the count of tokens for `Trainer`, which expects `length` batches."""
        batches = [batch for batch, _ in step]
        self._loss = self._loss or self._classify_loss(tokens, batches[0])
        passes = [_Pass(weight) for _, weight in step]
        if self._repeats and max(gather(len(step))) > len(step):
            passes.insert(0, _Pass(0, copy.copy(batches[0])))
        self._passes, self._is_new_step = iter([None] * (length - len(passes)) + passes), True
        filler = {getattr(self._model, "main_input_name", "input_ids"): torch.zeros(0)}
        batches[:0] = [filler] * (length - len(batches))
        return batches, None if self._loss is _Loss.MEAN else tokens

    def run(self, training_step: Callable[..., Any], model: Any, inputs: Any, tokens: Any) -> Any:
        """Call `training_step` for the next of the planned batches."""
        trainer = self._trainer
        if self._is_new_step:
            self._is_new_step = False
            self._follow_frozen_parameters()
        if (this := next(self._passes, _Pass(1))) is None:
            return torch.zeros((), device=trainer.args.device)
        if self._ddp and self._ddp.static_graph:  # It cannot begin under `no_sync`.
            self._ddp.require_backward_grad_sync = True
        scaled = trainer.loss_is_scaled_for_ga
        # `Trainer` divides a loss that is not scaled by this count, and TRL its router's loss.
        trainer.current_gradient_accumulation_steps = 1 / this.weight if this.weight else math.inf  # type: ignore[assignment]
        trainer.loss_is_scaled_for_ga = self._loss is _Loss.SHARE and this.weight > 0
        if self._loss is _Loss.SHARE_AND_MEAN and this.weight:
            # This count makes the share a mean too, so that the weight suits both terms.
            tokens = tokens * this.weight / trainer.args.world_size
            trainer.args.average_tokens_across_devices = False
        try:
            with _gathers.of_uneven_batches(trainer.accelerator, counts=this.repeat is None):
                return training_step(model, inputs if this.repeat is None else this.repeat, tokens)
        finally:
            trainer.loss_is_scaled_for_ga = scaled
            trainer.args.average_tokens_across_devices = True

    def _may_make_collectives(self) -> bool:
        """Whether a pass that does not reduce the gradients may still need the other ranks."""
        trainer = self._trainer
        return bool(
            trainer.is_fsdp_enabled
            or trainer.args.ddp_static_graph
            or trainer.compute_loss_func
            or type(trainer).compute_loss is not Trainer.compute_loss
            or type(trainer).training_step is not Trainer.training_step
            or any(isinstance(each, torch.nn.SyncBatchNorm) for each in self._model.modules())
        )

    def _follow_frozen_parameters(self) -> None:
        """DDP averages the gradients of the parameters that were trainable when it was made."""
        if (ddp := self._ddp) and (frozen := frozen_names(self._model)) != self._frozen:
            self._frozen, syncs = frozen, ddp.require_backward_grad_sync
            options = self._trainer.accelerator.ddp_handler.to_kwargs()
            # In place, since `Trainer`'s loop holds this wrapper in a local variable.
            DistributedDataParallel.__init__(ddp, ddp.module, ddp.device_ids, **options)
            ddp.require_backward_grad_sync = syncs

    def _classify_loss(self, tokens: Any, batch: Any) -> _Loss:
        scaled = self._trainer.loss_is_scaled_for_ga
        if scaled is not None:
            loss = _Loss.SHARE if scaled else _Loss.MEAN
        else:
            loss = _Loss.MEAN if tokens is None else self._probe_loss(tokens, batch)
        labels = batch.get("labels")
        has_tokens = isinstance(labels, torch.Tensor) and labels.dim() > 1
        if loss is _Loss.MEAN and has_tokens and not labels.is_floating_point():
            log.warning(
                "the loss ignores num_items_in_batch; if it is a mean over tokens, give "
                "ElasticTrainer a count_items, or the result depends on the world size"
            )
        return loss

    def _probe_loss(self, tokens: Any, batch: Any) -> _Loss:
        """Compute the loss with two counts of tokens.

        `Trainer` takes the loss of any model that accepts keywords for a share. Many ignore the
        count, as classifiers do, and their gradient would grow with the number of micro-batches.
        """
        trainer, model = self._trainer, self._trainer.model
        assert model is not None
        model.eval()
        trainer.current_gradient_accumulation_steps = math.inf  # type: ignore[assignment]
        with torch.no_grad(), _gathers.of_uneven_batches(trainer.accelerator):
            inputs = send_to_device(batch, trainer.args.device)
            losses = [
                trainer.compute_loss(model, dict(inputs), num_items_in_batch=count).sum()  # type: ignore[union-attr]
                for count in (tokens, tokens * _HUGE)
            ]
        Metrics(trainer).clear()
        whole, rest = trainer.accelerator.gather(torch.stack(losses).unsqueeze(0)).float().T
        if whole.any() and torch.allclose(whole, rest, rtol=0.01, atol=0):
            return _Loss.MEAN
        return _Loss.SHARE_AND_MEAN if (rest.abs() > 1e-10 * whole.abs()).any() else _Loss.SHARE
