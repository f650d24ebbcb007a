"""Hugging Face's `Trainer`, with steps that do not depend on the world size."""

import contextlib
import functools
import logging
import os
import tempfile
from collections.abc import Callable, Iterator, Mapping
from datetime import timedelta
from pathlib import Path
from typing import Any, SupportsFloat

import torch
from accelerate.optimizer import AcceleratedOptimizer
from transformers import Trainer, TrainerCallback, TrainerControl, TrainerState, TrainingArguments
from transformers.trainer_utils import TrainOutput

from asyncrdzv import BlockingMembership, BlockingRendezvous, ConfigError
from asyncrdzv._adapters.attaching import attach, new_state
from asyncrdzv._adapters.refusals import check_copy_weights, check_options, check_sharded, refuse
from asyncrdzv._adapters.stepping import keeping_steps
from asyncrdzv._adapters.streams import StreamLoader, StreamPlace, is_stream
from asyncrdzv._adapters.unchecked import Unchecked
from asyncrdzv.torch import ElasticLoader, ElasticState, run_elastic, save_before_restart
from asyncrdzv.transformers import (
    _checkpoints,
    _ddp,
    _devices,
    _evaluation,
    _plain_checkpoints,
    _progress,
    _refusals,
    _state_file,
    _streams,
)
from asyncrdzv.transformers._gradients import Gradients
from asyncrdzv.transformers._kept_state import KeptState
from asyncrdzv.transformers._saving import Saver
from asyncrdzv.transformers._steps import Steps
from asyncrdzv.transformers._trl import Metrics, reshard_reference

log = logging.getLogger("asyncrdzv")


