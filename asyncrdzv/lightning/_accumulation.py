"""Runs all of a step's micro-batches inside the optimizer's closure."""

# The private names here are all Lightning's.
# ruff: noqa: SLF001

import copy
import dataclasses
import functools
import gc
from collections import OrderedDict
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.loops.optimization.automatic import (
    Closure,
    ClosureResult,
    _AutomaticOptimization,
)
from lightning.pytorch.loops.utilities import _block_parallel_sync_behavior
from lightning.pytorch.strategies import DDPStrategy, ModelParallelStrategy
from lightning.pytorch.trainer.connectors.logger_connector.result import _ResultCollection
from torch.nn import SyncBatchNorm
from torch.optim import LBFGS

from asyncrdzv._adapters.modes import frozen_names
from asyncrdzv._adapters.ranks import gather


class Results(_ResultCollection):
    """With `sync_dist`, each `self.log` is a collective, and ranks can differ in micro-batches."""

    #: Only the last micro-batch's value is logged for the step.
    is_last_micro_batch = True
    is_repeat = False

    def update_metrics(self, key: str, value: Any, batch_size: int) -> None:
        if self.is_repeat:
            return
        sync = self[key].meta.sync
        wanted, sync.should = sync.should, sync.should and self.is_last_micro_batch
        # The ranks' counts of samples can differ, and Lightning would round their mean down.
        super().update_metrics(key, value, float(batch_size))
        sync.should = wanted


class Accumulation(_AutomaticOptimization):
    def __init__(self, trainer: Trainer, logged: Results) -> None:
        super().__init__(trainer)
        self._logged = logged
        self._frozen: list[str] = []

    def note_frozen_parameters(self) -> None:
        """Just before Lightning wraps the module."""
        self._frozen = frozen_names(self.trainer.lightning_module)

    def _make_closure(
        self, kwargs: OrderedDict[str, Any], optimizer: Any, batch_idx: int
    ) -> Closure:
        trainer = self.trainer
        batches: Any = trainer.train_dataloader
        zero_grad = self._make_zero_grad_fn(batch_idx, optimizer)
        backward = self._make_backward_fn(optimizer)
        self._follow_frozen_parameters()
        step = batches.step
        # Only with micro-batches of one sample can a rank have fewer than another.
        may_differ = batches.batch_size == 1 and self._each_pass_is_a_collective
        repeats = may_differ and max(gather(len(step))) > len(step)

        def run(own: OrderedDict[str, Any], weight: float, number: int) -> ClosureResult:
            assert zero_grad
            assert backward
            self._logged.is_last_micro_batch = is_last = number == len(step) + repeats - 1
            self._logged.is_repeat = repeats and number == 0
            # A static graph cannot begin under `no_sync`.
            with _block_parallel_sync_behavior(trainer.strategy, not (is_last or self._is_static)):
                result = self._training_step(own)
                if number == 0:
                    zero_grad()
                if result.closure_loss is not None:
                    backward(result.closure_loss * weight)
            return result

        def whole_step() -> ClosureResult:
            if repeats:  # The first micro-batch with no weight, to take part in the collectives
                run(OrderedDict((key, copy.copy(each)) for key, each in kwargs.items()), 0, 0)
            results = []
            for number, (batch, weight) in enumerate(step):
                own = kwargs | {"batch": self._transfer(batch)} if number else kwargs
                results.append(run(own, weight, number + repeats))
            losses = [
                (result.loss, weight)
                for result, (_, weight) in zip(results, step, strict=True)
                if result.loss is not None
            ]
            if losses and isinstance(optimizer, LBFGS):
                # It decides by the loss, which must then be the global batch's, as the gradient is.
                whole = trainer.strategy.reduce(sum(loss * weight for loss, weight in losses))
                return dataclasses.replace(results[0], closure_loss=whole)
            if len(losses) < 2:
                return results[0]
            mean = sum(loss * weight for loss, weight in losses) / sum(w for _, w in losses)
            return dataclasses.replace(results[0], closure_loss=mean)  # type: ignore[arg-type]

        return Closure(whole_step)

    @property
    def _is_static(self) -> bool:
        strategy = self.trainer.strategy
        return isinstance(strategy, DDPStrategy) and bool(strategy._ddp_kwargs.get("static_graph"))

    @functools.cached_property
    def _each_pass_is_a_collective(self) -> bool:
        trainer = self.trainer
        return (
            self._is_static
            or isinstance(trainer.strategy, ModelParallelStrategy)
            or any(isinstance(each, SyncBatchNorm) for each in trainer.lightning_module.modules())
        )

    def _follow_frozen_parameters(self) -> None:
        """DDP averages the gradients of the parameters that were trainable when it was made."""
        strategy, module = self.trainer.strategy, self.trainer.lightning_module
        if isinstance(strategy, DDPStrategy) and (frozen := frozen_names(module)) != self._frozen:
            self._frozen, strategy.model = frozen, module
            gc.collect()  # The old wrapper's hooks go with it.
            strategy.configure_ddp()

    def _transfer(self, batch: Any) -> Any:
        """What the epoch's loop has done for the first micro-batch."""
        trainer = self.trainer
        batch = trainer.precision_plugin.convert_input(batch)
        batch = trainer.lightning_module._on_before_batch_transfer(batch, dataloader_idx=0)
        batch = trainer.strategy.batch_to_device(batch, dataloader_idx=0)
        self._logged.batch, self._logged.batch_size = batch, None  # `self.log` weighs by its size.
        return batch
