"""The mode for `run_elastic`: each worker is a node, and only bad ones are replaced."""

import contextlib
import secrets
import signal

from asyncrdzv._agent import restart_policy
from asyncrdzv._job import Job
from asyncrdzv._launcher.context import LauncherContext
from asyncrdzv._launcher.failure import HostFailedError
from asyncrdzv._launcher.keeper import WorkerKeeper
from asyncrdzv._rendezvous import Rendezvous, environment
from asyncrdzv._rendezvous.node.heartbeat import Heartbeat
from asyncrdzv._runtime import handle_of
from asyncrdzv.errors import ConfigError, RendezvousError


class InProcess(WorkerKeeper):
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
            options={"host": context.options.local_addr, **context.conf.options},
        )
        # What the workers would refuse is refused here, once.
        last = {**variables, "LOCAL_RANK": str(context.size - 1)}
        config = handle_of(environment.build(Rendezvous, last, {})).config
        super().__init__(context, variables)
        restart_policy.warn_of_no_restarts(config, context.options.max_restarts)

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
