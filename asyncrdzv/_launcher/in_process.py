"""The mode for `run_elastic`: each worker is a node, and only bad ones are replaced."""

import contextlib
import secrets
import signal

from asyncrdzv._agent import restart_policy
from asyncrdzv._job import Job
from asyncrdzv._launcher.context import LauncherContext
from asyncrdzv._launcher.failure import Failure, HostFailedError
from asyncrdzv._launcher.job_failure import HostInRound, JobFailure
from asyncrdzv._launcher.supervisor import WorkerSupervisor
from asyncrdzv._launcher.waiting import first_of
from asyncrdzv._rendezvous import Rendezvous, environment
from asyncrdzv._rendezvous.node.heartbeat import Heartbeat
from asyncrdzv._runtime import handle_of
from asyncrdzv.errors import ConfigError, RendezvousError


class InProcess(WorkerSupervisor):
    """The workers of a whole host, which take part together and leave together."""

    def __init__(self, context: LauncherContext) -> None:
        if context.conf.linger:
            raise ConfigError("with --in-process, give linger to run_elastic, not to --rdzv-conf")
        variables = environment.variables(
            context.url,
            context.job.run_id,
            hosts=context.options.nnodes,
            nodes_per_host=context.size,
            host_id=secrets.token_hex(6),
            options=context.node_options,
        )
        # What the workers would refuse is refused here, once.
        last = {**variables, "LOCAL_RANK": str(context.size - 1)}
        config = handle_of(environment.build(Rendezvous, last, {})).config
        super().__init__(context, variables)
        restart_policy.warn_of_no_restarts(config, context.options.max_restarts)
        self._job_failure = JobFailure(context.job)
        #: The latest in which a worker that has failed had a rank.
        self._last_round = HostInRound(0, 0, 0)

    async def run(self) -> None:
        await first_of(super().run, self._job_failure.raise_when_declared)

    async def _on_failure(self, failure: Failure, first: Failure) -> None:
        size = self._context.size
        # A worker that outlives a peer meets the same bug in a later round.
        rounds = [
            HostInRound(each.token, (each.rank or 0) // size, each.world_size // size)
            for each in self._monitors[failure.local_rank].rounds
        ]
        self._last_round = max([self._last_round, *rounds])
        await self._job_failure.note(rounds, failure.cause)
        if self._restarts == self._options.max_restarts:
            await self._job_failure.end_job_if_everywhere(self._last_round, failure, first.report())

    def _was_dismissed(self, local_rank: int, heartbeat: Heartbeat | None) -> bool:
        if heartbeat and heartbeat.drained:
            self._context.stop.make(signal.SIGTERM)
            return True
        if heartbeat and heartbeat.evicted and self._workers[local_rank].child.poll() != 0:
            raise HostFailedError(
                f"this host leaves {self._context.job}, because its node {heartbeat.node_id!r} was "
                "evicted, or replaced by one with the same id"
            )
        return False

    async def _on_drain(self) -> None:
        """An operator drains one node, without which the rest of its host cannot take part."""
        for monitor in list(self._monitors.values()):
            if (heartbeat := monitor.latest) and not heartbeat.drained:
                with contextlib.suppress(RendezvousError):  # It gets a SIGTERM in the end.
                    await Job(heartbeat.url, heartbeat.run_id).drain(heartbeat.node_id)
