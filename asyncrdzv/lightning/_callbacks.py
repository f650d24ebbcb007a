"""What Lightning's own callbacks need in order to go through a regroup and a restart."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import Callback, ModelCheckpoint, Timer, WeightAveraging

#: Progress that a callback's `state_dict` leaves out. Ranks that differed in it would make
#: different collectives, or average different weights.
_UNSAVED: dict[type[Callback], tuple[str, ...]] = {
    ModelCheckpoint: ("_defer_save_until_validation", "_last_global_step_saved"),
    WeightAveraging: ("_latest_update_epoch",),
}


def unsaved_progress(trainer: Trainer) -> dict[str, dict[str, Any]]:
    return {
        callback.state_key: {name: getattr(callback, name) for name in names}
        for callback in trainer.callbacks  # type: ignore[attr-defined]
        for kind, names in _UNSAVED.items()
        if isinstance(callback, kind)
    }


def restore(trainer: Trainer, states: Mapping[str, Any], unsaved: Mapping[str, Any]) -> None:
    """Before Lightning loads the callbacks' `states`."""
    for callback in trainer.callbacks:  # type: ignore[attr-defined]
        vars(callback).update(unsaved.get(callback.state_key, {}))
        if isinstance(callback, ModelCheckpoint) and (saved := states.get(callback.state_key)):
            # A new process has a new version of the logs, and would forget the best checkpoints.
            callback.dirpath = saved["dirpath"]
        if isinstance(callback, Timer):  # It would count the last round twice.
            for times in callback._start_time, callback._end_time:  # noqa: SLF001
                times.update(dict.fromkeys(times))


@contextlib.contextmanager
def no_collectives_after_an_exception(trainer: Trainer) -> Iterator[None]:
    """Callbacks save in `on_exception`, but the other ranks may be gone, or somewhere else."""
    strategy = trainer.strategy
    barrier, broadcast = strategy.barrier, strategy.broadcast
    vars(strategy).update(
        barrier=lambda *args, **kwargs: None if trainer.interrupted else barrier(*args, **kwargs),
        broadcast=lambda obj, src=0: obj if trainer.interrupted else broadcast(obj, src),
    )
    try:
        yield
    finally:
        del strategy.barrier, strategy.broadcast
