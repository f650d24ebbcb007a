"""torchrun's variables for the length of a round, since frameworks go by them, not by the group."""

import contextlib
import os
import sys
from collections.abc import Iterator
from typing import Any

import torch

from asyncrdzv._rendezvous import RoundHandle
from asyncrdzv._runtime import bridge, log


@contextlib.contextmanager
def round_variables(round: RoundHandle) -> Iterator[None]:
    variables = _of_the_round(round)
    # Those that say which GPU is this process's stay as they were given.
    defaults = {name: variables.pop(name) for name in ("LOCAL_RANK", "LOCAL_WORLD_SIZE")}
    if not torch.accelerator.is_available():
        defaults["ACCELERATE_USE_CPU"] = "true"  # Or each rank's Accelerator believes itself alone.
    # Accelerate sets MASTER_PORT.
    before = {name: os.environ.get(name) for name in (*variables, *defaults, "MASTER_PORT")}
    os.environ.update({name: before[name] or value for name, value in defaults.items()} | variables)
    try:
        with _accelerate_for_one_round(len(round.roster)):
            yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


def _of_the_round(round: RoundHandle) -> dict[str, str]:
    # A lifeline's address shows the machine, with no request to etcd.
    hosts = [entry.lifeline.rpartition(":")[0].strip("[]") for entry in round.roster]
    if not all(hosts):
        hosts = [node.host for node in bridge.block(round.nodes(round.store.deadline()))]
    own, distinct = hosts[round.rank], list(dict.fromkeys(hosts))
    values = {
        "RANK": round.rank,
        "WORLD_SIZE": len(hosts),
        "LOCAL_RANK": hosts[: round.rank].count(own),
        "LOCAL_WORLD_SIZE": hosts.count(own),
        "GROUP_RANK": distinct.index(own),
        "GROUP_WORLD_SIZE": len(distinct),
        "ROLE_RANK": round.rank,
        "ROLE_WORLD_SIZE": len(hosts),
        "MASTER_ADDR": hosts[0],
    }
    return {name: str(value) for name, value in values.items()}


@contextlib.contextmanager
def _accelerate_for_one_round(world_size: int) -> Iterator[None]:
    """Accelerate keeps the rank in singletons, and has no public way to drop them."""
    accelerate: Any = sys.modules.get("accelerate.state")
    if accelerate and accelerate.PartialState._shared_state:  # noqa: SLF001
        if world_size > 1:
            log.warning(
                "Accelerate was set up before this round, so every Accelerator believes that this "
                "process is alone; make Accelerator and TrainingArguments inside `train`"
            )
        yield
        return
    try:
        yield
    finally:
        if accelerate := sys.modules.get("accelerate.state"):
            accelerate.AcceleratorState._reset_state(reset_partial_state=True)  # noqa: SLF001
            accelerate.GradientState._reset_state()  # noqa: SLF001
