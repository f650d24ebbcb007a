"""The end of the loop over an epoch, after which an `ElasticState` resumes in the next."""

import weakref
from collections.abc import Callable
from typing import Protocol

from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.hooks import RemovableHandle

#: Gives something that changes when the state does.
Fingerprint = Callable[[], str]


class Owner(Protocol):
    """The state that a sampler is part of."""

    def fingerprint(self) -> str: ...


owners: weakref.WeakKeyDictionary[object, weakref.ref[Owner]] = weakref.WeakKeyDictionary()


class EpochEnd:
    """Where a sampler's loop has ended, and whether the work between the epochs has been done.

    It has once the state has changed. Until then, doing all of it again is always right. But a
    loop that reads ahead, or steps for its leftover batches, makes its last step after the end.
    That changes the state too, so there the work begins only with that step's commit.
    """

    def __init__(self, epoch: int, position: int, sampler: object | None = None) -> None:
        """Unless `sampler` is part of a state, the work counts as done."""
        self.epoch, self.position = epoch, position
        owner = owners[sampler]() if sampler in owners else None
        self._before = owner.fingerprint() if owner else None
        self.step_uncommitted = False

    def work_is_done(self, fingerprint: Fingerprint) -> bool:
        return not self.step_uncommitted and (self._before is None or self._before != fingerprint())

    def note_commit(self, fingerprint: Fingerprint) -> None:
        if self.step_uncommitted:
            self._before, self.step_uncommitted = fingerprint(), False

    def watch_optimizers(self) -> None:
        myself = weakref.ref(self)

        def note_step(*_: object) -> None:
            if end := myself():
                end.step_uncommitted = True

        _hooks[register_optimizer_step_post_hook(note_step)] = myself


#: A finalizer could remove a hook while torch is going through them, so the next epoch does.
_hooks: dict[RemovableHandle, weakref.ref[EpochEnd]] = {}


def remove_spent_hooks() -> None:
    for hook, end in list(_hooks.items()):
        if end() is None:
            _hooks.pop(hook, end)
            hook.remove()
