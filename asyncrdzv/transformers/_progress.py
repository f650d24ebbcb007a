"""`TrainerState` and the callbacks' states, as plain values that a commit can hold."""

import json
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from transformers import TrainerControl, TrainerState
from transformers.trainer import TRAINER_STATE_NAME
from transformers.trainer_callback import ExportableState


class Progress:
    """Takes snapshots in one round. The log is kept as text, so that a commit need not walk it."""

    def __init__(self) -> None:
        self._lines, self._count = "", 0

    def snapshot(self, state: TrainerState, callbacks: Iterable[object]) -> dict[str, str]:
        self._lines += "".join(f"{_dumps(entry)}\n" for entry in state.log_history[self._count :])
        self._count = len(state.log_history)
        states: dict[str, Any] = {
            name: [each.state() for each in group] for name, group in _by_name(callbacks).items()
        }
        states["TrainerControl"] = TrainerControl().state()  # At a commit it has nothing to ask.
        fields = vars(state) | {"log_history": [], "stateful_callbacks": states}
        return {"fields": _dumps(fields), "log": self._lines}


def write(snapshot: Mapping[str, str], folder: str) -> None:
    """As in a checkpoint, which is the only way to tell `Trainer` where to go on."""
    history = [json.loads(line) for line in snapshot["log"].splitlines()]
    fields = json.loads(snapshot["fields"]) | {"log_history": history}
    Path(folder, TRAINER_STATE_NAME).write_text(json.dumps(fields))


def restore_callbacks(state: TrainerState, callbacks: Iterable[object]) -> None:
    """In place. Ranks whose early stopping had counted differently would not stop together."""
    stored: dict[str, Any] = state.stateful_callbacks  # type: ignore[assignment]
    for name, group in _by_name(callbacks).items():
        saved = stored.get(name, [])
        saved = saved[-len(group) :] if isinstance(saved, list) else [saved]
        for callback, each in zip(group, saved, strict=False):
            vars(callback).update(each.get("attributes", {}))
        # `Trainer` needs an entry to save into, and adds to one that is a list.
        states = [callback.state() for callback in group]
        stored[name] = states if len(states) > 1 else states[0]


def was_stopped_early(folder: str) -> bool:
    """Whether a callback had ended the training that this checkpoint is of."""
    fields = json.loads(Path(folder, TRAINER_STATE_NAME).read_bytes())
    control = fields["stateful_callbacks"].get("TrainerControl", {}).get("args", {})
    return bool(control.get("should_training_stop") and fields["global_step"] < fields["max_steps"])


def _by_name(callbacks: Iterable[object]) -> dict[str, list[ExportableState]]:
    groups = defaultdict(list)
    for callback in callbacks:
        if isinstance(callback, ExportableState):
            groups[type(callback).__name__].append(callback)
    return groups


def _dumps(value: object) -> str:
    return json.dumps(value, default=str)
