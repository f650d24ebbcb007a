"""The watch for hung ranks in this process's group."""

import contextlib
import threading
from collections.abc import Iterator, Sequence

from asyncrdzv._protocol.stalls import RankActivity
from asyncrdzv._rendezvous import RoundHandle
from asyncrdzv._rendezvous.stalls import IdlePolicy, Watchdog
from asyncrdzv._runtime import bridge
from asyncrdzv.errors import RendezvousError
from asyncrdzv.torch._c10d import nccl
from asyncrdzv.torch._c10d.sampling import Scope, ThreadSampler
from asyncrdzv.torch._compat import collectives_begun

_TELL_SECONDS = 1.0


class HangDetector:
    """There is one, as there is one default group. Without a watchdog, its methods do nothing."""

    def __init__(self) -> None:
        self.watchdog: Watchdog | None = None
        self.current_scope: Scope = None
        #: How many times all ranks have been level, and this rank's counts at the last of them.
        self._level: tuple[int, dict[str, int]] = 0, {}

    @contextlib.contextmanager
    def watching(self, round: RoundHandle, thread: threading.Thread) -> Iterator[None]:
        self._level = 0, {}
        sampler = ThreadSampler(thread, nccl.Backlog())
        self.watchdog = watchdog = round.watchdog(
            lambda: sampler.sample(self._progress(), self.current_scope), thread.native_id or 0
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
        outer, self.current_scope = self.current_scope, scope
        try:
            yield
        finally:
            self.current_scope = outer

    @property
    def is_busy(self) -> bool:
        return bool((watchdog := self.watchdog) and watchdog.phase == "busy")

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
