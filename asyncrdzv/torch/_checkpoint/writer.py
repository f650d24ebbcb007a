"""When checkpoints are written, and the thread that writes them beside training."""

import threading
from typing import TYPE_CHECKING

from asyncrdzv._runtime import log
from asyncrdzv._runtime.time import Deadline
from asyncrdzv.torch._snapshot.store import Pin

if TYPE_CHECKING:
    from asyncrdzv.torch._checkpoint.folder import CheckpointFolder


class CheckpointWriter:
    """Writes one checkpoint at a time, in the order asked. A failure is only a warning."""

    def __init__(self, folder: "CheckpointFolder", interval: float) -> None:
        self.folder = folder
        self._next = Deadline(interval)
        self._thread: threading.Thread | None = None
        #: Why the last write has failed, if it has.
        self.failure = ""

    @property
    def due(self) -> bool:
        """Whether the interval has passed, and the last checkpoint is through."""
        return self._next.passed and not (self._thread and self._thread.is_alive())

    def start(self, pin: Pin | None) -> None:
        """Begin the next interval, and write this rank's part of a checkpoint, if it has one."""
        self._next, earlier = Deadline(self._next.seconds), self._thread
        if pin is None:
            return

        def write() -> None:
            try:
                if earlier:
                    earlier.join()
                self.failure = ""
                self.folder.save(pin)
            except Exception as error:
                self.failure = str(_root_cause(error))
                log.warning(
                    "commit %d was not saved in %s, and the earlier checkpoints stay: %s",
                    pin.commit.number,
                    self.folder.path,
                    self.failure,
                )
            finally:
                pin.released.set()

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
