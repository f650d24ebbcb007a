"""When checkpoints are written, and the thread that writes them beside training."""

import threading
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from asyncrdzv._runtime import log
from asyncrdzv._runtime.time import Deadline
from asyncrdzv.torch._state.recovery import Loan
from asyncrdzv.torch._state.shards import Generation

if TYPE_CHECKING:
    from asyncrdzv.torch._state.checkpoint_folder import CheckpointFolder


class CheckpointWriter:
    """Writes one checkpoint at a time, in the order asked. A failure is only a warning."""

    def __init__(self, folder: "CheckpointFolder", interval: float) -> None:
        self.folder = folder
        self._next = Deadline(interval)
        self._thread: threading.Thread | None = None

    @property
    def due(self) -> bool:
        """Whether the interval has passed, and the last checkpoint is through."""
        return self._next.passed and not (self._thread and self._thread.is_alive())

    def restart_interval(self) -> None:
        self._next = Deadline(self._next.seconds)

    def start(
        self, loan: Loan, streams: Sequence[Any], token: int, shards: Generation | None
    ) -> None:
        """Write the commit in `loan`, or this rank's share of it, and give that back."""
        earlier = self._thread

        def write() -> None:
            try:
                if earlier:
                    earlier.join()
                shares = self.folder.add_share(loan.commits, shards) if shards else []
                if shares or not shards:
                    self.folder.save(
                        loan.packed, loan.commits, streams, token, shares, loan.is_unchanged
                    )
            except Exception as error:
                log.warning(
                    "commit %d was not saved in %s, and the earlier checkpoints stay: %s",
                    loan.commits,
                    self.folder.path,
                    str(_root_cause(error)),
                )
            finally:
                loan.give_back()

        self._thread = threading.Thread(target=write, name="asyncrdzv-checkpoint")
        self._thread.start()

    def wait(self) -> None:
        if self._thread:
            self._thread.join()


def _root_cause(error: BaseException) -> BaseException:
    """`torch.save` hides a full disk behind a complaint about its position in the file."""
    cause: BaseException | None = error
    while cause and not isinstance(cause, OSError):
        cause = cause.__context__
    return cause or error
