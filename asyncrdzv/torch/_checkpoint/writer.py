"""When checkpoints are written, and the thread that writes them beside training."""

import math
import threading
import time
import traceback
from typing import TYPE_CHECKING

from asyncrdzv._protocol.steering import LastCheckpoint
from asyncrdzv._runtime import log
from asyncrdzv._runtime.time import Deadline
from asyncrdzv.torch._checkpoint.calls import reason_of
from asyncrdzv.torch._snapshot.store import Pin

if TYPE_CHECKING:
    from asyncrdzv.torch._checkpoint.folder import CheckpointFolder

#: A checkpoint is overdue once it has been due for an interval, but not sooner than this.
_LEAST_DELAY = 10.0
_LEAST_BETWEEN_WARNINGS = 60.0


class CheckpointWriter:
    """Writes one checkpoint at a time, and keeps only the newest waiting. A failure is a warning.

    Every write ends, since storage that makes no progress is given up. So does every wait for one.
    """

    def __init__(self, folder: "CheckpointFolder", interval: float) -> None:
        self.folder = folder
        self._next = Deadline(interval)
        self._lock, self._thread = threading.Lock(), threading.Thread()
        #: Whether this rank is writing, and whether another may be, as of the last vote.
        self.busy = self.others_busy = False
        self._waiting: Pin | None = None
        #: The commit whose shares the ranks are writing, and one whose shares they have written.
        self._shared = self._to_settle = 0
        #: Why the last write has failed, if it has.
        self.failure = ""
        #: The newest checkpoint when the next one fell due, and when that is overdue.
        self._owed: tuple[object, Deadline] | None = None
        self._next_warning = Deadline(0)

    @property
    def due(self) -> bool:
        """Whether the interval has passed, and the last checkpoint is through on all ranks."""
        return self._next.passed and not (self.busy or self.others_busy)

    def last(self) -> LastCheckpoint:
        """What `status` shows. Any thread may ask."""
        newest, owed = self.folder.newest, self._owed
        overdue = bool(owed and owed[0] == newest and owed[1].passed)
        return LastCheckpoint(newest[1] if newest else None, overdue)

    def begin_round(self, run: int) -> None:
        """Ranks that have left may still be writing their shares, and are in no vote."""
        self.folder.run, self._shared, self.others_busy = run, 0, False

    def note_vote(self, own_busy: bool, others_busy: bool) -> None:
        """On rank 0, at each commit: follow up the last checkpoint, and warn if one is overdue."""
        self.others_busy, any_busy = others_busy, own_busy or others_busy
        may_have_come = not any_busy and self._shared and not self.failure
        if not any_busy:
            self.settle()
        if self._owed and self._owed[0] != self.folder.newest:
            self._owed, self._next_warning = None, Deadline(0)
        if not self._owed and self._next.passed:
            delay = max(self._next.seconds, min(_LEAST_DELAY, self.folder.patience))
            self._owed = self.folder.newest, Deadline(delay)
        if self.last().overdue and self._next_warning.passed and not may_have_come:
            self._next_warning = Deadline(max(self._next.seconds, _LEAST_BETWEEN_WARNINGS))
            commit, when = self.folder.newest or (0, None)
            age = f", {time.time() - when:.0f} s ago" if when else ""
            log.warning(
                "a checkpoint in %s is overdue, and %s: %s",
                self.folder.path,
                f"the last was of commit {commit}{age}" if commit else "there is none",
                self.failure or "a rank is still writing",
            )

    def start(self, pin: Pin | None) -> None:
        """Begin the next interval, and write this rank's part of a checkpoint, if it has one."""
        self._next = Deadline(self._next.seconds)
        if pin is None:
            return
        self._shared = pin.commit.number if pin.shards else 0
        self.others_busy = bool(pin.shards and len(pin.shards.parts) > 1)
        with self._lock:
            if self._waiting:
                self._waiting.released.set()
            self._waiting = pin
            self._wake()

    def settle(self) -> None:
        """On rank 0, once no rank writes: find out whether their shares have made a checkpoint."""
        commits, self._shared = self._shared, 0
        if commits > (self.folder.newest or (0,))[0]:
            with self._lock:
                self._to_settle = commits
                self._wake()

    def wait(self, seconds: float = math.inf) -> None:
        deadline = Deadline(seconds)
        while self.busy and not deadline.passed:
            with self._lock:
                thread = self._thread
            thread.join(min(deadline.remaining, threading.TIMEOUT_MAX))

    def _wake(self) -> None:
        if not self.busy:
            self._thread = threading.Thread(target=self._work, name="asyncrdzv-checkpoint")
            self._thread.start()
            self.busy = True

    def _work(self) -> None:
        while True:
            with self._lock:
                commits, self._to_settle = self._to_settle, 0
                pin, self._waiting = (None, self._waiting) if commits else (self._waiting, None)
                if not (commits or pin):
                    self.busy = False
                    return
            try:
                if pin:
                    self.failure = ""
                    self.folder.save(pin)
                elif not (self.folder.settle(commits) or self.failure):
                    self._fail(commits, "other ranks have not written their shards; see their logs")
            except Exception as error:
                if pin or not self.failure:
                    self._fail(pin.commit.number if pin else commits, reason_of(error))
                traceback.clear_frames(error.__traceback__)  # They hold a copy of the state.
            finally:
                if pin:
                    pin.released.set()

    def _fail(self, commits: int, why: str) -> None:
        self.failure = why
        log.warning(
            "commit %d was not saved in %s, and the earlier checkpoints stay: %s",
            *(commits, self.folder.path, why),
        )