class ElasticTrainer(Trainer):
    """A `transformers.Trainer` whose result does not depend on which ranks come and go.

    Args:
        *arguments: As for `Trainer`, or for the other base of your subclass. The
            `gradient_accumulation_steps` of `args` is set to fit each world size.
        global_batch_size: The samples in one step of all ranks together.
        rendezvous: With one, the ranks regroup inside their processes. Without, the launcher
            restarts them, and they go on from a checkpoint.
        count_items: If the loss is a mean over tokens and ignores `num_items_in_batch`: says how
            many a batch has. It gets the batch as the collator gives it.
        hang_timeout: With `rendezvous`, as for `run_elastic`.
        extra_state: Further objects with `state_dict` and `load_state_dict`, by name. They go into
            commits and checkpoints.
        check_replicas: Compare the ranks' parameters and optimizers: with `rendezvous` as
            `run_elastic` does, and otherwise at each checkpoint.
        copy_weights: With `rendezvous` and `False`, commits do not copy the model's parameters and
            the optimizer's state. Only the optimizer's step may then change them.
        **options: Like `arguments`.
    """

    def __init__(
        self,
        *arguments: Any,
        global_batch_size: int,
        rendezvous: BlockingRendezvous | None = None,
        count_items: Callable[[Any], SupportsFloat] | None = None,
        hang_timeout: float | timedelta | None = None,
        extra_state: Mapping[str, Any] | None = None,
        check_replicas: bool = True,
        copy_weights: bool = True,
        **options: Any,
    ) -> None:
        check_options(global_batch_size, extra_state, check_replicas)
        check_copy_weights(copy_weights, has_rendezvous=rendezvous is not None)
        self._copy_weights = copy_weights
        if hang_timeout is not None and rendezvous is None:
            raise ConfigError("hang_timeout needs rendezvous=; under a launcher, set ddp_timeout")
        self.global_batch_size, self._count_items = global_batch_size, count_items
        self._rendezvous, self._hang_timeout = rendezvous, hang_timeout
        self._extra_objects, self._check_replicas = extra_state, check_replicas
        _refusals.check_class(type(self), ElasticTrainer)
        if rendezvous is None:
            _refusals.check_precomputing([*arguments, *options.values()])
        _streams.check_data(arguments, options, global_batch_size)
        with _streams.prepared_by_trl(self, options):
            super().__init__(*arguments, **options)
        _refusals.check_trainer(self, rendezvous)
        # Not an override, since that of a subclass would then be given the fillers.
        vars(self)["training_step"] = functools.partial(self._weighted_step, self.training_step)
        self._needs_fixed_size = _refusals.needs_fixed_size(self, rendezvous)
        #: What follows is of one call of `Trainer.train`, which is a round or a launcher's attempt.
        self._elastic_state: ElasticState | None = None
        self._safe_point: Callable[[], None] = lambda: None
        self._checkpoint: str | None = None
        self._gradients: Gradients | None = None
        self._uncounted: list[Any] = []
        self._stopped_early = False
        #: The last step that a checkpoint is known to have, and that checkpoint
        self._saved_step = 0
        self._saved_folder: str | None = None
        self._saver = Saver(self, lambda: self._elastic_state)
        # Right after the default flow: before the user's callbacks, which see the restored state.
        hooks = _Hooks(self._begin, lambda: reshard_reference(self), lambda: len(self._loader))
        self.callback_handler.callbacks.insert(1, hooks)

    def train(
        self,
        resume_from_checkpoint: str | bool | None = None,
        trial: Any = None,
        ignore_keys_for_eval: list[str] | None = None,
    ) -> TrainOutput:
        """As `Trainer.train`, but it goes on from the newest whole checkpoint in `output_dir`.

        A path in `resume_from_checkpoint` is used as long as none of those is further.

        Raises:
            SystemExit: With code 143 after a SIGTERM, and with 0 in a spare that was never needed.
            StateMismatchError: A checkpoint has not given back what was saved, or the ranks differ.
        """
        _refusals.check_trainer(self, self._rendezvous)
        if trial is not None:
            refuse("hyperparameter_search", "each trial would go on from the one before")
        path = resume_from_checkpoint
        given = os.fspath(path) if path and path is not True else None
        self._place = StreamPlace(in_process=self._rendezvous is not None)
        if self._rendezvous is None:
            with save_before_restart(self._save_now) as self._safe_point:
                return self._train_from(self._choose(given), ignore_keys_for_eval)

        args = self.args
        backend = "gloo" if args.device.type == "cpu" else "cpu:gloo,cuda:nccl"
        _devices.forget_the_group()
        assert self.model is not None
        result = run_elastic(
            self._rendezvous,
            functools.partial(self._train_round, given=given, ignore_keys=ignore_keys_for_eval),
            new_state(
                self.model,
                "optimizer",
                step=None,
                progress=Unchecked(),
                data=None,
                modes=None,
                stream=self._place,
            ),
            timeout=args.ddp_timeout,
            backend=backend,
            hang_timeout=self._hang_timeout,
            check_replicas=self._check_replicas,
            copy_weights=self._copy_weights,
            on_stop=self._save_now,
            on_checkpoint=functools.partial(self._saver.on_request, self._save_now),
            assignable=(),
        )
        if result is None:  # The rest of the script would use a model that was never trained.
            raise SystemExit(0)
        _devices.go_on_alone(args, self._last_rank, self._last_device)
        self.create_accelerator_and_postprocess()
        return result

    def create_accelerator_and_postprocess(self) -> None:
        """`Trainer` calls this before it acts on its arguments, whichever subclass made them."""
        args = self.args
        _refusals.check_arguments(args, self._rendezvous is not None)
        args.average_tokens_across_devices = True
        if args.device.type == "cpu" and not args.use_cpu:
            args.use_cpu = True  # Or each rank would believe itself alone.
            _devices.look_up_again(args)
        super().create_accelerator_and_postprocess()
        if args.fsdp and args.device.type == "cpu" and not self.is_fsdp_enabled:
            _devices.shard_on_cpus(self)

    def create_scheduler(self, *args: Any, **kwargs: Any) -> Any:
        """First the optimizer gets back the groups that a callback has added during training."""
        saved = self._elastic_state.modes if self._elastic_state else None
        if self._checkpoint and self.is_in_train:
            saved = _state_file.read(Path(self._checkpoint))
        if saved:
            self._kept.prepare_load(saved)
        return super().create_scheduler(*args, **kwargs)

    def get_train_dataloader(self) -> Any:
        args = self.args
        self._loader: ElasticLoader | StreamLoader
        if is_stream(self.train_dataset):
            self._loader = StreamLoader(
                self.train_dataset,
                self.global_batch_size,
                max_steps=args.max_steps,
                micro_batch_size=args.train_batch_size,
                collate_fn=self._get_collator_with_removed_columns(self.data_collator, "training"),
                num_workers=args.dataloader_num_workers,
                count_items=self._count_items,
            )
        else:
            self._loader = ElasticLoader(
                super().get_train_dataloader(),
                self.global_batch_size,
                micro_batch_size=args.train_batch_size,
                shuffle=args.train_sampling_strategy == "random",
                seed=args.seed if args.data_seed is None else args.data_seed,
                drop_last=args.dataloader_drop_last,
                count_items=self._count_items,
            )
        args.gradient_accumulation_steps = self._loader.most_micro_batches
        return Steps(self._loader)

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        dataloader.skip(num_batches)
        return dataloader

    def get_total_train_batch_size(self, args: TrainingArguments) -> int:
        return self.global_batch_size

    def get_batch_samples(
        self, epoch_iterator: Iterator[Any], num_batches: int, device: torch.device
    ) -> tuple[list[Any], Any]:
        """The safe point, as the last step's log, evaluation and checkpoint are all behind it."""
        if self.state.global_step >= self.state.max_steps or self._stopped_early:
            self.control.should_training_stop = True  # `Trainer` would take a step first.
            return [], None
        self._safe_point()
        step = next(epoch_iterator)
        _, tokens = super().get_batch_samples((batch for batch, _ in step), len(step), device)
        assert self._gradients
        return self._gradients.plan(step, tokens, num_batches)

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        """Each batch's loss is its own mean, as in one process.

        Otherwise `Trainer` pools the ranks' tokens, and multiplies even a loss that ignores their
        count by the world size. Early stopping would then take an arrival for a setback.
        """
        self.args.average_tokens_across_devices = False
        try:
            output = super().evaluation_loop(*args, **kwargs)
        finally:
            self.args.average_tokens_across_devices = True
        if metrics := Metrics(self):
            metrics.pool_evaluated()
        return output

    def prediction_step(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        inherited = super().prediction_step

        def predict(batch: Any, loss_only: bool) -> tuple[Any, ...]:
            if loss_only:
                return inherited(model, batch, prediction_loss_only=True)
            return inherited(model, batch, *args, **kwargs)

        return _evaluation.step(predict, inputs, self.accelerator, Metrics(self))

    def _weighted_step(
        self, step: Callable[..., Any], model: Any, inputs: Any, num_items_in_batch: Any = None
    ) -> Any:
        if self._gradients:
            return self._gradients.run(step, model, inputs, num_items_in_batch)
        self.current_gradient_accumulation_steps = 1
        return step(model, inputs, num_items_in_batch)

    def _track_num_input_tokens(self, inputs: Any) -> None:
        """It is a collective. After a filler, that would come before the others' forward."""
        self._uncounted.append(inputs)
        while self._uncounted and self.accelerator.sync_gradients:
            super()._track_num_input_tokens(self._uncounted.pop())  # type: ignore[no-untyped-call]

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        step, state = self.state.global_step, self._elastic_state
        folder = Path(self._get_output_dir(None), f"checkpoint-{step}")
        inherited = functools.partial(super()._save_checkpoint, model, trial)

        def begin(place: Any) -> None:
            if self.args.should_save:
                _checkpoints.begin(folder, self._loader.settings, self._fixed_size)
                _streams.save_place(folder, place)

        def write() -> None:
            with self._kept.saving(self._check_replicas and self._rendezvous is None):
                self._saver.run(functools.partial(begin, self._place.dump()), str(folder))
                inherited()

        with state.busy() if state else contextlib.nullcontext():
            if self._saver.save(folder, write):
                self._saved_step, self._saved_folder = step, str(folder)
            else:
                self._saver.skip_on_save()

    def _save_rng_state(self, output_dir: str) -> None:
        """The last call before `Trainer` ends a checkpoint, and removes older ones."""
        self._saver.run(functools.partial(super()._save_rng_state, output_dir), output_dir)
        self._kept.complete(Path(output_dir), self._saver)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        # Otherwise the folder has only the progress of a commit.
        if self._checkpoint or not self._elastic_state:
            load = functools.partial(super()._load_from_checkpoint, resume_from_checkpoint, model)
            self._load_weights(Path(resume_from_checkpoint), load)

    def _load_best_model(self) -> None:
        self._load_weights(Path(self.state.best_model_checkpoint or ""), super()._load_best_model)

    def _load_weights(self, folder: Path, inherited: Callable[[], None]) -> None:
        is_overridden = super()._load_from_checkpoint.__func__ is not Trainer._load_from_checkpoint  # type: ignore[attr-defined]  # noqa: SLF001
        if self.is_fsdp_enabled or is_overridden:
            inherited()
        elif not (folder / _state_file.NAME).exists():
            _plain_checkpoints.load_weights(folder, self.model, inherited)
        self._kept.load_model(folder)

    @property
    def _fixed_size(self) -> int | None:
        return self.args.world_size if self._needs_fixed_size else None

    @property
    def _data_settings(self) -> dict[str, int]:
        """What must stay the same in every round, also after a resize."""
        size = {"world_size": self._fixed_size} if self._fixed_size else {}
        return {**self._loader.settings, **size}

    @functools.cached_property
    def _kept(self) -> KeptState:
        return KeptState(self, self._extra_objects)

    def _choose(self, given: str | None) -> str | None:
        self._checkpoint = _checkpoints.choose(self._get_output_dir(None), given)
        if self._checkpoint and self.is_world_process_zero():
            log.warning("going on from %s; for a new run, use another output_dir", self._checkpoint)
        return self._checkpoint

    def _train_from(self, folder: str | None, ignore_keys: list[str] | None) -> TrainOutput:
        self._stopped_early = bool(folder and _progress.was_stopped_early(folder))
        self._uncounted, self.current_flos = [], 0
        Metrics(self).clear()
        self._kept  # noqa: B018  (it notes the weights before DDP replaces them with rank 0's)
        # An evaluation leaves this mark, with which Accelerate would not wrap the model in DDP.
        vars(self.model).pop("_is_accelerate_prepared", None)
        try:
            return super().train(folder, ignore_keys_for_eval=ignore_keys)
        finally:
            self._gradients = None

    def _train_round(
        self,
        membership: BlockingMembership,
        state: ElasticState,
        given: str | None,
        ignore_keys: list[str] | None,
    ) -> TrainOutput:
        _devices.look_up_again(self.args)
        self.create_accelerator_and_postprocess()
        self._last_rank, self._last_device = membership.rank, self.args.device
        progress = _progress.Progress()

        def commit() -> None:
            # To commit a step again would pass for progress, and hide a loop of failures.
            if state.step != self.state.global_step:
                state.step, state.data = self.state.global_step, self._data_settings
                state.modes = self._kept.describe_modes()
                callbacks = self.callback_handler.callbacks
                state.progress.value = progress.snapshot(self.state, callbacks)
                state.stepped = False
                state.commit()

        self._elastic_state, self._safe_point, self._checkpoint = state, commit, None
        self._until_the_round_ends = contextlib.ExitStack()
        with self._until_the_round_ends as stack:
            stack.callback(self._end_round)
            stack.enter_context(_devices.autocast_for_one_round(self.model))
            if state.progress.value is None:
                return self._train_from(self._choose(given), ignore_keys)
            self.args.eval_on_start = False
            self._kept.freeze_only(self._kept.initially_frozen)  # As in a newcomer
            _ddp.skip_first_broadcast(self)
            folder = stack.enter_context(tempfile.TemporaryDirectory())
            _progress.write(state.progress.value, folder)
            return self._train_from(folder, ignore_keys)

    def _begin(self) -> None:
        """`Trainer` has made the optimizer and the scheduler, and loaded any checkpoint."""
        state = self._elastic_state
        _progress.restore_callbacks(self.state, self.callback_handler.callbacks)
        self._gradients = Gradients(self, counts_items=self._count_items is not None)
        if self._checkpoint:
            _checkpoints.check_data(Path(self._checkpoint), self._loader.settings, self._fixed_size)
            self._kept.load(Path(self._checkpoint))
            self._place.load(_streams.read_place(Path(self._checkpoint)))
        if self.is_fsdp_enabled:
            check_sharded(self._kept.objects["model"])
        self._saved_step = self.state.global_step if self._checkpoint else 0
        self._saved_folder = self._checkpoint
        self._saver.note_best()
        self._place.follow(self._loader)
        if state is None:
            return
        if state.data not in (None, settings := self._data_settings):
            raise ConfigError(
                f"the job trains with the data settings {state.data}, and this node has "
                f"{settings}; use the same dataset, global_batch_size and seed on every node"
                + (", and keep the world size" if self._fixed_size else "")
            )
        attach(state, **self._kept.objects)
        steps = keeping_steps(state, state.optimizer, copy_weights=self._copy_weights)
        self._until_the_round_ends.enter_context(steps)
        if state.modes:
            self._kept.freeze_only(state.modes["frozen"])

    def _end_round(self) -> None:
        """Take off all that belongs to this round's process group and accelerator."""
        self._elastic_state = None
        assert self.model is not None
        self.model_wrapped = self.model
        if isinstance(self.optimizer, AcceleratedOptimizer):
            self.optimizer = self.optimizer.optimizer
        vars(self).pop("_eval_dataloaders", None)
        if hook := getattr(self, "neftune_hook_handle", None):
            hook.remove()

    def _save_now(self) -> str | None:
        """Save the present step, unless a checkpoint has it, and return where it is."""
        if self.state.global_step > self._saved_step:
            self._save_checkpoint(self.model_wrapped, None)
            self.callback_handler.on_save(self.args, self.state, self.control)
        return self._saved_folder


class _Hooks(TrainerCallback):
    """What `ElasticTrainer` needs of the loop, and `Trainer` has no public method for."""

    def __init__(
        self,
        begin: Callable[[], None],
        end_step: Callable[[], None],
        steps_per_epoch: Callable[[], int],
    ) -> None:
        self._begin, self._end_step, self._steps_per_epoch = begin, end_step, steps_per_epoch
        self._save_is_put_off = False

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self._save_is_put_off = False
        self._begin()

    def on_step_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        self._end_step()
        # To go on from a checkpoint of an epoch's last step skips the work at that epoch's end.
        if control.should_save and state.global_step % self._steps_per_epoch() == 0:
            self._save_is_put_off, control.should_save = True, False

    def on_epoch_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        control.should_save |= self._save_is_put_off
        self._save_is_put_off = False
