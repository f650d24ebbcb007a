"""What `run_elastic` tells those who watch it: the watch for hangs, and the job's history."""

import time
from collections.abc import Callable

from asyncrdzv._protocol.history import Training
from asyncrdzv._rendezvous import RoundHandle
from asyncrdzv._runtime.time import Duration, timeout_seconds
from asyncrdzv.errors import ConfigError
from asyncrdzv.torch._c10d.hangs import hang_watch

_LEAST_HANG_TIMEOUT = 0.5


class Oversight:
    """Hears of each stage of each round, on the training thread. A commit costs it no request."""

    def __init__(self, hang_timeout: Duration | None) -> None:
        self._hang_timeout = timeout_seconds("hang_timeout", hang_timeout)
        if self._hang_timeout < _LEAST_HANG_TIMEOUT:
            raise ConfigError(
                f"hang_timeout must be at least {_LEAST_HANG_TIMEOUT} s, or None, not "
                f"{self._hang_timeout:g}"
            )
        #: The last round that this rank has trained in, its last commit, and when that was.
        self._token = self._commits = 0
        self._committed_at = 0.0

    def group_has_started(self, can_spare: Callable[[set[int]], bool]) -> None:
        """`can_spare` says whether the state would outlast the loss of some ranks."""
        hang_watch.enter("starting")
        if watchdog := hang_watch.watchdog:
            watchdog.hang_timeout, watchdog.can_spare = self._hang_timeout, can_spare

    def training_begins(self, round: RoundHandle, commits: int, *, is_scribe: bool) -> None:
        hang_watch.note_level()
        now = time.monotonic()
        if is_scribe and self._token:
            seconds, lost = now - self._committed_at, max(0, self._commits - commits)
            round.note_training(Training(commits, self._token, seconds, lost))
        elif is_scribe:
            round.note_training(Training(commits))
        self._token, self._commits, self._committed_at = round.token, commits, now

    def committed(self, commits: int) -> None:
        self._commits, self._committed_at = commits, time.monotonic()
        hang_watch.note_commit()

    def train_has_returned(self) -> None:
        hang_watch.enter("returned")
