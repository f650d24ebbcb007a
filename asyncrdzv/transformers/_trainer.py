"""Hugging Face's `Trainer`, with steps that do not depend on the world size."""

import contextlib
import functools
import logging
import math
import os
import tempfile
from collections.abc import Callable, Iterator
from datetime import timedelta
from pathlib import Path
from typing import Any, SupportsFloat

import torch
from accelerate.optimizer import AcceleratedOptimizer
from transformers import Trainer, TrainerCallback, TrainerControl, TrainerState, TrainingArguments
from transformers.trainer_utils import TrainOutput

from asyncrdzv import BlockingMembership, BlockingRendezvous, ConfigError
from asyncrdzv.torch import ElasticLoader, ElasticState, run_elastic, save_before_restart
from asyncrdzv.transformers import _checkpoints, _devices, _evaluation, _progress
from asyncrdzv.transformers._refusals import check_arguments, check_dataset, check_trainer, refuse
from asyncrdzv.transformers._steps import Steps

log = logging.getLogger("asyncrdzv")


class ElasticTrainer(Trainer):
    """A `transformers.Trainer` whose result does not depend on which ranks come and go.

    Args:
        model: As for `Trainer`.
        args: As for `Trainer`. Its `gradient_accumulation_steps` is set to fit each world size.
        *more: As for `Trainer`.
        global_batch_size: The samples in one step of all ranks together.
        rendezvous: With one, the ranks regroup inside their processes. Without, the launcher
            restarts them, and they go on from a checkpoint.
        count_items: If the loss is a mean over tokens and ignores `num_items_in_batch`: says how
            many a batch has. It gets the batch as the collator gives it.
        hang_timeout: With `rendezvous`, as for `run_elastic`.
        **options: As for `Trainer`.
    """

    def __init__(
        self,
        model: Any = None,
        args: TrainingArguments | None = None,
        *more: Any,
        global_batch_size: int,
        rendezvous: BlockingRendezvous | None = None,
        count_items: Callable[[Any], SupportsFloat] | None = None,
        hang_timeout: float | timedelta | None = None,
        **options: Any,
    ) -> None:
        if type(global_batch_size) is not int or global_batch_size < 1:
            raise ConfigError(
                f"global_batch_size must be a whole number, 1 or more, not {global_batch_size!r}"
            )
        if hang_timeout is not None and rendezvous is None:
            raise ConfigError("hang_timeout needs rendezvous=; under a launcher, set ddp_timeout")
        args = args or TrainingArguments("tmp_trainer")
        check_arguments(args)
        args.average_tokens_across_devices = True
        if args.device.type == "cpu" and not args.use_cpu:
            args.use_cpu = True  # Or each rank would believe itself alone.
            _devices.look_up_again(args)
        check_dataset(more[1] if len(more) > 1 else options.get("train_dataset"))
        super().__init__(model, args, *more, **options)
        self.global_batch_size, self._count_items = global_batch_size, count_items
        self._rendezvous, self._hang_timeout = rendezvous, hang_timeout
        check_trainer(self, ElasticTrainer)
        # Not an override, since that of a subclass would then be given the fillers.
        vars(self)["training_step"] = functools.partial(self._weighted_step, self.training_step)
        #: What follows is of one call of `Trainer.train`, which is a round or a launcher's attempt.
        self._elastic_state: ElasticState | None = None
        self._safe_point: Callable[[], None] = lambda: None
        self._checkpoint: str | None = None
        self._weights: Iterator[float | None] = iter(())
        self._uncounted: list[Any] = []
        self._counts_tokens: bool | None = None
        self._stopped_early = False
        #: The last step that a checkpoint is known to have.
        self._saved_step = 0
        # Right after the default flow: before the user's callbacks, which see the restored state.
        self.callback_handler.callbacks.insert(1, _Hooks(self._begin, lambda: len(self._loader)))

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
        """
        if trial is not None:
            refuse("hyperparameter_search", "each trial would go on from the one before")
        path = resume_from_checkpoint
        given = os.fspath(path) if path and path is not True else None
        if self._rendezvous is None:
            with save_before_restart(self._save_now) as self._safe_point:
                return self._train_from(self._choose(given), ignore_keys_for_eval)

        args = self.args
        backend = "gloo" if args.device.type == "cpu" else "cpu:gloo,cuda:nccl"
        _devices.forget_the_group()
        result = run_elastic(
            self._rendezvous,
            functools.partial(self._train_round, given=given, ignore_keys=ignore_keys_for_eval),
            ElasticState(step=None, progress=None, data=None),
            timeout=args.ddp_timeout,
            backend=backend,
            hang_timeout=self._hang_timeout,
            on_stop=self._save_now,
        )
        if result is None:  # The rest of the script would use a model that was never trained.
            raise SystemExit(0)
        _devices.go_on_alone(args, self._last_rank, self._last_device)
        self.create_accelerator_and_postprocess()
        return result

    def get_train_dataloader(self) -> Any:
        args = self.args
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
        batches, weights = zip(*next(epoch_iterator), strict=True)
        _, tokens = super().get_batch_samples(iter(batches), len(batches), device)
        if self._counts_tokens is None:
            self._counts_tokens = self._choose_weights(tokens, batches[0])
        if self._counts_tokens:
            weights = (1.0,) * len(batches)
        # Fillers bring the step to the length that `Trainer` counts with.
        fillers = num_batches - len(batches)
        self._weights = iter((None,) * fillers + weights)
        filler = {getattr(self.model, "main_input_name", "input_ids"): torch.zeros(0)}
        return [*[filler] * fillers, *batches], tokens if self._counts_tokens else None

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        """Each batch's loss is its own mean, as in one process.

        Otherwise `Trainer` pools the ranks' tokens, and multiplies even a loss that ignores their
        count by the world size. Early stopping would then take an arrival for a setback.
        """
        self.args.average_tokens_across_devices = False
        try:
            return super().evaluation_loop(*args, **kwargs)
        finally:
            self.args.average_tokens_across_devices = True

    def prediction_step(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        last = _evaluation.without_repeats(inputs, self.accelerator)
        loss, *rest = super().prediction_step(model, inputs, *args, **kwargs)
        if last and loss is not None:
            short, is_ours = last
            short_loss = super().prediction_step(model, short, prediction_loss_only=True)[0]
            loss = short_loss if is_ours else loss
        return loss, *rest

    def _weighted_step(self, training_step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if (weight := next(self._weights, 1.0)) is None:
            return torch.zeros((), device=self.args.device)
        # With these, `Trainer` divides the loss by the second.
        scaled, self.loss_is_scaled_for_ga = self.loss_is_scaled_for_ga, False
        self.current_gradient_accumulation_steps = 1 / weight if weight else math.inf  # type: ignore[assignment]
        try:
            return training_step(*args, **kwargs)
        finally:
            self.loss_is_scaled_for_ga = scaled

    def _track_num_input_tokens(self, inputs: Any) -> None:
        """It is a collective. After a filler, that would come before the others' forward."""
        self._uncounted.append(inputs)
        while self._uncounted and self.accelerator.sync_gradients:
            super()._track_num_input_tokens(self._uncounted.pop())  # type: ignore[no-untyped-call]

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        step, state = self.state.global_step, self._elastic_state
        with state.busy() if state else contextlib.nullcontext():
            if self.args.should_save:
                folder = Path(self._get_output_dir(None), f"checkpoint-{step}")
                _checkpoints.note_data(folder, self._loader.settings)
            super()._save_checkpoint(model, trial)
        self._saved_step = step

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        # Otherwise the folder has only the progress of a commit.
        if self._checkpoint or not self._elastic_state:
            super()._load_from_checkpoint(resume_from_checkpoint, model)

    def _choose(self, given: str | None) -> str | None:
        self._checkpoint = _checkpoints.choose(self._get_output_dir(None), given)
        if self._checkpoint and self.is_world_process_zero():
            log.warning("going on from %s; for a new run, use another output_dir", self._checkpoint)
        return self._checkpoint

    def _train_from(self, folder: str | None, ignore_keys: list[str] | None) -> TrainOutput:
        self._stopped_early = bool(folder and _progress.was_stopped_early(folder))
        self._uncounted, self._counts_tokens, self.current_flos = [], None, 0
        # An evaluation leaves this mark, with which Accelerate would not wrap the model in DDP.
        vars(self.model).pop("_is_accelerate_prepared", None)
        return super().train(folder, ignore_keys_for_eval=ignore_keys)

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
                state.step, state.data = self.state.global_step, self._loader.settings
                state.progress = progress.snapshot(self.state, self.callback_handler.callbacks)
                state.commit()

        self._elastic_state, self._safe_point, self._checkpoint = state, commit, None
        try:
            if state.progress is None:
                return self._train_from(self._choose(given), ignore_keys)
            self.args.eval_on_start = False
            with tempfile.TemporaryDirectory() as folder:
                _progress.write(state.progress, folder)
                return self._train_from(folder, ignore_keys)
        finally:
            self._end_round()

    def _begin(self) -> None:
        """`Trainer` has made the optimizer and the scheduler, and loaded any checkpoint."""
        state, settings = self._elastic_state, self._loader.settings
        _progress.restore_callbacks(self.state, self.callback_handler.callbacks)
        if self._checkpoint:
            _checkpoints.check_data(Path(self._checkpoint), settings)
        self._saved_step = self.state.global_step if self._checkpoint else 0
        if state is None:
            return
        if state.data not in (None, settings):
            raise ConfigError(
                f"the job trains with the data settings {state.data}, and this node has "
                f"{settings}; use the same dataset, global_batch_size and seed on every node"
            )
        assert isinstance(self.optimizer, AcceleratedOptimizer)
        scaler = {"scaler": self.accelerator.scaler} if self.accelerator.scaler else {}
        state.attach(
            model=self.model,
            optimizer=self.optimizer.optimizer,
            scheduler=self.lr_scheduler,
            **scaler,
        )

    def _end_round(self) -> None:
        """Take off all that belongs to this round's process group and accelerator."""
        self._elastic_state = None
        assert self.model is not None
        self.model_wrapped = self.model
        self.accelerator.unwrap_model(self.model, keep_fp32_wrapper=False)
        if isinstance(self.optimizer, AcceleratedOptimizer):
            self.optimizer = self.optimizer.optimizer
        vars(self).pop("_eval_dataloaders", None)
        if hook := getattr(self, "neftune_hook_handle", None):
            hook.remove()

    def _save_now(self) -> None:
        if self.state.global_step > self._saved_step:
            self._save_checkpoint(self.model_wrapped, None)
            self.callback_handler.on_save(self.args, self.state, self.control)

    def _choose_weights(self, tokens: Any, batch: Any) -> bool:
        """Whether the count of tokens weighs the micro-batches, in place of the loader."""
        if self._count_items:
            return False
        if self._loss_is_divided_by(tokens, batch):
            return True
        labels = batch.get("labels")
        if isinstance(labels, torch.Tensor) and labels.dim() > 1 and not labels.is_floating_point():
            log.warning(
                "the loss ignores num_items_in_batch; if it is a mean over tokens, give "
                "ElasticTrainer a count_items, or the result depends on the world size"
            )
        return False

    def _loss_is_divided_by(self, tokens: Any, batch: Any) -> bool:
        """Whether the loss is a share of the step's loss already, and not a micro-batch's mean.

        `Trainer` assumes so of any model that takes keywords. Many ignore the count of tokens, as
        classifiers do, and their gradient would then grow with the number of micro-batches.
        """
        if self.loss_is_scaled_for_ga is not None:
            return self.loss_is_scaled_for_ga
        if tokens is None:
            return False
        assert self.model is not None
        self.model.eval()
        with torch.no_grad():
            inputs = self._prepare_inputs(batch)
            losses = [
                self.compute_loss(self.model, dict(inputs), num_items_in_batch=count).sum()  # type: ignore[union-attr]
                for count in (tokens, tokens * 1000)
            ]
        first, second = self.accelerator.gather(torch.stack(losses).unsqueeze(0)).float().T
        return not (first.any() and torch.allclose(first, second, rtol=0.01, atol=0))


class _Hooks(TrainerCallback):
    """What `ElasticTrainer` needs of the loop, and `Trainer` has no public method for."""

    def __init__(self, begin: Callable[[], None], steps_per_epoch: Callable[[], int]) -> None:
        self._begin, self._steps_per_epoch = begin, steps_per_epoch
        self._save_is_put_off = False

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self._save_is_put_off = False
        self._begin()

    def on_step_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        # To go on from a checkpoint of an epoch's last step skips the work at that epoch's end.
        if control.should_save and state.global_step % self._steps_per_epoch() == 0:
            self._save_is_put_off, control.should_save = True, False

    def on_epoch_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        control.should_save |= self._save_is_put_off
        self._save_is_put_off = False
