"""Holding back the newcomers of a host on which one after another has crashed."""

import itertools
from collections.abc import Iterable
from typing import NamedTuple

from asyncrdzv._protocol.records import Member

_FIRST_HOLD, _LONGEST_HOLD = 5.0, 60.0
#: A host starts with a clean record once it has been free for this long without a crash.
_FORGIVEN_AFTER = 120.0


class HostTimer(NamedTuple):
    """Runs while a host is held back, or else until its crashes are forgiven."""

    host: str
    holds: bool
    seconds: float


class Backoff:
    """Counts, for each host, the rounds that lost a newcomer from there before any other round.

    A restarted process has a new id, so only its host tells that it is the same. The first crash
    is free, and each further one doubles the hold. Like the planner's timers, all this starts
    anew with a new coordinator.
    """

    def __init__(self) -> None:
        #: The hosts of those who have disturbed the job to get in, by registration.
        self._on_trial: dict[int, str] = {}
        self._crashes: dict[str, int] = {}
        self._generations = itertools.count()
        #: One for each host that has crashes, with its generation.
        self.timers: dict[HostTimer, int] = {}

    @property
    def held(self) -> set[str]:
        return {timer.host for timer in self.timers if timer.holds}

    def put_on_trial(self, newcomers: Iterable[Member]) -> None:
        """These replace those who were on trial before."""
        self._on_trial = {member.registration: member.host for member in newcomers}

    def lose(self, registration: int) -> None:
        if (host := self._on_trial.get(registration)) is None:
            return
        # The processes of a host tend to crash together, and that counts once.
        self._on_trial = {each: its for each, its in self._on_trial.items() if its != host}
        crashes = self._crashes[host] = self._crashes.get(host, 0) + 1
        if crashes == 1:
            self._start(HostTimer(host, False, _FORGIVEN_AFTER))
        else:
            seconds = min(_FIRST_HOLD * 2 ** min(crashes - 2, 10), _LONGEST_HOLD)
            self._start(HostTimer(host, True, seconds))

    def expire(self, timer: HostTimer) -> None:
        del self.timers[timer]
        if timer.holds:
            self._start(HostTimer(timer.host, False, _FORGIVEN_AFTER))
        else:
            del self._crashes[timer.host]

    def _start(self, timer: HostTimer) -> None:
        self.timers = {each: its for each, its in self.timers.items() if each.host != timer.host}
        self.timers[timer] = next(self._generations)
