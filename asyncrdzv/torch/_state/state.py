"""What training must keep across rounds, and its copy as of the last commit."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from asyncrdzv.errors import ConfigError
from asyncrdzv.torch._state.tree import map_tensors

_VERSION = 1
_HEADER = "_elastic"


class ElasticState:
    """The state that `run_elastic` rolls back after a crash and hands to newcomers.

    Each keyword becomes an attribute, and so does anything assigned later. Every rank must hold
    the same: after a regroup, all take one rank's.

    Args:
        **values: Objects with `state_dict` and `load_state_dict`, which are restored in place,
            and plain values: tensors, numbers, text, and lists, tuples, sets and dicts of them.
    """

    def __init__(self, /, **values: Any) -> None:
        self._commits = self._saved_commits = 0
        self._snapshot: dict[str, Any] = {}
        self._buffers: list[torch.Tensor] = []
        self._in_round: Callable[[], None] | None = None
        self._given = {name: v for name, v in values.items() if isinstance(v, torch.Tensor)}
        for name, value in values.items():
            if name.startswith("_"):
                raise ConfigError(f"a name in ElasticState cannot start with _, as {name!r} does")
            setattr(self, name, value)

    @property
    def commits(self) -> int:
        """How many commits lie behind this state, those of other nodes and runs included."""
        return self._commits

    def commit(self) -> None:
        """Mark a safe point: copy the state, to come back to it after a crash.

        Under `run_elastic` this is a collective, which all ranks must call at the same step. If
        they agree to regroup it does not return: `train` is called again, with this state.
        """
        (self._in_round or self._advance)()

    def state_dict(self) -> dict[str, Any]:
        """The present state by name, for `torch.save`. As in torch, tensors are not copied."""
        values = self._values()
        objects = sorted(name for name, value in values.items() if _has_state(value))
        header = {"version": _VERSION, "commits": self._commits, "objects": objects}
        return values | {name: values[name].state_dict() for name in objects} | {_HEADER: header}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Take the values, and the count of commits, from what `state_dict()` gave."""
        if _HEADER not in state_dict:
            raise ConfigError(f"not an ElasticState's state_dict: it has no {_HEADER!r} entry")
        header = state_dict[_HEADER]
        if header["version"] != _VERSION:
            raise ConfigError(
                f"the state has version {header['version']!r}, and this asyncrdzv reads "
                f"{_VERSION}; upgrade asyncrdzv"
            )
        values = self._values()
        objects = sorted(name for name, value in values.items() if _has_state(value))
        if objects != header["objects"]:
            raise ConfigError(
                f"the state to load has the objects {header['objects']}, but this ElasticState "
                f"has {objects}; make it with the same arguments everywhere"
            )
        for name, saved in state_dict.items():
            untouched = name in self._given and self._given[name] is values.get(name)
            if name in objects:
                values[name].load_state_dict(saved)
            elif untouched and _fits(saved, values[name]):
                with torch.no_grad():  # In place, since an optimizer may hold this tensor.
                    values[name].copy_(saved)
            elif name != _HEADER:
                setattr(self, name, saved)
        self._commits = header["commits"]

    def __setattr__(self, name: str, value: Any) -> None:
        if hasattr(ElasticState, name) and not name.startswith("_"):
            raise ConfigError(f"ElasticState has a {name!r} of its own; choose another name")
        if isinstance(value, DistributedDataParallel):
            raise ConfigError(
                f"a DistributedDataParallel lasts one round, so it cannot be state.{name}; keep "
                "the bare model there, and wrap it in a local variable inside `train`"
            )
        if _has_state(value) and self._in_round and not _has_state(vars(self).get(name)):
            raise ConfigError(
                f"a newcomer would have no state.{name} to load into; make it before run_elastic"
            )
        super().__setattr__(name, value)

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"ElasticState has no {name!r}; it has {list(self._values())}")

    def __repr__(self) -> str:
        return f"<ElasticState of {', '.join(self._values())} at commit {self._commits}>"

    def _values(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if not name.startswith("_")}

    def _advance(self) -> None:
        self._commits += 1
        self._save()

    def _save(self) -> None:
        """Copy the present state into the snapshot, reusing its memory."""
        spare, buffers = iter(self._buffers), []

        def keep(tensor: torch.Tensor) -> torch.Tensor:
            buffer = next(spare, None)
            if buffer is not None and _fits(tensor, buffer) and buffer.device == tensor.device:
                buffer.copy_(tensor)
            else:
                buffer = tensor.clone()
            buffers.append(buffer)
            return buffer

        present = self.state_dict()
        with torch.no_grad():
            self._snapshot = {
                name: map_tensors(value, keep, f"state.{name}") for name, value in present.items()
            }
        self._buffers, self._saved_commits = buffers, self._commits

    def _restore(self, received: dict[str, Any] | None) -> None:
        """Go back to the last commit, or on to the one `received` from a peer."""
        # An optimizer keeps the tensors that it loads, so it must not get the snapshot's own.
        saved = received or map_tensors(self._snapshot, torch.clone)
        self.load_state_dict(saved)
        for name, value in self._values().items():
            if name not in saved:
                delattr(self, name)
            elif isinstance(value, torch.nn.Module | torch.optim.Optimizer):
                value.zero_grad()  # The step that was cut short may have left gradients.
        if received:
            self._save()


def _has_state(value: object) -> bool:
    return hasattr(value, "state_dict") and hasattr(value, "load_state_dict")


def _fits(source: object, target: torch.Tensor) -> bool:
    return (
        isinstance(source, torch.Tensor)
        and source.layout == target.layout == torch.strided
        and (source.shape, source.dtype) == (target.shape, target.dtype)
    )
