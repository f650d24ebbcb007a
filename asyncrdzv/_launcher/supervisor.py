"""Keeps a worker running for each local rank, where each worker is a node of the job."""

import signal
from abc import ABC, abstractmethod
from collections.abc import Mapping

import anyio

from asyncrdzv._launcher.context import LauncherContext
from asyncrdzv._launcher.failure import Failure, HostFailedError
from asyncrdzv._launcher.monitor import Monitor
from asyncrdzv._launcher.waiting import back_off, first_of, wait_for_own_signal
from asyncrdzv._rendezvous import environment
from asyncrdzv._rendezvous.node.heartbeat import Heartbeat
from asyncrdzv._runtime import log
from asyncrdzv._runtime.text import printable
from asyncrdzv._runtime.time import Deadline

#: A worker that has run for so long ends a series of failures.
_SETTLED = 60.0


class WorkerSupervisor(ABC):
    """Replaces the workers that fail or hang, while restarts are left. It is no node itself."""

    def __init__(self, context: LauncherContext, variables: Mapping[str, str]) -> None:
        """All workers and standbys start with `variables`."""
        self._context, self._options = context, context.options
        self._workers = context.worker_group(lambda _: variables)
        self._monitors: dict[int, Monitor] = {}
        self._restarts = 0
        #: The one that began the present series, and when the latest was.
        self._first_failure: tuple[Failure, float] | None = None
        #: The local ranks whose workers were killed at about the same time, and until when.
        self._killed_together: tuple[set[int], Deadline] = set(), Deadline(0)
        #: A worker has ended well or seen the run finish, so a new one would have nothing to do.
        self._done = anyio.Event()
        self._late_failure: Failure | None = None

    async def run(self) -> None:
        stop = self._context.stop
        try:
            await first_of(self._supervise_all, stop.wait)
        finally:
            with anyio.CancelScope(shield=True):
                await self._workers.close(stop.signal or signal.SIGTERM)

    async def _supervise_all(self) -> None:
        if complaint := await self._context.health.complaint():
            await self._context.stay_out(complaint)
        await self._workers.warm_up()
        await self._supervise_each()
        if self._late_failure:
            why = "a worker has failed after the end of training"
            raise HostFailedError(why, self._late_failure.report())

    async def _supervise_each(self) -> None:
        async with anyio.create_task_group() as tasks:
            for local_rank in range(self._context.size):
                tasks.start_soon(self._supervise, local_rank)

    async def _supervise(self, local_rank: int) -> None:
        failures = 0
        while not self._done.is_set():
            began = anyio.current_time()
            if not (failure := await self._run_one(local_rank)):
                return
            failures = 1 if anyio.current_time() - began > _SETTLED else failures + 1
            await self._use_a_restart(failure)
            with anyio.move_on_after(back_off(failures)):
                await self._done.wait()

    async def _run_one(self, local_rank: int) -> Failure | None:
        """Returns a failure if the worker is to be replaced."""
        context = self._context
        with Monitor(context.scratch / f"heartbeat-{local_rank}", self._on_drain) as monitor:
            self._monitors[local_rank] = monitor
            variables = {
                **self._variables_of(local_rank),
                environment.HEARTBEAT_SOCKET: str(monitor.path),
                "TORCHELASTIC_RESTART_COUNT": str(self._restarts),
            }
            worker = self._workers.start(local_rank, variables)
            how = await monitor.watch(worker)
        heartbeat = monitor.latest
        if self._was_dismissed(local_rank, heartbeat):
            return None
        if worker.child.poll() == 0:
            self._done.set()
        elif self._done.is_set() or (heartbeat and heartbeat.finished):
            self._done.set()
            if how and heartbeat and heartbeat.grace:  # The run has finished well without it.
                log.warning("%s", printable(str(worker.failure(how))))
            else:
                self._late_failure = self._late_failure or worker.failure(how)
        else:
            await wait_for_own_signal(worker.child.poll())
            return worker.failure(how)
        return None

    async def _use_a_restart(self, failure: Failure) -> None:
        now, most = anyio.current_time(), self._options.max_restarts
        first, last_at = self._first_failure or (failure, now)
        first = failure if now - last_at > _SETTLED else first
        self._first_failure = first, now
        log.warning("%s", printable(str(failure)))
        is_free = self._shares_a_restart(failure)
        if complaint := await self._context.health.complaint():
            await self._context.stay_out(complaint, first.report())
        if is_free:
            return
        await self._on_failure(failure, first)
        if self._restarts == most:
            why = f"a worker has failed, and no restart is left of {most}"
            raise HostFailedError(why, first.report())
        self._restarts += 1
        log.warning("restart %d of %d: local rank %d", self._restarts, most, failure.local_rank)

    def _shares_a_restart(self, failure: Failure) -> bool:
        """One lost peer can leave all workers stuck, and killing those costs only one restart."""
        if failure.status is not None or failure.uncaught:
            return False
        ranks, until = self._killed_together
        if until.passed or failure.local_rank in ranks:
            self._killed_together = {failure.local_rank}, Deadline(_SETTLED)
            return False
        ranks.add(failure.local_rank)
        return True

    def _variables_of(self, local_rank: int) -> Mapping[str, str]:
        """Further variables for the worker that starts now."""
        return {}

    async def _on_failure(self, failure: Failure, first: Failure) -> None:  # noqa: B027
        """Hear of a failure before it costs a restart. `first` began the series."""

    @abstractmethod
    def _was_dismissed(self, local_rank: int, heartbeat: Heartbeat | None) -> bool:
        """Whether a worker that has ended was told to go, and so has not failed or finished."""

    @abstractmethod
    async def _on_drain(self) -> None:
        """Act on the news that an operator drains one of the workers."""
