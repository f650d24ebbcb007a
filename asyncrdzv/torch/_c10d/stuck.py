"""The watch for a rank that does not get out of its broken round, though all has been aborted."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from concurrent import futures
from typing import Any

from asyncrdzv._rendezvous import RoundHandle
from asyncrdzv._rendezvous.stalls import ThreadSample, WorkMeter
from asyncrdzv._runtime import bridge, log
from asyncrdzv.torch._c10d import nccl
from asyncrdzv.torch._c10d.gil_alarm import gil_alarm
from asyncrdzv.torch._c10d.hangs import hang_detector
from asyncrdzv.torch._c10d.sampling import ThreadSampler

#: After so long at one place with no sign of work, a rank says where it is, and saves.
STUCK_SECONDS = 60.0
#: That time is counted in looks, since this whole process may have been stopped for a while.
_LOOKS = 60


class StuckWatch:
    """Asks the launcher to replace this process, once waiting is of no more use.

    That may cost the job its state. So it first waits out `timeout` too, which ends any wait of
    gloo's, unless the rank is in a collective and has either saved its commit or NCCL to wait for.
    """

    def __init__(
        self,
        round: RoundHandle,
        thread: threading.Thread,
        timeout: float,
        save: Callable[[], bool] | None,
    ) -> None:
        """`save` says whether it has saved. With none, only a wait in a collective counts."""
        self._round, self._thread, self._timeout, self._save = round, thread, timeout, save
        self._sampler = ThreadSampler(thread, nccl.Backlog())
        self._meter = WorkMeter(thread.native_id or 0)
        self._ended: futures.Future[None] = futures.Future()
        self._saving: threading.Thread | None = None
        self._saved = False

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        intent, broken = self._round.exit_intent, bridge.submit(self._round.broken())
        watcher = threading.Thread(
            target=self._watch, args=[broken], name="asyncrdzv_stuck", daemon=True
        )
        watcher.start()
        try:
            with self._watching_the_gil():
                yield
        finally:
            self._ended.set_result(None)
            broken.cancel()
            watcher.join()
            intent.stuck = False
            if self._saving:
                self._saving.join()

    @contextlib.contextmanager
    def _watching_the_gil(self) -> Iterator[None]:
        """While it is held, only NCCL's own watchdog can still end a wait, at `timeout`."""
        with contextlib.ExitStack() as stack:
            if heartbeat := self._round.heartbeat:
                heartbeat.limit_silence(self._timeout + STUCK_SECONDS)
                stack.callback(heartbeat.limit_silence, None)
            else:
                stack.enter_context(gil_alarm(self._thread, STUCK_SECONDS))
            yield

    def _watch(self, broken: futures.Future[Any]) -> None:
        futures.wait([broken, self._ended], return_when=futures.FIRST_COMPLETED)
        if self._ended.done() or broken.cancelled():
            return
        if broken.result().reason == "rejoined" and not self._save:  # Nothing is aborted then.
            return
        last, looks, pause = None, 0, STUCK_SECONDS / _LOOKS
        while not futures.wait([self._ended], pause).done:
            where = self._sampler.sample({}, hang_detector.current_scope)
            last, looks = where, looks + 1 if where == last and self._is_idle(where) else 0
            if looks == _LOOKS:
                self._report_and_save(where)
            saving = bool(self._saving and self._saving.is_alive())
            hopeless = where.in_collective and not saving and (self._saved or nccl.in_use())
            patience = 0 if hopeless else self._timeout / pause
            self._round.exit_intent.stuck = looks >= _LOOKS + patience

    def _is_idle(self, where: ThreadSample) -> bool:
        if where.in_collective:
            return True
        if where.exempt or hang_detector.is_busy or not self._save:
            return False
        # NCCL spins while it connects, which `backward` hides.
        spins = where.place == "perhaps" and nccl.in_use()
        return spins or not self._meter.has_worked(waits_for_a_thread=where.waits_for_a_thread)

    def _report_and_save(self, where: ThreadSample) -> None:
        remedy = "the launcher will replace" if self._round.heartbeat else "kill and replace"
        log.warning(
            "%s is broken, and this rank has not moved for %g s; if it stays there, %s this "
            "process. It is at:\n%s",
            *(self._round, STUCK_SECONDS, remedy, where.stack()),
        )
        if (save := self._save) and not self._saving:

            def run() -> None:
                self._saved = save()

            self._saving = threading.Thread(target=run, name="asyncrdzv_save", daemon=True)
            self._saving.start()
