"""The parameters and optimizer state that a snapshot shares, for `copy_weights=False`."""

import contextlib
import threading
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch
from attrs import evolve
from torch import nn
from torch.optim import Optimizer

from asyncrdzv._runtime import log
from asyncrdzv._training.commit import Vote
from asyncrdzv.errors import ConfigError
from asyncrdzv.torch._c10d.collectives import Collectives
from asyncrdzv.torch._c10d.hangs import hang_detector
from asyncrdzv.torch._compat import collectives_begun
from asyncrdzv.torch._snapshot.guard import MutationGuard
from asyncrdzv.torch._state.details import Values, named_parameters, parts_of, renormed_weights
from asyncrdzv.torch._state.registry import StateRegistry
from asyncrdzv.torch._tensors.packing import Packed, has_plain_memory, pack
from asyncrdzv.torch._tensors.tree import is_tensor, leaves, map_with_paths

_RULE = (
    "With copy_weights=False, follow each optimizer.step() with state.commit(), make no collective "
    "between the two, and change parameters and optimizer state only there. Or leave copy_weights "
    "True."
)
_TRAINERS_RULE = (
    "With copy_weights=False, only the optimizer's step may change the model's parameters, and no "
    "callback or hook. Keep a moving average in extra_state, or leave copy_weights True."
)
#: Up to this commit, every byte of the parameters is checked in each step.
_THOROUGH_COMMITS = 2
_PIN_SECONDS = 0.2


class LiveWeights:
    """Keeps the live weights equal to the last commit's, if they are `shared` with its snapshot.

    They change only from an `optimizer.step()` to the commit after it. The ranks vote to begin
    that stretch, and nothing in it depends on a peer, so a rank that begins it gets through. If
    one does not after all, the snapshot is `spoilt`. Unless they are `shared`, this does nothing.
    """

    def __init__(self, registry: StateRegistry, *, shared: bool) -> None:
        self._registry, self.shared = registry, shared
        self.spoilt = False
        self._addresses: set[int] = set()
        #: From `choose` to `note_commit`.
        self._chosen: dict[str, torch.Tensor] = {}
        self._pins: list[threading.Event] = []
        self._guard = MutationGuard({})
        #: While `train` runs: its group, and whether all ranks there vote before a step.
        self._round: tuple[Collectives, bool] | None = None
        self._hooks: dict[Optimizer, torch.utils.hooks.RemovableHandle] = {}
        #: The optimizers that have stepped since the commit, and the collectives begun by then.
        self._stepped: list[Optimizer] = []
        self._collectives: dict[str, int] = {}
        #: The scalers' scales at the commit. One that has fallen since shows a skipped step.
        self._scales: list[float] = []

    @property
    def have_moved_on(self) -> bool:
        """Whether they have been changed for the next commit, which cannot be undone."""
        return bool(self._stepped or (self._step_was_skipped() and self._guard.changed()))

    def choose(self) -> set[int]:
        """Find the live tensors that the next snapshot will share, and return their addresses."""
        self._chosen = self._tensors()
        return {tensor.data_ptr() for tensor in self._chosen.values()}

    def has(self, block: torch.Tensor) -> bool:
        """Whether the present snapshot shares this memory with a live tensor."""
        return block.data_ptr() in self._addresses

    @contextlib.contextmanager
    def guarded(self, group: Collectives, *, all_vote: bool) -> Iterator[None]:
        self._round = group, all_vote
        self._watch(self._tensors(), thorough=True)
        try:
            yield
            if self._stepped:
                raise ConfigError(f"train returned after a step that it had not committed. {_RULE}")
        finally:
            while self._hooks:
                self._hooks.popitem()[1].remove()
            self.spoilt |= bool(self._stepped or self._guard.changed())
            if self.spoilt:
                log.warning(
                    "this rank's weights have changed since commit %d, of which it has no copy, so "
                    "it cannot save that commit or go back to it",
                    self._registry.commits,
                )
            self._guard.counts_writes = False  # A rollback counts as a write, but changes nothing.
            self._guard, self._stepped, self._round = MutationGuard({}), [], None

    def check(self) -> None:
        """Raise if the loop has broken a rule since the last commit."""
        if self._stepped and collectives_begun() != self._collectives:
            raise ConfigError(
                "there was a collective between optimizer.step() and state.commit(), whose failure "
                f"would lose the state. {_RULE}"
            )
        if self._round and not self._stepped and self._step_was_skipped():
            self._round[0].check_sound()  # NCCL's garbage is a reason to skip, too.
        elif not self._stepped and (name := self._guard.changed()):
            self.spoilt = True
            raise ConfigError(
                f"state.{name} has changed since the commit, and not by an optimizer of the state. "
                f"{_TRAINERS_RULE if self._registry.announced else _RULE}"
            )

    def note_commit(self, commits: int) -> None:
        """The snapshot now has the tensors that `choose` has found."""
        tensors, self._chosen = self._chosen, {}
        self._addresses = {tensor.data_ptr() for tensor in tensors.values()}
        self._stepped, self.spoilt = [], False
        if self._round:
            self._watch(tensors, thorough=commits <= _THOROUGH_COMMITS)

    def note_attached(self) -> None:
        if self._round and self.shared and self._registry.announced:
            self._watch(self._tensors(), thorough=True)

    def pin(self, released: threading.Event) -> MutationGuard:
        """Let no step change the weights until `released` is set."""
        self._pins = [*(pin for pin in self._pins if not pin.is_set()), released]
        return self._guard

    def wait_for_pins(self) -> None:
        for pin in self._pins:
            pin.wait()

    def _vote_to_step(self) -> Vote:
        return Vote(stepping=True, writing=not all(pin.wait(_PIN_SECONDS) for pin in self._pins))

    def _step_was_skipped(self) -> bool:
        """What follows a step, such as a moving average's update, may then have happened."""
        return any(now < then for now, then in zip(self._read_scales(), self._scales, strict=False))

    def _read_scales(self) -> list[float]:
        scalers = parts_of(self._registry.values, torch.amp.GradScaler) if self.shared else ()
        return [scaler.get_scale() for _, scaler in scalers]

    def _tensors(self) -> dict[str, torch.Tensor]:
        return _weights(self._objects())

    def _objects(self) -> Values:
        """What other objects `train` attaches may change in any way, and so is copied."""
        registry = self._registry
        announced = {n: each for n, each in registry.attached.items() if n in registry.announced}
        return registry.values | announced if self.shared else {}

    def _watch(self, tensors: Mapping[str, torch.Tensor], *, thorough: bool) -> None:
        self._guard.counts_writes = False
        self._guard = MutationGuard(tensors, thorough=thorough, earlier=self._guard)
        self._scales = self._read_scales()
        for each in self._objects().values():
            if isinstance(each, Optimizer) and each not in self._hooks:
                self._hooks[each] = each.register_step_pre_hook(self._before_step)

    @hang_detector.scope("own work")
    def _before_step(self, optimizer: Optimizer, *_: object) -> None:
        if not self._stepped and self._round:
            self.check()
            group, all_vote = self._round
            if all_vote:  # Again and again, since a checkpoint may take longer than `timeout`.
                while any(each.writing for each in group.vote(self._vote_to_step())):
                    pass
            else:  # The others would not come. A step that only this rank takes is a sound one too.
                self.wait_for_pins()
                group.check_sound()
            self._collectives = collectives_begun()
        self._stepped.append(optimizer)
        # A subclass that calls its parent's `step` comes here twice, which is no second step.
        if self._stepped.count(optimizer) > len(type(optimizer).__mro__) - 2:
            raise ConfigError(f"an optimizer stepped again without a commit. {_RULE}")


