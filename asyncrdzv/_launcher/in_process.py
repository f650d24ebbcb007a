"""The mode for `run_elastic`: each worker is a node, and only bad ones are replaced."""

import contextlib
import secrets
import signal

import anyio

from asyncrdzv._agent import restart_policy
from asyncrdzv._job import Job
from asyncrdzv._launcher.context import LauncherContext
from asyncrdzv._launcher.failure import Failure, HostFailedError
from asyncrdzv._launcher.monitor import Monitor
from asyncrdzv._launcher.waiting import back_off, first_of
from asyncrdzv._rendezvous import Rendezvous, environment
from asyncrdzv._runtime import handle_of, log
from asyncrdzv._runtime.text import printable
from asyncrdzv.errors import ConfigError, RendezvousError

#: A worker that has run for so long ends a series of failures.
_SETTLED = 60.0


class InProcess:
    """Keeps one worker for each local rank. It is no node itself."""

    def __init__(self, context: LauncherContext) -> None:
        self._context, self._options = context, context.options
        if context.conf.linger:
            raise ConfigError("with --in-process, give linger to run_elastic, not to --rdzv-conf")
        self._variables = environment.variables(
            context.url,
            context.job.run_id,
            hosts=self._options.nnodes,
            nodes_per_host=context.size,
            host_id=secrets.token_hex(6),
            options={"host": self._options.local_addr, **context.conf.options},
        )
        # What the workers would refuse is refused here, once.
        last = {**self._variables, "LOCAL_RANK": str(context.size - 1)}
        self._config = handle_of(environment.build(Rendezvous, last, {})).config
        self._workers = context.worker_group(lambda _: self._variables)
        self._monitors: dict[int, Monitor] = {}
        self._restarts = 0
        #: The one that began the present series, and when the latest was.
        self._first_failure: tuple[Failure, float] | None = None
        #: A worker has ended well or seen the run finish, so a new one would have nothing to do.
        self._done = anyio.Event()
        self._late_failure: Failure | None = None

    async def run(self) -> None:
        stop = self._context.stop
        restart_policy.warn_of_no_restarts(self._config, self._options.max_restarts)
        try:
            await first_of(self._keep_all, stop.wait)
        finally:
            with anyio.CancelScope(shield=True):
                await self._workers.close(stop.signal or signal.SIGTERM)

    async def _keep_all(self) -> None:
        if complaint := await self._context.health.complaint():
            await self._context.stay_out(complaint)
        await self._workers.warm_up()
        async with anyio.create_task_group() as tasks:
            for local_rank in range(self._context.size):
                tasks.start_soon(self._keep, local_rank)
        if self._late_failure:
            why = "a worker has failed after the end of training"
            raise HostFailedError(why, self._late_failure.report())

    async def _keep(self, local_rank: int) -> None:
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
        with Monitor(context.scratch / f"heartbeat-{local_rank}", self._drain_all) as monitor:
            self._monitors[local_rank] = monitor
            variables = {
                environment.HEARTBEAT_SOCKET: str(monitor.path),
                "TORCHELASTIC_RESTART_COUNT": str(self._restarts),
            }
            worker = self._workers.start(local_rank, variables)
            how = await monitor.watch(worker)
        heartbeat = monitor.latest
        if heartbeat and heartbeat.drained:
            context.stop.make(signal.SIGTERM)
        elif worker.child.poll() == 0:
            self._done.set()
        elif heartbeat and heartbeat.evicted:
            raise HostFailedError(
                f"this host leaves {context.job}, because its node {heartbeat.node_id!r} was "
                "evicted, or replaced by one with the same id"
            )
        elif self._done.is_set() or (heartbeat and heartbeat.finished):
            self._done.set()
            self._late_failure = self._late_failure or worker.failure(how)
        else:
            return worker.failure(how)
        return None

    async def _use_a_restart(self, failure: Failure) -> None:
        now, most = anyio.current_time(), self._options.max_restarts
        first, last_at = self._first_failure or (failure, now)
        first = failure if now - last_at > _SETTLED else first
        self._first_failure = first, now
        log.warning("%s", printable(str(failure)))
        if complaint := await self._context.health.complaint():
            await self._context.stay_out(complaint, first.report())
        if self._restarts == most:
            why = f"a worker has failed, and no restart is left of {most}"
            raise HostFailedError(why, first.report())
        self._restarts += 1
        log.warning("restart %d of %d: local rank %d", self._restarts, most, failure.local_rank)

    async def _drain_all(self) -> None:
        """An operator drains one node, without which the rest of its host cannot take part."""
        for monitor in list(self._monitors.values()):
            if (heartbeat := monitor.latest) and not heartbeat.drained:
                with contextlib.suppress(RendezvousError):  # It gets a SIGTERM in the end.
                    await Job(heartbeat.url, heartbeat.run_id).drain(heartbeat.node_id)
