"""Lightning's `Trainer`, with steps that do not depend on the world size."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Mapping
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from lightning.fabric.plugins.environments.cluster_environment import ClusterEnvironment
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.strategies import DDPStrategy, ModelParallelStrategy
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities.seed import isolate_rng
from torchmetrics import Metric

from asyncrdzv import BlockingMembership, BlockingRendezvous, ConfigError
from asyncrdzv._adapters import attaching
from asyncrdzv._adapters import extra_state as extra
from asyncrdzv._adapters.checksums import Checksums, checksums, compare_replicas
from asyncrdzv._adapters.refusals import check_copy_weights, check_options
from asyncrdzv._adapters.saving import Saves
from asyncrdzv._adapters.stepping import closure_first, keeping_steps
from asyncrdzv._adapters.streams import StreamPlace
from asyncrdzv._adapters.unchecked import Unchecked
from asyncrdzv.lightning import _callbacks, _loops, _refusals, _saving, _sharding, _snapshots
from asyncrdzv.lightning._attempt import Attempt, kept_objects
from asyncrdzv.lightning._batches import Batches, CountItems
from asyncrdzv.lightning._environment import Environment, devices_up_to_local_rank
from asyncrdzv.lightning._folder import Folder
from asyncrdzv.lightning._logs import Logs
from asyncrdzv.lightning._loops import Checkpoint
from asyncrdzv.torch import ElasticState, run_elastic, save_before_restart


class ElasticTrainer(Trainer):
    """A `lightning.Trainer` whose result does not depend on which ranks come and go.

    Args:
        global_batch_size: The samples in one step of all ranks together. It takes the place of
            `accumulate_grad_batches`.
        rendezvous: With one, the ranks regroup inside their processes. Without, the launcher
            restarts them, and they go on from a checkpoint.
        count_items: If the loss is not a mean over samples: says how many items, such as tokens,
            a batch's loss is the mean over. It gets the batch as the loader gives it.
        hang_timeout: With `rendezvous`, as for `run_elastic`.
        extra_state: Further objects with `state_dict` and `load_state_dict`, by name. They go into
            commits and checkpoints.
        check_replicas: Compare the ranks' parameters and optimizers: with `rendezvous` as
            `run_elastic` does, and otherwise at each checkpoint.
        copy_weights: With `rendezvous` and `False`, commits do not copy the model's parameters and
            the optimizer's state. Only the optimizer's step may then change them.
        **options: As for `Trainer`.
    """

    def __init__(
        self,
        *,
        global_batch_size: int,
        rendezvous: BlockingRendezvous | None = None,
        count_items: CountItems | None = None,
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
            raise ConfigError(
                "hang_timeout needs rendezvous=; under a launcher, set DDPStrategy(timeout=...)"
            )
        strategy = options.get("strategy", "auto")
        _refusals.check_strategy(strategy, rendezvous is not None)
        self.global_batch_size, self._count_items = global_batch_size, count_items
        self._rendezvous, self._hang_timeout = rendezvous, hang_timeout
        self._extra, self._check_replicas = extra.named(extra_state), check_replicas
        self._elastic_state: ElasticState | None = None
        #: After the last round every process is rank 0 of 1, but only one should save.
        self._last_rank = 0
        self._has_saved, self._logs = False, Logs(self)
        if rendezvous or Environment.detect():
            plugins = options.get("plugins") or []
            plugins = plugins if isinstance(plugins, Iterable) else [plugins]
            others = [each for each in plugins if not isinstance(each, ClusterEnvironment)]
            options["plugins"] = [*others, Environment()]
            if isinstance(strategy, DDPStrategy):
                strategy.cluster_environment = None
            options["strategy"] = "ddp" if str(strategy).lower() == "auto" else strategy
        options["accumulate_grad_batches"] = 1
        super().__init__(**options)
        if isinstance(self.strategy, ModelParallelStrategy):
            _sharding.shard_over_all_ranks(self.strategy)
        self._devices = list(getattr(self.strategy, "parallel_devices", []))
        self._choose_device()

    def fit(
        self,
        model: LightningModule,
        train_dataloaders: Any = None,
        val_dataloaders: Any = None,
        datamodule: Any = None,
        ckpt_path: Any = None,
        weights_only: bool | None = None,
    ) -> None:
        """As `Trainer.fit`, but it goes on from the last checkpoint in `default_root_dir/elastic`.

        `ckpt_path` is used as long as none of those is further.

        Raises:
            SystemExit: With code 143 after a SIGTERM, and with 0 in a spare that was never needed.
            StateMismatchError: A checkpoint has not given back what was saved, or the ranks differ.
        """
        _refusals.check_fit(self, model)
        fit = functools.partial(
            super().fit,
            model,
            train_dataloaders,
            val_dataloaders,
            datamodule,
            weights_only=weights_only,
        )
        self._folder, self._weights_only = Folder(self, weights_only), weights_only
        timeout = getattr(self.strategy, "_timeout", None) or dist.default_pg_timeout
        self._saves = Saves(
            self.default_root_dir, timeout.total_seconds(), lambda: self._elastic_state
        )
        self._last_rank, self._place = 0, StreamPlace(in_process=self._rendezvous is not None)

        def from_disk(safe_point: Callable[[], None]) -> None:
            source = None if self.fast_dev_run else self._folder  # type: ignore[attr-defined]
            self._attempt(lambda: fit(ckpt_path=ckpt_path), source, safe_point)

        if self._rendezvous is None:
            with save_before_restart(self._save_snapshot) as safe_point:
                return from_disk(safe_point)

        def train(membership: BlockingMembership, state: ElasticState) -> int:
            self._elastic_state = state
            self._logs.begin_round(membership.rank)
            self._begin_round(model)
            if state.snapshot.value is None:
                from_disk(self._commit)
                return membership.rank
            # Lightning seeds the generators again, and they would repeat the first steps' numbers.
            with contextlib.ExitStack() as until_the_first_step:
                until_the_first_step.enter_context(isolate_rng())

                def safe_point() -> None:
                    until_the_first_step.close()
                    self._commit()

                self._attempt(fit, lambda: self._last_commit(until_the_first_step), safe_point)
            return membership.rank

        self._forget_the_group()
        assert isinstance(self.strategy, DDPStrategy)
        try:
            rank = run_elastic(
                self._rendezvous,
                train,
                attaching.new_state(model, "optimizer_0", snapshot=Unchecked(), stream=self._place),
                timeout=self.strategy._timeout,  # noqa: SLF001
                backend="gloo" if self._devices[0].type == "cpu" else "cpu:gloo,cuda:nccl",
                hang_timeout=self._hang_timeout,
                check_replicas=self._check_replicas,
                copy_weights=self._copy_weights,
                on_stop=self._save_snapshot,
                on_checkpoint=functools.partial(self._saves.on_request, self._save_snapshot),
                assignable=(),
            )
        finally:
            self._elastic_state = None
        if rank is None:  # The rest of the script would use a model that was never trained.
            raise SystemExit(0)
        self._last_rank = rank
        self._logs.go_on_alone()
        return None

    def save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        self._has_saved = True
        is_fitting = self.state.fn is TrainerFn.FITTING and not self.state.stopped
        if is_fitting and self._check_replicas and self._rendezvous is None:
            self._checksums()  # A later run may be given this file as its `ckpt_path`.
        if self._last_rank == 0:
            with self._busy():
                super().save_checkpoint(*args, **kwargs)

    @property
    def is_global_zero(self) -> bool:
        return super().is_global_zero and self._last_rank == 0

    @property
    def distributed_sampler_kwargs(self) -> dict[str, Any] | None:
        kwargs = super().distributed_sampler_kwargs
        return kwargs and kwargs | {"num_replicas": self.world_size}

    def _attempt(
        self,
        fit: Callable[[], None],
        source: Callable[[], Checkpoint] | Folder | None,
        safe_point: Callable[[], None],
    ) -> None:
        def ready() -> None:
            _refusals.check_setup(self, self._rendezvous is not None, self._weights_only)
            extra.check(self._extra)
            hooks.enter_context(_saving.guarding_callbacks(self, self._saves))
            if state := self._elastic_state:
                copies = self._copy_weights
                for optimizer in self.optimizers:
                    hooks.enter_context(closure_first(optimizer, copy_weights=copies))
                attaching.attach(state, **self._attached)
                for optimizer in self.optimizers:
                    hooks.enter_context(keeping_steps(state, optimizer, copy_weights=copies))

        def before_step() -> None:
            # Lightning's own are written in the middle of the work that follows a step.
            if self._has_saved:
                self._has_saved = False
                self._save_snapshot()
            safe_point()

        def extra_entries() -> Checkpoint:
            place = None if self.interrupted else self._place.dump()  # The others may be gone.
            entries = {_snapshots.EXTRA: extra.dump(self._extra), _snapshots.STREAM: place}
            return {name: entry for name, entry in entries.items() if entry}

        self._has_saved, hooks = False, contextlib.ExitStack()
        attempt = Attempt(self, source, self._extra, self._place, ready, before_step)
        _loops.install(self, attempt, self._recut, extra_entries)
        with hooks, _callbacks.no_collectives_after_an_exception(self):
            fit()
        if self.checkpoint_callbacks and not (attempt.has_only_loaded or self.fast_dev_run):  # type: ignore[attr-defined]
            self._save_snapshot()

    def _save_snapshot(self) -> str | None:
        """Save the present step, and return where."""
        # No run goes on from step 0, and saving shards would give the optimizers a first step.
        if not self.global_step:
            return None
        with self._busy(), self._saves.attempt(self.global_step):
            self._folder.save(self._checksums(), self._saves)
        return self._folder.name(self.global_step)

    def _checksums(self) -> Checksums:
        """Of the live state. With restarts, this is also where the ranks are compared."""
        objects = kept_objects(self, self._extra)
        live = checksums(objects)
        if self._check_replicas and self._rendezvous is None:
            compare_replicas(objects, live)
        return live

    def _recut(self, loader: Any) -> Batches:
        batches = Batches(self, loader, self.global_batch_size, self._count_items)
        self._place.follow(batches.loader)
        return batches

    def _commit(self) -> None:
        state = self._elastic_state
        assert state
        # To commit a step again would pass for progress, and hide a loop of failures.
        if (state.snapshot.value or {}).get("global_step") != self.global_step:
            state.snapshot.value = attaching.without_attached(_snapshots.take(self), self._attached)
            state.stepped = False
            state.commit()

    @property
    def _attached(self) -> dict[str, Any]:
        optimizers = {f"optimizer_{n}": each for n, each in enumerate(self.optimizers)}
        return {"model": self.lightning_module, **optimizers}

    def _last_commit(self, until_the_first_step: contextlib.ExitStack) -> Checkpoint:
        """For Lightning to load, before it wraps the module."""
        assert self._elastic_state
        assert isinstance(self.strategy, DDPStrategy)
        options = self.strategy._ddp_kwargs  # noqa: SLF001
        if "init_sync" not in options and attaching.has_all_parameters(self.lightning_module):
            options["init_sync"] = False
            until_the_first_step.callback(options.pop, "init_sync")
        checkpoint: Checkpoint = attaching.with_attached(
            self._elastic_state.snapshot.value, self._elastic_state
        )
        return checkpoint

    def _busy(self) -> contextlib.AbstractContextManager[None]:
        return self._elastic_state.busy() if self._elastic_state else contextlib.nullcontext()

    def _begin_round(self, model: LightningModule) -> None:
        self._choose_device()
        for optimizer in (
            self.optimizers if self._elastic_state and self._elastic_state.commits else ()
        ):
            optimizer.state.clear()  # Lightning makes new ones, and keeps these until then.
        for module in model.modules():
            if isinstance(module, Metric):
                module.reset()  # It may have counted a part of a validation that was cut short.

    def _choose_device(self) -> None:
        """Lightning takes the device at `LOCAL_RANK`, however few it was told to use."""
        strategy = self.strategy
        if isinstance(getattr(strategy, "cluster_environment", None), Environment):
            strategy.parallel_devices = devices_up_to_local_rank(self._devices)  # type: ignore[attr-defined]
            if strategy.root_device.type == "cuda":
                torch.cuda.set_device(strategy.root_device)

    def _forget_the_group(self) -> None:
        """Such as the group of one that an earlier `validate` has made."""
        if Environment().world_size() > 1:
            raise ConfigError(
                "rendezvous= cannot be used under torchrun; leave it out, or start the script "
                "with `asyncrdzv run --in-process`"
            )
        if dist.is_initialized():
            dist.destroy_process_group()
