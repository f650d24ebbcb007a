"""`Trainer`'s way of saving a checkpoint, made to outlast the faults of its storage."""

import functools
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import transformers.trainer
from transformers import Trainer

from asyncrdzv._adapters.deferring import Deferral
from asyncrdzv._adapters.saving import NotSavedError, Saves, shadowed
from asyncrdzv.transformers._checkpoints import step_of

#: Without FSDP these have no collectives, unless a subclass has changed them.
_WRITERS = "save_model", "_save_optimizer_and_scheduler", "_save_scaler"
#: Where `Trainer` looks up the functions that it saves with.
_MODULE: Any = transformers.trainer
_BEST = "best_metric", "best_global_step", "best_model_checkpoint"


class Saver(Saves):
    """The checkpoints of one `Trainer`. `save` is a collective."""

    def __init__(self, trainer: Trainer, state: Callable[[], Any]) -> None:
        super().__init__(trainer.args.output_dir or ".", trainer.args.ddp_timeout, state)
        self._trainer = trainer
        self._best: dict[str, Any] = {}

    def note_best(self) -> None:
        """Call it where the best step has its checkpoint, if there is a best step."""
        self._best = {name: getattr(self._trainer.state, name) for name in _BEST}

    def save(self, folder: Path, write: Callable[[], None]) -> bool:
        """Have `write` save a checkpoint in `folder`, and say whether it has."""
        trainer, state = self._trainer, self._trainer.state
        remove = functools.partial(_remove, folder) if trainer.args.should_save else None
        with self.attempt(state.global_step):
            self.check(str(folder.parent), writes=True)
            with self.removing_on_failure(str(folder), remove):
                self._write(folder, write)
        if not self.failure:
            self.note_best()
        elif state.best_global_step == state.global_step:
            vars(state).update(self._best)  # Or `Trainer` would load the best model from nowhere.
        return not self.failure

    def skip_on_save(self) -> None:
        """`Trainer` is about to tell its callbacks of a checkpoint that is not there."""
        handler = self._trainer.callback_handler

        def on_save(args: Any, state: Any, control: Any) -> Any:
            del handler.on_save
            control.should_save = False
            return control

        vars(handler)["on_save"] = on_save

    def _write(self, folder: Path, write: Callable[[], None]) -> None:
        trainer, has_collectives = self._trainer, True
        save_rng_state = trainer._save_rng_state  # noqa: SLF001

        def guarded(method: Callable[..., None], *args: Any, **kwargs: Any) -> None:
            write = functools.partial(method, *args, **kwargs)
            if trainer.is_fsdp_enabled:
                self._write_between_collectives(folder, write)
            else:
                self.run(write, str(folder))

        def alone(function: Callable[..., None]) -> Callable[..., None]:
            return lambda *a, **k: self.wait_for(lambda: function(*a, **k), str(folder.parent))

        def last_collective(output_dir: str) -> None:
            nonlocal has_collectives
            save_rng_state(output_dir)
            has_collectives = False

        methods = {
            name: functools.partial(guarded, getattr(trainer, name))
            for name in _WRITERS
            if getattr(type(trainer), name) is getattr(Trainer, name)
        }
        failure = None
        with (
            shadowed(trainer, **methods, _save_rng_state=last_collective),
            shadowed(trainer.state, save_to_json=alone(trainer.state.save_to_json)),
            shadowed(_MODULE, rotate_checkpoints=alone(_MODULE.rotate_checkpoints)),
        ):
            try:
                write()
            except OSError as error:
                if has_collectives or isinstance(error, NotSavedError) or not error.errno:
                    raise
                failure = error
        self.share(failure)  # And no rank reads the checkpoint before all have written.

    def _write_between_collectives(self, folder: Path, write: Callable[[], None]) -> None:
        save_model = _MODULE.save_fsdp_model

        def save_at_once(*args: Any, **kwargs: Any) -> None:
            """Or rank 0 would still hold the whole model while it gathers the optimizer."""
            save_model(*args, **kwargs)
            deferral.flush()

        with Deferral(self, folder) as deferral, shadowed(_MODULE, save_fsdp_model=save_at_once):
            deferral.defer(self._trainer, "_save")
            write()


def _remove(folder: Path) -> None:
    if step_of(folder) is None:  # Other ranks may have saved that step since.
        shutil.rmtree(folder)
