"""What the two `ElasticTrainer`s need of a state beyond its public methods."""

from typing import Any

from torch.nn import Module

from asyncrdzv._runtime import handle_of
from asyncrdzv.torch._loop.state import ElasticState


def announce(state: ElasticState, model: Module, optimizer_name: str) -> None:
    """Say before the run that each round will attach this very `model`, and an optimizer for it.

    A newcomer is then not sent the frozen tensors that it has. With `copy_weights=False`, commits
    share the memory of both, and each step must be followed by `keep_step`.
    """
    handle_of(state).registry.announced = {"model": model, optimizer_name: None}


def saved_objects(state: ElasticState) -> dict[str, Any]:
    """The last commit's state of the objects that are yet to be attached. Do not write to it."""
    pending = handle_of(state).registry.pending
    return pending.tree() if pending else {}


def keep_step(state: ElasticState, flag: str) -> None:
    """Put the step that the optimizer has just taken into the last commit. No peer takes part.

    All else in that commit stays as it was, but for the plain value `flag`, which is true there.
    """
    round = handle_of(state).round
    assert round
    round.keep_step(flag)
