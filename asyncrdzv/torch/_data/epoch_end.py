"""The end of the loop over an epoch, after which an `ElasticState` resumes in the next."""

import weakref
from collections.abc import Callable

from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.hooks import RemovableHandle

#: Gives something that changes when the state does.
Glance = Callable[[], str | None]

#: For each sampler that is part of a state.
glances: weakref.WeakKeyDictionary[object, Glance] = weakref.WeakKeyDictionary()


class EpochEnd:
    """Where a sampler's loop has ended, and whether the work between the epochs has been done.

    It has once the state has changed. Until then, doing all of it again is always right. But a
    loop that reads ahead, or steps for its leftover batches, makes its last step after the end.
    That changes the state too, so there the work begins only with that step's commit.
    """

    def __init__(self, epoch: int, position: int, glance: Glance | None = None) -> None:
        """Without `glance` the work counts as done."""
        self.epoch, self.position = epoch, position
        self._before = glance() if glance else None
        self.step_uncommitted = False

    def work_is_done(self, glance: Glance) -> bool:
        return not self.step_uncommitted and (self._before is None or self._before != glance())

    def note_commit(self, glance: Glance) -> None:
        if self.step_uncommitted:
            self._before, self.step_uncommitted = glance(), False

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
