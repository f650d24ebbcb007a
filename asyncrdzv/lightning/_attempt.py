"""One call of Lightning's `fit`, which is a round or a launcher's attempt."""

from collections.abc import Callable
from typing import Any

from lightning.pytorch import Trainer
from torch.distributed.optim import ZeroRedundancyOptimizer

from asyncrdzv._adapters import extra_state, modes
from asyncrdzv._adapters.checksums import Objects, check_load
from asyncrdzv._adapters.optimizers import restore_dtypes
from asyncrdzv._adapters.streams import StreamPlace
from asyncrdzv.lightning import _callbacks, _snapshots
from asyncrdzv.lightning._folder import Folder
from asyncrdzv.lightning._loops import Checkpoint


def kept_objects(trainer: Trainer, extra: Objects) -> dict[str, Any]:
    """The objects that have checksums. ZeRO's optimizer has none: each rank holds only a part."""
    objects: dict[str, Any] = {"model": trainer.lightning_module, **extra}
    for number, optimizer in enumerate(trainer.optimizers):
        if not isinstance(optimizer, ZeroRedundancyOptimizer):
            objects[f"optimizer_{number}"] = optimizer
    for number, config in enumerate(trainer.lr_scheduler_configs):
        objects[f"scheduler_{number}"] = config.scheduler
    return objects


class Attempt:
    """Chooses what to go on from, and loads what Lightning does not. These are `_loops.Hooks`.

    Args:
        trainer: The trainer.
        source: Gives the last commit. Or else the folder to look in, or `None` for neither.
        extra: The objects in `extra_state`.
        place: The place in a stream.
        ready: Called once all has been loaded.
        safe_point: Called before each step.
    """

    def __init__(
        self,
        trainer: Trainer,
        source: Callable[[], Checkpoint] | Folder | None,
        extra: Objects,
        place: StreamPlace,
        ready: Callable[[], None],
        safe_point: Callable[[], None],
    ) -> None:
        self._trainer, self._source, self._extra = trainer, source, extra
        self._place, self._ready, self._safe_point = place, ready, safe_point
        #: The snapshot's own entry, until the first step
        self._saved: dict[str, Any] | None = None

    @property
    def has_only_loaded(self) -> bool:
        """Whether training had ended with the snapshot that it went on from."""
        return self._saved is not None

    def choose_checkpoint(self, given: Checkpoint) -> Checkpoint:
        trainer, source = self._trainer, self._source
        own = source.read() if isinstance(source, Folder) else source() if source else {}
        checkpoint = max(own, given, key=lambda each: each.get("global_step", -1))
        if checkpoint and trainer.precision == "64-true":
            trainer.lightning_module.double()  # Lightning does that only after it has loaded.
        if saved := checkpoint.get(_snapshots.OURS):
            self._saved, trainer.should_stop = saved, saved["should_stop"]
            _callbacks.restore(trainer, checkpoint["callbacks"], saved.get("callbacks", {}))
            _snapshots.restore_modes(trainer, saved)  # The fault may have come in a validation.
            if isinstance(source, Folder) and checkpoint is own:
                if trainer.strategy.restore_checkpoint_after_setup:
                    self.before_optimizers_load()
                source.load_shards(own["global_step"])
        return checkpoint

    def before_optimizers_load(self) -> None:
        if self._saved and "groups" in self._saved:
            modes.prepare_load(
                self._trainer.lightning_module, self._trainer.optimizers, self._saved
            )

    def after_load(self, checkpoint: Checkpoint) -> None:
        trainer = self._trainer
        if self._saved:
            modes.freeze_only(trainer.lightning_module, self._saved["frozen"])
        if checkpoint:
            extra_state.load(self._extra, checkpoint.get(_snapshots.EXTRA, {}))
            self._place.load(checkpoint.get(_snapshots.STREAM))
            objects = kept_objects(trainer, self._extra)
            for number, state in enumerate(checkpoint.get("optimizer_states", ())):
                if optimizer := objects.get(f"optimizer_{number}"):
                    restore_dtypes(optimizer, state)
            if self._saved and (checksums := self._saved.get("checksums")):
                check_load(objects, checksums, f"step-{checkpoint['global_step']}.ckpt")
        self._ready()

    def before_step(self) -> None:
        saved, self._saved = self._saved, None
        if saved:
            _snapshots.finish_loading(self._trainer, saved)
        self._safe_point()