def with_step(
    tree: dict[str, Any], old: Packed, registry: StateRegistry, shared: Collection[int]
) -> Packed:
    """`tree`, which lies in `old`, with the announced objects' live weights in place of its own."""

    def live_weights(saved: Any, live: Any) -> Any:
        found = {p: x for p, x in leaves(live) if is_tensor(x) and x.data_ptr() in shared}
        return map_with_paths(saved, lambda path, leaf: found.get(path, leaf))

    for name in registry.announced:
        live = (each := registry.attached[name]).state_dict()
        tree[name] = live if isinstance(each, Optimizer) else live_weights(tree[name], live)
    packed, kept = pack(tree, old), {*shared, *(block.data_ptr() for block in old.blocks)}
    blocks = [b if b.data_ptr() in kept else b.to("cpu", copy=True) for b in packed.blocks]
    return evolve(packed, blocks=blocks)


def _weights(values: Values) -> dict[str, torch.Tensor]:
    """Parameters and optimizer state, except what a forward pass is meant to change."""
    found = named_parameters(values)
    renormed: set[int] = set()
    for name, value in values.items():
        if isinstance(value, Optimizer):
            for path, leaf in leaves(value.state_dict().get("state"), (name, "state")):
                found[".".join(map(str, path))] = leaf
        elif isinstance(value, nn.Module):
            renormed.update(map(id, renormed_weights(value)))
    return {
        name: each
        for name, each in found.items()
        if is_tensor(each) and has_plain_memory(each) and id(each) not in renormed
    }
