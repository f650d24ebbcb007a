"""Hooks around the step of a trainer's optimizer: for the overlapped copy, and for no copy."""

import contextlib
import copy
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.optim import LBFGS, Optimizer

from asyncrdzv._adapters.optimizers import parameters_of
from asyncrdzv._adapters.refusals import refuse
from asyncrdzv.torch import ElasticState
from asyncrdzv.torch._loop import frameworks


@contextlib.contextmanager
def closure_first(optimizer: Optimizer, *, copy_weights: bool) -> Iterator[None]:
    """Run a step's closure before the hooks that are registered later, and not inside the step.

    They wait for the last commit's copy, or vote, which must come after the backward pass. torch's
    optimizers begin with the closure in any case.
    """

    def run(_: Optimizer, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]] | None:
        closure: Callable[[], Any] | None = kwargs.get("closure")
        if closure is None:
            return None
        with torch.enable_grad():
            losses = [closure()]
        return args, kwargs | {"closure": lambda: losses.pop() if losses else closure()}

    is_torchs = type(optimizer).__module__.startswith("torch.optim.")
    wanted = not isinstance(optimizer, LBFGS) and (is_torchs or not copy_weights)
    with optimizer.register_step_pre_hook(run) if wanted else contextlib.nullcontext():
        yield


@contextlib.contextmanager
def keeping_steps(
    state: ElasticState, optimizer: Optimizer, *, copy_weights: bool
) -> Iterator[None]:
    """Let a failure cost one step without `copy_weights` too. First attach the optimizer.

    A trainer logs, evaluates and saves between a step and its commit. A failure there finds weights
    that cannot be taken back. So each step at once becomes part of the commit before it, marked as
    `stepped`. A round that begins there goes through that step again without its gradients, and so
    comes to all the work that follows it. The next commit must clear the mark.
    """
    if isinstance(optimizer, LBFGS) and not copy_weights:
        why = "it makes collectives between its changes of the weights"
        refuse("copy_weights=False and LBFGS", why, "leave copy_weights True")
    #: The groups' settings and counters, as a step that is gone through again has left them.
    groups = optimizer.param_groups if state.stepped else []
    settings = copy.deepcopy([{k: v for k, v in g.items() if k != "params"} for g in groups])
    depth = 0

    def before(*_: object) -> None:
        nonlocal depth
        depth += 1  # A subclass that calls its parent's `step` comes here twice.
        for parameter in parameters_of(optimizer) if state.stepped else ():
            parameter.grad = None

    def after(*_: object) -> None:
        nonlocal depth
        depth -= 1
        if state.stepped:
            for group, saved in zip(optimizer.param_groups, settings, strict=False):
                group.update(saved)
        if not (depth or copy_weights):
            frameworks.keep_step(state, "stepped")

    with optimizer.register_step_pre_hook(before), optimizer.register_step_post_hook(after):
        yield
