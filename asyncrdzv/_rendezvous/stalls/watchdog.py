"""One rank's watch over its own training thread. While that moves, it sends nothing."""

import asyncio
import contextlib
import linecache
import math
import time
from collections import deque
from collections.abc import Awaitable, Callable, Hashable, Mapping, Sequence
from typing import NamedTuple

import anyio
from attrs import evolve

from asyncrdzv._protocol.records import DamagedError, decode
from asyncrdzv._protocol.stalls import Finding, RankActivity, RankReport, WaitKind
from asyncrdzv._rendezvous.job_handle import put
from asyncrdzv._rendezvous.reports import stall_of
from asyncrdzv._rendezvous.round_state import RoundState
from asyncrdzv._rendezvous.stalls.inquiry import Inquiry, open_question, reports_root
from asyncrdzv._rendezvous.stalls.work import WorkMeter
from asyncrdzv._runtime import log
from asyncrdzv._runtime.time import NEVER, Deadline, Signal
from asyncrdzv.errors import RendezvousError

#: A wait is unusual after ten times the longest of the last ones, but within these bounds.
_SOONEST, _LATEST = 10.0, 25.0
_LONGEST_TICK = 0.5
#: The ticks in one `hang_timeout`. Each takes the GIL, so there are fewer while training moves.
_TICKS_WHILE_MOVING, _TICKS_WHILE_STILL = 12, 40
#: The pause between a rank's answers, and the longer one if only its stack has changed.
_BETWEEN_ANSWERS, _BETWEEN_STACKS = 0.2, 2.0
_RETRY_SECONDS = 1.0
_MOST_FRAMES = 16
#: A rank is idle once so many looks in a row, with this pause between them, have found no work.
_IDLE_LOOKS, _BETWEEN_LOOKS = 10, 1.0


class ThreadSample(NamedTuple):
    """The training thread at one moment. It has not moved for as long as these are equal."""

    place: WaitKind
    operation: str
    counts: Mapping[str, int]
    #: The file, line and function of each frame, innermost first.
    frames: Sequence[tuple[str, int, str]]
    #: Tells apart two calls on one line.
    instruction: Hashable
    #: It is in asyncrdzv's own work, such as the wait for a checkpoint.
    exempt: bool = False

    @property
    def in_collective(self) -> bool:
        return self.place in ("collective", "message")

    @property
    def waits_for_a_thread(self) -> bool:
        return any(
            file.endswith(("/threading.py", "/selectors.py")) for file, *_ in self.frames[:1]
        )

    def stack(self) -> str:
        """As in a traceback. Reading the source may block."""
        lines = []
        for file, line, function in reversed(self.frames[:_MOST_FRAMES]):
            code = linecache.getline(file, line).strip()
            lines.append(f"{file[-100:]}:{line} in {function[:100]}{code and ': '}{code[:100]}")
        return "\n".join(lines).encode(errors="replace").decode()


class IdlePolicy(NamedTuple):
    """What it takes to leave out idle ranks."""

    #: The last commit's number.
    commits: int
    #: For how long such a rank is not to be killed.
    grace: float


