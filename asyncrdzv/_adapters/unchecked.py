"""A part of the state that rightly differs between ranks, such as a log with times."""

from typing import Any

from torch import nn


class Unchecked(nn.Module):
    """Holds one value as a module's extra state, which commits keep but do not compare."""

    value: Any = None

    def get_extra_state(self) -> Any:
        return {"value": self.value}

    def set_extra_state(self, state: Any) -> None:
        self.value = state["value"]
