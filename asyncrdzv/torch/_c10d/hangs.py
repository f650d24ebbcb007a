"""The watch for hung ranks in this process's group, and its look at the training thread."""

import contextlib
import re
import sys
import threading
import traceback
from collections.abc import Iterator, Sequence
from typing import Literal

from asyncrdzv._protocol.stalls import RankActivity, WaitKind
from asyncrdzv._rendezvous import RoundHandle
from asyncrdzv._rendezvous.stalls import IdlePolicy, ThreadSample, Watchdog
from asyncrdzv._runtime import bridge
from asyncrdzv.errors import RendezvousError
from asyncrdzv.torch._compat import COLLECTIVE_MODULES, all_groups, collectives_begun

_C10D = "torch.distributed.distributed_c10d"
#: Its frames are the same for every rank, and would crowd out the user's.
_OUR_PACKAGE = "asyncrdzv.torch."
_MESSAGES = re.compile("send|recv|monitored_barrier")
_TELL_SECONDS = 1.0

#: Where the training thread is: in one of our own collectives, or in our own work, which is exempt.
Scope = Literal["collective", "own work"] | None


class HangDetector:
    """There is one, as there is one default group. Without a watchdog, its methods do nothing."""

    def __init__(self) -> None:
        self.watchdog: Watchdog | None = None
        self._scope: Scope = None
        #: How many times all ranks have been level, and this rank's counts at the last of them.
        self._level: tuple[int, dict[str, int]] = 0, {}

    @contextlib.contextmanager
    def watching(self, round: RoundHandle, thread: threading.Thread) -> Iterator[None]:
        self._level = 0, {}
        self.watchdog = watchdog = round.watchdog(
            lambda: _look_at(thread.ident or 0, self._progress(), self._scope),
            thread.native_id or 0,
        )
        with round.accompanied_by(watchdog.run):
            try:
                yield
            except Exception:
                watchdog.failed = True
                raise
            finally:
                self.watchdog = None

    @contextlib.contextmanager
    def scope(self, scope: Scope) -> Iterator[None]:
        outer, self._scope = self._scope, scope
        try:
            yield
        finally:
            self._scope = outer

    def leave_out_after(self, seconds: float) -> None:
        if self.watchdog:
            self.watchdog.hang_timeout = seconds

    def leave_out_if_idle(self, commits: int, grace: float) -> None:
        """Call this at each commit. A rank that is left out so is not killed for `grace`."""
        if self.watchdog:
            self.watchdog.idle_policy = IdlePolicy(commits, grace)

    def protect(self, shard_holders: Sequence[set[int]]) -> None:
        """Leave no rank out if that would take the last holder of a shard."""
        if self.watchdog:
            self.watchdog.shard_holders = shard_holders

    def enter(self, phase: RankActivity) -> None:
        if not (watchdog := self.watchdog) or watchdog.phase == phase:
            return
        must_tell = "busy" in (phase, watchdog.phase) or phase == "returned"
        watchdog.phase = phase
        # A rank that holds the GIL cannot answer a question, so it says beforehand that it may.
        if must_tell and watchdog.leaves_out:
            with contextlib.suppress(RendezvousError, TimeoutError):
                bridge.block(watchdog.tell_within(_TELL_SECONDS))

    def note_level(self) -> None:
        """Every rank comes by here, so count anew: gloo also counts messages, which differ."""
        self._level = self._level[0] + 1, collectives_begun()

    def note_commit(self) -> None:
        self.note_level()
        if self.watchdog and self.watchdog.phase == "starting":
            self.enter("working")

    @contextlib.contextmanager
    def busy(self) -> Iterator[None]:
        watchdog = self.watchdog
        before = watchdog.phase if watchdog else "working"
        self.enter("busy")
        try:
            yield
        finally:
            if self.watchdog is watchdog:
                self.enter(before)

    def _progress(self) -> dict[str, int]:
        times, then = self._level
        counts = collectives_begun().items()
        return {name: (times << 32) + now - then.get(name, 0) for name, now in counts}


hang_detector = HangDetector()


def _look_at(thread: int, counts: dict[str, int], scope: Scope) -> ThreadSample:
    """Runs on the background loop, and so must not call any code of the user's."""
    top = sys._current_frames().get(thread)  # noqa: SLF001
    frames = list(traceback.walk_stack(top)) if top else []
    modules = [frame.f_globals.get("__name__") for frame, _ in frames]
    names = [frame.f_code.co_name for frame, _ in frames]
    operation = next((n for n, m in zip(names[::-1], modules[::-1], strict=True) if m == _C10D), "")
    place: WaitKind
    if scope == "collective":
        place, operation = "collective", "asyncrdzv"
    elif operation:
        place = "message" if _MESSAGES.search(operation) else "collective"
    elif top and (COLLECTIVE_MODULES.match(str(modules[0])) or "wait" in top.f_code.co_names):
        place = "perhaps"
    else:  # NCCL returns at once, and the wait comes wherever a result is needed.
        place = "perhaps" if any("nccl" in each for each in all_groups().values()) else "elsewhere"
    return ThreadSample(
        place,
        operation,
        counts,
        [
            (frame.f_code.co_filename, line, frame.f_code.co_name)
            for (frame, line), module in zip(frames, modules, strict=True)
            if not str(module).startswith(_OUR_PACKAGE)
        ],
        top and top.f_lasti,
        exempt=scope == "own work",
    )
