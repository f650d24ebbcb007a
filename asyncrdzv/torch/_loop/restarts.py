"""For a script whose launcher restarts it: a last checkpoint, so that no step is lost."""

import contextlib
import signal
from collections.abc import Callable, Iterator

from asyncrdzv._agent.stranded import needing_all_peers
from asyncrdzv._runtime import log
from asyncrdzv.errors import ConfigError, StaleRoundError
from asyncrdzv.torch._c10d import nccl
from asyncrdzv.torch._c10d.sums import sum_of_ranks
from asyncrdzv.torch._data import workers
from asyncrdzv.torch._loop.preemption import Preempted, PreemptionHandler


@contextlib.contextmanager
def save_before_restart(save: Callable[[], object]) -> Iterator[Callable[[], None]]:
    """Put off SIGTERM, with which a launcher stops its workers, until all ranks can save.

    It gives a function to call between steps, on every rank. That is a collective. If any rank has
    had the signal, all call `save` there and then exit. The end of the block is such a call too.
    Before the first there is nothing to lose, so the signal has its usual effect.

    Args:
        save: Writes a checkpoint. It may use collectives.

    Raises:
        SystemExit: With code 143, on every rank, once all have saved.
    """
    if not callable(save):
        raise ConfigError(f"save must be a function, not a {type(save).__name__}")
    handler, listening, saved = PreemptionHandler(), False, False
    until_the_save = contextlib.ExitStack()

    def safe_point() -> None:
        nonlocal listening, saved
        if not listening:
            listening = True
            stack.enter_context(handler.listening())
            stack.enter_context(until_the_save)
            if nccl.in_use():
                until_the_save.enter_context(needing_all_peers())
        if sum_of_ranks(handler.requested):
            if sum_of_ranks(nccl.has_failed()):
                raise StaleRoundError("NCCL has timed out, so this step is wrong and is not saved")
            until_the_save.close()
            log.info("saving a checkpoint, because a rank has had SIGTERM")
            save()
            sum_of_ranks(0)  # The first worker to exit has the launcher stop the rest.
            saved = True
            raise Preempted

    with contextlib.suppress(Preempted), workers.shielded(), contextlib.ExitStack() as stack:
        yield safe_point
        if listening:  # The signal may have come in the last step.
            safe_point()
    if saved:  # `listening` has ended the ranks that had the signal, and this one has not had it.
        raise SystemExit(128 + signal.SIGTERM)
