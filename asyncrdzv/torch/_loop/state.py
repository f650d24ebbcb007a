"""What training must keep across rounds."""

from collections import OrderedDict
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any, TypeVar, cast

import torch
from attrs import define, evolve, field
from torch.nn.parallel import DistributedDataParallel

from asyncrdzv._runtime import Facade, handle_of
from asyncrdzv._training.inventory import CommitId
from asyncrdzv.errors import ConfigError
from asyncrdzv.torch._c10d.hangs import hang_detector
from asyncrdzv.torch._loop.round import TrainingRound
from asyncrdzv.torch._loop.steering import reported_numbers
from asyncrdzv.torch._snapshot.shards import ShardSet
from asyncrdzv.torch._state.details import has_state, is_trainable
from asyncrdzv.torch._state.registry import HEADER, StateRegistry
from asyncrdzv.torch._state.sharded import has_stubs, refuse_other_sharding
from asyncrdzv.torch._tensors.tree import leaves, map_leaves

F = TypeVar("F", bound=Callable[..., Any])

#: Programs that are older than these methods may use their names, and their values hide them.
_LATER_METHODS = ("attach", "busy", "report")


@define(eq=False)
class StateHandle:
    """What an `ElasticState` keeps about itself."""

    registry: StateRegistry
    #: The shards that this process holds. They outlast a call of `run_elastic`.
    shard_sets: dict[CommitId, ShardSet] = field(factory=dict)
    #: While `train` runs.
    round: TrainingRound | None = None


def _unless_attached(method: F) -> F:
    """Let an attached object hide a method of its name, as a value of the state does."""

    class Method:
        def __get__(self, state: "ElasticState | None", owner: type) -> Any:
            attached = {} if state is None else handle_of(state).registry.attached
            return attached.get(method.__name__, method.__get__(state, owner))

    return cast(F, Method())


