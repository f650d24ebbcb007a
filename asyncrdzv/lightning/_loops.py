"""The parts of Lightning's loops that are replaced. It has no public way to do what they do.

To Lightning, a step is one batch. So its counts of batches hold at any world size.
"""

# The private names here are all Lightning's.
# ruff: noqa: SLF001

from collections.abc import Callable
from typing import Any, Protocol

from lightning.pytorch import Trainer
from lightning.pytorch.loops.fit_loop import _FitLoop
from lightning.pytorch.loops.training_epoch_loop import _TrainingEpochLoop
from lightning.pytorch.trainer.connectors.checkpoint_connector import _CheckpointConnector
from lightning.pytorch.trainer.connectors.data_connector import _DataConnector, _DataLoaderSource
from lightning.pytorch.trainer.connectors.signal_connector import _SignalConnector
from lightning.pytorch.trainer.states import RunningStage, TrainerFn

from asyncrdzv.lightning._accumulation import Accumulation, Results
from asyncrdzv.lightning._batches import Batches
from asyncrdzv.lightning._refusals import check_callbacks
from asyncrdzv.lightning._validation import drop_repeats

Checkpoint = dict[str, Any]


class Hooks(Protocol):
    """What one call of Lightning's `fit` calls, in this order."""

    def choose_checkpoint(self, given: Checkpoint) -> Checkpoint:
        """Given the checkpoint in `ckpt_path`, or an empty one, return the one to load."""

    def before_optimizers_load(self) -> None: ...

    def after_load(self, checkpoint: Checkpoint) -> None:
        """With or without a checkpoint. The module has been wrapped, and has its optimizers."""

    def before_step(self) -> None:
        """All the work that follows the last step has been done."""


def install(
    trainer: Trainer,
    hooks: Hooks,
    recut: Callable[[Any], Batches],
    extra_entries: Callable[[], Checkpoint],
) -> None:
    """Give the trainer new loops, which have made no progress.

    Args:
        trainer: Before each call of Lightning's `fit`.
        hooks: For that call.
        recut: Makes the training data from the user's loader.
        extra_entries: Gives what to add to each checkpoint that has more than the weights.
    """
    old = trainer.fit_loop
    trainer.fit_loop = loop = _FitLoop(trainer, old.min_epochs, old.max_epochs)
    loop.epoch_loop = _EpochLoop(trainer, old.min_steps, old.max_steps, hooks.before_step)
    loop._data_source = _Source(recut)
    trainer._data_connector = _Data(trainer)
    trainer._checkpoint_connector = _Checkpoints(trainer, hooks, extra_entries)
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
        self._results = results = Results(training=True)
        self.val_loop._results = Results(training=False)
        self.automatic_optimization, self._before = Accumulation(trainer, results), before

    def advance(self, data_fetcher: Any) -> None:
        self._before()
        super().advance(data_fetcher)

    def _broadcast_sigterm_tensor(self) -> None:
        """It would hide a failed collective, and asyncrdzv listens for the signal."""


class _Source(_DataLoaderSource):
    def __init__(self, recut: Callable[[Any], Batches]) -> None:
        super().__init__(None, "train_dataloader")
        self._recut = recut

    def dataloader(self) -> Batches:
        return self._recut(super().dataloader())


class _Data(_DataConnector):
    def prepare_data(self) -> None:
        """The first call after the module's `configure_callbacks`."""
        if self.trainer.state.fn is TrainerFn.FITTING:
            check_callbacks(self.trainer)
        super().prepare_data()

    def _prepare_dataloader(self, dataloader: object, shuffle: bool, mode: RunningStage) -> object:
        prepared: Any = super()._prepare_dataloader(dataloader, shuffle, mode)
        if prepared is not dataloader and self.trainer.state.fn is TrainerFn.FITTING:
            drop_repeats(prepared)
        return prepared


class _Checkpoints(_CheckpointConnector):
    """Asks for the checkpoint once the process group is there, and only for the one `fit`."""

    def __init__(
        self, trainer: Trainer, hooks: Hooks, extra_entries: Callable[[], Checkpoint]
    ) -> None:
        super().__init__(trainer)
        old = trainer._checkpoint_connector
        if old._user_managed:
            self._ckpt_path, self._user_managed = old._ckpt_path, True
        self._hooks: Hooks | None = hooks
        self._extra_entries = extra_entries

    def _parse_ckpt_path(self, state_fn: TrainerFn, ckpt_path: Any, *args: Any, **kw: Any) -> Any:
        """Lightning would by itself take a checkpoint that an exception had left in mid-step."""
        if ckpt_path is None and state_fn is TrainerFn.FITTING:
            return None
        return super()._parse_ckpt_path(state_fn, ckpt_path, *args, **kw)

    def resume_start(self, *args: Any, **kwargs: Any) -> None:
        super().resume_start(*args, **kwargs)
        if self._hooks:
            self._loaded_checkpoint = self._hooks.choose_checkpoint(self._loaded_checkpoint)

    def restore_callbacks(self) -> None:
        """With DDP, the last call before the module is wrapped."""
        super().restore_callbacks()
        steps = self.trainer.fit_loop.epoch_loop.automatic_optimization
        assert isinstance(steps, Accumulation)
        steps.note_frozen_parameters()

    def restore_optimizers(self) -> None:
        if self._hooks:
            self._hooks.before_optimizers_load()
        super().restore_optimizers()

    def resume_end(self) -> None:
        hooks, self._hooks = self._hooks, None
        if hooks:
            hooks.after_load(self._loaded_checkpoint)
        super().resume_end()

    def dump_checkpoint(self, weights_only: bool | None = None) -> Checkpoint:
        checkpoint = super().dump_checkpoint(weights_only)
        return checkpoint if weights_only else checkpoint | self._extra_entries()


class _NoSignals(_SignalConnector):
    """Lightning's handler of SIGTERM makes a collective, at a moment that no other rank knows."""

    def register_signal_handlers(self) -> None:
        pass
