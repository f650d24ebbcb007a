"""Reading a checkpoint while the other ranks wait, for however long that takes."""

import contextlib
import time
from collections.abc import Callable, Iterator

from asyncrdzv._runtime import log
from asyncrdzv._runtime.time import Deadline
from asyncrdzv.errors import StateLostError
from asyncrdzv.torch._c10d.collectives import Collectives
from asyncrdzv.torch._loop.context import RunContext
from asyncrdzv.torch._loop.preemption import Preempted
from asyncrdzv.torch._state.sharded import Targets

_PULSE_SECONDS = 1.0
#: Storage that is merely slow to answer gets no warning.
_QUIET_SECONDS = 5.0


class DamagedShards(Exception):
    """Some rank has found the checkpoint damaged, and all know. The recovery must be made anew."""


@contextlib.contextmanager
def together(group: Collectives, context: RunContext) -> Iterator[Callable[[], None]]:
    """A block that all ranks leave at once, which `timeout` does not limit.

    A rank that works in it must call the function that it gives, at least every half of `timeout`.
    That answers the collectives in which the others wait.
    """
    seconds = _pulse_seconds(context)
    due = Deadline(seconds)

    def anybody_works(*, this_rank: bool) -> bool:
        works = any(row[0] for row in group.table(this_rank))
        if works and context.preemption.requested:
            raise Preempted
        return works

    def pulse() -> None:
        nonlocal due
        if due.passed:
            anybody_works(this_rank=True)
            due = Deadline(seconds)

    yield pulse
    while anybody_works(this_rank=False):
        pass


def wait_for_storage(context: RunContext, why: str) -> str:
    """Pause before another try, when the state is only there. At `join_timeout`, say why not."""
    assert context.writer
    path, limit = context.writer.folder.path, context.config.join_timeout
    context.storage_due = context.storage_due or (Deadline(limit), Deadline(_QUIET_SECONDS))
    give_up, warn = context.storage_due
    if give_up.passed:
        return (
            f"no node has the job's state, and checkpoint_dir {path} could not be read within "
            f"join_timeout ({limit:g} s): {why}; start the job again once it can"
        )
    if warn.passed:
        log.warning("waiting for checkpoint_dir %s, for up to join_timeout: %s", path, why)
        context.storage_due = give_up, Deadline()
    time.sleep(_pulse_seconds(context) / 2)
    return ""


def finish_checkpoint(group: Collectives, context: RunContext) -> None:
    """Each rank adds what it holds to its commit's checkpoint, if that is begun. A collective."""
    assert context.writer
    writer, store = context.writer, context.store
    with together(group, context) as pulse:
        with contextlib.suppress(OSError):
            if writer.folder.has_draft(store.commits):
                writer.start(store.pin())
        while writer.busy:
            pulse()
            writer.wait(_pulse_seconds(context))


def read_shards(name: str, targets: Targets, group: Collectives, context: RunContext) -> None:
    """Each rank reads and checks its own regions. This is a collective."""
    assert context.writer
    folder, failure = context.writer.folder, ""
    with together(group, context) as pulse:
        while not failure:
            try:
                folder.read_shards(name, targets, pulse)
                break
            except OSError as error:
                failure = wait_for_storage(context, error.strerror or str(error))
    context.storage_due = None
    answers = group.gather([failure, name in folder.damaged])
    if any(is_damaged for _, is_damaged in answers):
        folder.damaged.add(name)
        raise DamagedShards
    if failure := max(failure for failure, _ in answers):
        raise StateLostError(failure)


def _pulse_seconds(context: RunContext) -> float:
    return min(_PULSE_SECONDS, context.config.timeout.total_seconds() / 8)