class Watchdog:
    """Looks at the training thread every tick, and opens an inquiry if it has waited for too long.

    The training thread sets the public attributes. All else runs on the background loop.
    """

    def __init__(self, round: RoundState, look: Callable[[], ThreadSample], thread: int) -> None:
        """`thread` is the training thread's native id."""
        self._round = round
        self._look, self._thread = look, thread
        self.phase: RankActivity = "working"
        #: After how long a hung rank is left out.
        self.hang_timeout = math.inf
        #: Set if there is no `hang_timeout`, and idle ranks are left out instead.
        self.idle_policy: IdlePolicy | None = None
        #: For each part of a sharded state, the ranks that hold it. One of them must stay.
        self.shard_holders: Sequence[set[int]] = ()
        #: The process group ends with an error, so that its last wait was not resolved.
        self.failed = False
        self._news = Signal()
        self._where = ThreadSample("elsewhere", "", {}, (), None)
        self._moved = self._freed = time.monotonic()
        self._was_exempt = False
        self._quiet_looks = 0
        self._recent_waits: deque[float] = deque(maxlen=100)
        #: The revision of the last finding that was logged.
        self._logged = 0

    async def run(self) -> None:
        async with anyio.create_task_group() as group:
            group.start_soon(self._again_and_again, self._answer)
            group.start_soon(self._again_and_again, self._inquire)
            group.start_soon(self._again_and_again, self._look_for_work)
            while True:
                self._observe()
                self._log_finding()
                await self._round.control_changed.next(Deadline(self._tick))

    @property
    def leaves_out(self) -> bool:
        return self.hang_timeout < math.inf and len(self._round.record.roster) > 1

    async def tell_within(self, seconds: float) -> None:
        """Say where this rank is, unasked."""
        async with asyncio.timeout(seconds):
            await self._tell()

    async def _tell(self) -> None:
        self._observe()
        round = self._round
        report = evolve(self._report(), stack=await asyncio.to_thread(self._where.stack))
        note = put(reports_root(round) + b"%d" % round.rank, report, round.lease)
        await round.connection.txn(round.fence, [note], deadline=NEVER)

    @property
    def _tick(self) -> float:
        still = time.monotonic() - self._moved > self.hang_timeout / 4
        ticks = _TICKS_WHILE_STILL if still else _TICKS_WHILE_MOVING
        return max(0.01, min(_LONGEST_TICK, self.hang_timeout / ticks))

    @property
    def _limit(self) -> float:
        """`hang_timeout`, which does not hold before the round's first commit."""
        return self.hang_timeout if self.phase == "working" else math.inf

    @property
    def _unusual(self) -> float:
        """The seconds after which a wait is worth a warning."""
        usual = max(self._recent_waits) if len(self._recent_waits) > 2 else math.inf
        return min(max(_SOONEST, 10 * usual), _LATEST, self._limit)

    def _observe(self) -> None:
        where, now = self._look(), time.monotonic()
        if where != self._where:
            self._recent_waits.append(now - self._moved if self._where.place != "elsewhere" else 0)
            self._where, self._moved, self._quiet_looks = where, now, 0
        exempt = self.phase == "busy" or where.exempt
        if exempt or self._was_exempt:  # The time since the last look counts in the rank's favour.
            self._freed, self._quiet_looks = now, 0
        self._was_exempt = exempt
        self._news.notify()

    def _report(self) -> RankReport:
        where, now = self._where, time.monotonic()
        return RankReport(
            open_question(self._round),
            "busy" if where.exempt and self.phase != "returned" else self.phase,
            where.place,
            where.operation,
            where.counts,
            now - self._moved,
            now - self._freed,
            idle=self._quiet_looks >= _IDLE_LOOKS and self.phase != "returned",
        )

    async def _again_and_again(self, work: Callable[[], Awaitable[None]]) -> None:
        while True:
            try:
                await work()
            except RendezvousError as error:
                log.debug("%s: cannot look for hung ranks for now: %s", self._round, error)
                await asyncio.sleep(_RETRY_SECONDS)

    async def _answer(self) -> None:
        """Answer an open question, and return when there is something new to say."""

        def gist() -> object:
            report = self._report()
            moved = self._moved if report.place != "elsewhere" else 0
            return report.question, report.phase, report.place, report.counts, moved, report.idle

        await self._news.until(lambda: open_question(self._round))
        told, frames = gist(), self._where.frames
        await self._tell()
        await asyncio.sleep(_BETWEEN_ANSWERS)
        if not await self._news.until(lambda: gist() != told, Deadline(_BETWEEN_STACKS)):
            await self._news.until(lambda: (gist(), self._where.frames) != (told, frames))

    async def _look_for_work(self) -> None:
        """Count the looks that find no work, for as long as the others may wait for this rank."""

        def is_suspect() -> bool:
            has_not_come = not self._where.in_collective
            return bool(self.idle_policy and has_not_come and open_question(self._round))

        await self._news.until(is_suspect)
        meter = WorkMeter(self._thread)
        while is_suspect():
            waits = self._where.waits_for_a_thread
            worked = await asyncio.to_thread(meter.has_worked, waits_for_a_thread=waits)
            self._quiet_looks = 0 if worked else self._quiet_looks + 1
            await asyncio.sleep(_BETWEEN_LOOKS)
        self._quiet_looks = 0

    def _must_ask(self) -> bool:
        # Early enough for the answers to be there at `hang_timeout`.
        after = min(self._unusual, self._limit - min(0.5, self._limit / 4))
        report = self._report()
        waits = report.place != "elsewhere" and report.phase in ("starting", "working")
        return waits and report.still_for >= after and self._round_works and not report.question

    @property
    def _round_works(self) -> bool:
        return self._round.state in ("current", "outdated")

    async def _inquire(self) -> None:
        await self._news.until(self._must_ask)
        inquiry, began = Inquiry(self._round, self._news), self._moved
        try:
            if await inquiry.ask():
                await inquiry.follow(
                    lambda: self._moved == began and self._round_works,
                    lambda: self._act(inquiry),
                    self._tick,
                )
                await asyncio.sleep(_BETWEEN_ANSWERS)  # An error, too, begins with a move.
        finally:
            resolved = self._round_works and not self.failed
            self._round.connection.tasks.start(inquiry.close(resolved=resolved))
        await asyncio.sleep(_BETWEEN_ANSWERS)  # For the mirror to show what has become of it.

    async def _act(self, inquiry: Inquiry) -> None:
        patience = min(2, max(1, self.hang_timeout / 4))
        if not (found := inquiry.diagnosis(self._report(), patience)):
            return
        unusual, hung = self._unusual, found.hung | found.silent
        reason, ranks = ("hung", hung) if hung else ("mismatch", found.mismatched)
        await inquiry.name(reason, {r: secs for r, secs in ranks.items() if secs >= unusual})
        # Silence may be a fault of etcd's, so it counts only where nothing else explains the wait.
        suspects = {
            rank: seconds
            for rank, seconds in hung.items()
            if inquiry.phase_of(rank) not in ("starting", "returned")
        }
        out = [r for r in found.hung or found.silent if suspects.get(r, 0) >= self._limit]
        # Ranks that hang at nearly the same time go together, or the rest would be stragglers.
        due = len(out) == len(suspects) or max(suspects.values()) >= 2 * self._limit
        if not all(ranks - found.absent for ranks in self.shard_holders):
            return
        # The first removal ends this process group, and with it this task.
        shielded = self._round.tasks.shielded
        if out and due:
            await shielded(inquiry.leave_out(out, f"for hang_timeout ({self.hang_timeout:g} s)"))
            await self._news.until(lambda: not self._round_works, Deadline(_RETRY_SECONDS))
        elif self.idle_policy and hung and min(hung.values()) >= unusual:
            await shielded(inquiry.leave_out_idle(found, *self.idle_policy))

    def _log_finding(self) -> None:
        round = self._round
        key = round.control.get(round.job.keys.stall_finding)
        if key and key.mod_revision != self._logged:
            self._logged = key.mod_revision
            with contextlib.suppress(DamagedError):
                finding = decode(Finding.load, key.key, key.value)
                if finding.token == round.token:
                    log.warning("%s: %s", round, stall_of(finding, round.record))