class ElasticState(Facade[StateHandle]):
    """The state that `run_elastic` rolls back after a crash, hands to newcomers and saves.

    Each keyword becomes an attribute, and so does anything assigned later. Every rank must hold
    the same: after a regroup, all take one rank's.

    Args:
        **values: Objects with `state_dict` and `load_state_dict`, which are restored in place,
            and plain values: tensors, numbers, text, and lists, tuples, sets and dicts of them.
    """

    # Outside `__dict__`, to which the registry refers, or only the collector could free a state.
    __slots__ = ("_handle",)

    def __init__(self, /, **values: Any) -> None:
        self._handle = StateHandle(StateRegistry(vars(self)))
        for name, value in values.items():
            if name.startswith("_"):
                raise ConfigError(f"a name in ElasticState cannot start with _, as {name!r} does")
            setattr(self, name, value)
        for path, leaf in leaves(values):
            if is_trainable(leaf) or (len(path) == 1 and isinstance(leaf, torch.Tensor)):
                self._handle.registry.given[path] = leaf

    @property
    def commits(self) -> int:
        """How many commits lie behind this state, those of other nodes and runs included."""
        return self._handle.registry.commits

    def commit(self) -> None:
        """Mark a safe point, to come back to after a crash.

        Under `run_elastic` this is a collective, which all ranks must call at the same step. If
        they agree to regroup it does not return: `train` is called again, with this state.
        """
        if self._handle.round:
            self._handle.round.commit()
        else:
            self._handle.registry.capture_checked()
            self._handle.registry.note_commit()

    def attach(self, /, **objects: Any) -> None:
        """Make objects that `train` has built for this round part of the state.

        They get the values of the last commit that had them, resharded for this round's ranks if
        need be. This is a collective: attach the same on every rank and in every round.

        Args:
            **objects: Each with `state_dict` and `load_state_dict`, such as a model after
                `fully_shard`, its optimizer and its scheduler. Each becomes an attribute.
        """
        if not self._handle.round:
            raise ConfigError("call attach inside `train`; give lasting objects to ElasticState")
        for name, value in objects.items():
            is_free = name == "report" and name not in self._handle.registry.everything
            if name.startswith("_") or (hasattr(self, name) and not is_free):
                raise ConfigError(f"cannot attach {name!r}, as the name is taken; choose another")
            if not has_state(value):
                raise ConfigError(
                    f"cannot attach a {type(value).__name__}, which has no state_dict and "
                    f"load_state_dict; assign it to state.{name}"
                )
            _check_kind(name, value)
        self._handle.round.attach(objects)

    def busy(self) -> AbstractContextManager[None]:
        """A block, such as an evaluation or a save, in which this rank does not count as hung.

        The others still wait for it only up to `run_elastic`'s `timeout`.
        """
        return hang_detector.busy()

    @_unless_attached
    def report(self, /, **numbers: float | torch.Tensor) -> None:
        """Publish numbers, such as the loss, for `Job.reports`, `status` and the metrics.

        It never waits for etcd. Only rank 0's count, and only under `run_elastic`.

        Args:
            **numbers: Numbers, or tensors of one element; up to 4 KiB as JSON.
        """
        if self._handle.round:
            self._handle.round.report(numbers)
        else:
            reported_numbers(numbers, read=False)

    def state_dict(self) -> dict[str, Any]:
        """The present state by name, for `torch.save`. As in torch, tensors are not copied."""
        tree: dict[str, Any] = map_leaves(self._handle.registry.capture()[0], lambda leaf: leaf)
        if "attached" in tree[HEADER] and has_stubs(tree):
            raise ConfigError(
                "this state is sharded, so no one rank can save it; give run_elastic a "
                "checkpoint_dir, or save state.model.state_dict() with torch.distributed.checkpoint"
            )
        # The header's entries are those of version 1. As in a module's state_dict, what has been
        # added since is an attribute, which `torch.save` keeps.
        tree[HEADER] = header = OrderedDict(tree[HEADER])
        vars(header)["details"] = header.pop("details")
        return tree

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Take the values, and the count of commits, from what `state_dict()` gave."""
        if details := getattr(state_dict.get(HEADER), "details", None):
            state_dict = {**state_dict, HEADER: {**state_dict[HEADER], "details": details}}
        self._handle.registry.load(state_dict)

    def __setattr__(self, name: str, value: Any) -> None:
        if hasattr(ElasticState, name) and not name.startswith("_") and name not in _LATER_METHODS:
            raise ConfigError(f"ElasticState has a {name!r} of its own; choose another name")
        if name == "_handle":
            return super().__setattr__(name, value)
        registry = self._handle.registry
        if name in registry.attached or name in registry.pending_names:
            raise ConfigError(f"state.{name} is an attached object; only attach can set it")
        _check_kind(name, value)
        if has_state(value) and self._handle.round and not has_state(vars(self).get(name)):
            raise ConfigError(
                f"a newcomer would have no state.{name} to load into; make it before "
                "run_elastic, or pass it to state.attach"
            )
        super().__setattr__(name, value)
        if has_state(value):
            registry.own_samplers()
        return None

    def __getattr__(self, name: str) -> Any:
        if name != "_handle" and name in self._handle.registry.attached:
            return self._handle.registry.attached[name]
        names = [each for each in vars(self) if not each.startswith("_")]
        raise AttributeError(f"ElasticState has no {name!r}; it has {names}")

    def __getstate__(self) -> StateHandle:
        return evolve(self._handle, round=None)

    def __setstate__(self, handle: StateHandle) -> None:
        vars(self).update(handle.registry.attributes)
        self._handle = evolve(handle, registry=evolve(handle.registry, attributes=vars(self)))

    def __repr__(self) -> str:
        names = ", ".join(self._handle.registry.everything)
        return f"<ElasticState of {names} at commit {self.commits}>"


def note_own_checkpoint(state: ElasticState, *, saved: bool) -> None:
    """Have `status` show that a trainer has just saved a checkpoint, or has failed to."""
    if round := handle_of(state).round:
        round.note_own_checkpoint(saved=saved)


def _check_kind(name: str, value: object) -> None:
    if isinstance(value, DistributedDataParallel):
        raise ConfigError(
            f"a DistributedDataParallel lasts one round, so it cannot be state.{name}; keep the "
            "bare model there, and wrap it in a local variable inside `train`"
        )
    refuse_other_sharding(name, value)
