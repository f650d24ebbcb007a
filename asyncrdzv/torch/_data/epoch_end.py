"""The end of the loop over an epoch, after which an `ElasticState` resumes in the next."""

import weakref

from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.hooks import RemovableHandle


class EpochEnd:
    """Where a sampler's loop has ended. A commit after that covers the work between the epochs.

    The exception is a loop that reads ahead, or that steps for its leftover batches. There an
    optimizer steps after the end, and the next commit is that step's, with the work still to come.
    """

    def __init__(self, epoch: int, position: int) -> None:
        self.epoch, self.position = epoch, position
        self.step_uncommitted = False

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
