"""The parts of Lightning's loops that are replaced. It has no public way to do what they do.

To Lightning, a step is one batch. So its counts of batches hold at any world size.
"""

# The private names here are all Lightning's.
# ruff: noqa: SLF001

import dataclasses
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.loops.fit_loop import _FitLoop
from lightning.pytorch.loops.optimization.automatic import (
    Closure,
    ClosureResult,
    _AutomaticOptimization,
)
from lightning.pytorch.loops.training_epoch_loop import _TrainingEpochLoop
from lightning.pytorch.loops.utilities import _block_parallel_sync_behavior
from lightning.pytorch.trainer.connectors.checkpoint_connector import _CheckpointConnector
from lightning.pytorch.trainer.connectors.data_connector import _DataConnector, _DataLoaderSource
from lightning.pytorch.trainer.connectors.logger_connector.result import _ResultCollection
from lightning.pytorch.trainer.connectors.signal_connector import _SignalConnector
from lightning.pytorch.trainer.states import RunningStage, TrainerFn

from asyncrdzv.lightning._batches import Batches
from asyncrdzv.lightning._validation import drop_repeats

Checkpoint = dict[str, Any]


def install(
    trainer: Trainer,
    *,
    recut: Callable[[Any], Batches],
    resume: Callable[[Checkpoint], Checkpoint],
    before_step: Callable[[], None],
) -> None:
    """Give the trainer new loops, which have made no progress.

    Args:
        trainer: Before each call of Lightning's `fit`.
        recut: Makes the training data from the user's loader.
        resume: Given the checkpoint in `ckpt_path`, or an empty one, returns the one to load.
        before_step: Called once all the work that follows the last step has been done.
    """
    old = trainer.fit_loop
    trainer.fit_loop = loop = _FitLoop(trainer, old.min_epochs, old.max_epochs)
    loop.epoch_loop = _EpochLoop(trainer, old.min_steps, old.max_steps, before_step)
    loop._data_source = _Source(recut)
    trainer._data_connector = _Data(trainer)
    trainer._checkpoint_connector = _Checkpoints(trainer, resume)
    trainer._signal_connector = _NoSignals(trainer)


def dump_checkpoint(trainer: Trainer) -> Checkpoint:
    return trainer._checkpoint_connector.dump_checkpoint(weights_only=False)


def go_on_as_usual(trainer: Trainer) -> None:
    """A loop that is restarting guesses what work is left, and skips a plateau scheduler's step."""
    trainer.fit_loop.on_iteration_done()
    trainer.fit_loop.epoch_loop.on_iteration_done()


class _EpochLoop(_TrainingEpochLoop):
    def __init__(
        self, trainer: Trainer, min_steps: int | None, max_steps: int, before: Callable[[], None]
    ) -> None:
        super().__init__(trainer, min_steps, max_steps)
        self._results = results = _Results(training=True)
        self.val_loop._results = _Results(training=False)
        self.automatic_optimization, self._before = _Accumulation(trainer, results), before

    def advance(self, data_fetcher: Any) -> None:
        self._before()
        super().advance(data_fetcher)

    def _broadcast_sigterm_tensor(self) -> None:
        """It would hide a failed collective, and asyncrdzv listens for the signal."""


class _Results(_ResultCollection):
    """With `sync_dist`, each `self.log` is a collective, and ranks can differ in micro-batches."""

    #: Only the last micro-batch's value is logged for the step.
    is_last_micro_batch = True

    def update_metrics(self, key: str, value: Any, batch_size: int) -> None:
        sync = self[key].meta.sync
        wanted, sync.should = sync.should, sync.should and self.is_last_micro_batch
        # The ranks' counts of samples can differ, and Lightning would round their mean down.
        super().update_metrics(key, value, float(batch_size))
        sync.should = wanted


class _Accumulation(_AutomaticOptimization):
    """Runs all of a step's micro-batches inside the optimizer's closure."""

    def __init__(self, trainer: Trainer, logged: _Results) -> None:
        super().__init__(trainer)
        self._logged = logged

    def _make_closure(
        self, kwargs: OrderedDict[str, Any], optimizer: Any, batch_idx: int
    ) -> Closure:
        trainer = self.trainer
        step = trainer.train_dataloader.step  # type: ignore[union-attr]
        zero_grad = self._make_zero_grad_fn(batch_idx, optimizer)
        backward = self._make_backward_fn(optimizer)

        def whole_step() -> ClosureResult:
            assert zero_grad
            assert backward
            results = []
            for number, (batch, weight) in enumerate(step):
                own = kwargs | {"batch": self._transfer(batch)} if number else kwargs
                self._logged.is_last_micro_batch = is_last = number == len(step) - 1
                with _block_parallel_sync_behavior(trainer.strategy, not is_last):
                    results.append(result := self._training_step(own))
                    if number == 0:
                        zero_grad()
                    if result.closure_loss is not None:
                        backward(result.closure_loss * weight)
            losses = [
                (result.loss, weight)
                for result, (_, weight) in zip(results, step, strict=True)
                if result.loss is not None
            ]
            if len(losses) < 2:
                return results[0]
            mean = sum(loss * weight for loss, weight in losses) / sum(w for _, w in losses)
            return dataclasses.replace(results[0], closure_loss=mean)  # type: ignore[arg-type]

        return Closure(whole_step)

    def _transfer(self, batch: Any) -> Any:
        """What the epoch's loop has done for the first micro-batch."""
        trainer = self.trainer
        batch = trainer.precision_plugin.convert_input(batch)
        batch = trainer.lightning_module._on_before_batch_transfer(batch, dataloader_idx=0)
        batch = trainer.strategy.batch_to_device(batch, dataloader_idx=0)
        self._logged.batch, self._logged.batch_size = batch, None  # `self.log` weighs by its size.
        return batch


class _Source(_DataLoaderSource):
    def __init__(self, recut: Callable[[Any], Batches]) -> None:
        super().__init__(None, "train_dataloader")
        self._recut = recut

    def dataloader(self) -> Batches:
        return self._recut(super().dataloader())


class _Data(_DataConnector):
    def _prepare_dataloader(self, dataloader: object, shuffle: bool, mode: RunningStage) -> object:
        prepared: Any = super()._prepare_dataloader(dataloader, shuffle, mode)
        if prepared is not dataloader and self.trainer.state.fn is TrainerFn.FITTING:
            drop_repeats(prepared)
        return prepared


class _Checkpoints(_CheckpointConnector):
    """Asks for the checkpoint once the process group is there, and only for the one `fit`."""

    def __init__(self, trainer: Trainer, resume: Callable[[Checkpoint], Checkpoint]) -> None:
        super().__init__(trainer)
        old = trainer._checkpoint_connector
        if old._user_managed:
            self._ckpt_path, self._user_managed = old._ckpt_path, True
        self._resume: Callable[[Checkpoint], Checkpoint] | None = resume

    def resume_start(self, *args: Any, **kwargs: Any) -> None:
        super().resume_start(*args, **kwargs)
        if resume := self._resume:
            self._resume, self._loaded_checkpoint = None, resume(self._loaded_checkpoint)


class _NoSignals(_SignalConnector):
    """Lightning's handler of SIGTERM makes a collective, at a moment that no other rank knows."""

    def register_signal_handlers(self) -> None:
        pass
