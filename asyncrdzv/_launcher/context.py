"""What both modes work with."""

import os
import socket
import tempfile
from collections.abc import Awaitable, Callable, Mapping
from pathlib import Path
from signal import Signals
from typing import Any, NoReturn

import anyio
from anyio.abc import TaskGroup
from attrs import define, field

from asyncrdzv._agent.conf import Conf
from asyncrdzv._launcher.children import Children
from asyncrdzv._launcher.failure import UnhealthyError
from asyncrdzv._launcher.health import HealthCheck
from asyncrdzv._launcher.logs import Logs
from asyncrdzv._launcher.options import Options
from asyncrdzv._launcher.worker_group import WorkerGroup
from asyncrdzv._protocol.ranks import NODE_RANK
from asyncrdzv._rendezvous import JobHandle
from asyncrdzv._runtime import bridge
from asyncrdzv._runtime.time import Deadline

_HISTORY_SECONDS = 10.0
#: The path of a Unix socket may have about 100 bytes.
_LONGEST_TEMP_PATH = 60


class StopRequest:
    """The first signal that has asked the launcher to go."""

    def __init__(self) -> None:
        self.signal: Signals | None = None
        self._made = anyio.Event()
        #: Set by a second Ctrl-C.
        self.insisted = anyio.Event()
        #: Set by a second signal of any kind.
        self.repeated = anyio.Event()

    def make(self, number: Signals) -> None:
        if self.signal and number == Signals.SIGINT:
            self.insisted.set()
        self.signal = self.signal or number
        self._made.set()

    async def wait(self) -> None:
        await self._made.wait()


@define(kw_only=True)
class LauncherContext:
    """One launcher's settings and services."""

    options: Options
    conf: Conf
    url: str = field(repr=False)
    job: JobHandle
    #: The number of workers.
    size: int
    #: A folder that only this user can enter, and that goes with the launcher.
    scratch: Path
    children: Children
    health: HealthCheck
    stop: StopRequest
    #: The launcher waits for these before it exits.
    tasks: TaskGroup

    @property
    def name(self) -> str:
        return self.conf.options.get("host") or self.options.local_addr or socket.gethostname()

    @property
    def node_options(self) -> dict[str, Any]:
        """The keyword arguments of this host's nodes."""
        node_rank = self.options.node_rank
        meta = {} if node_rank is None else {"meta": {NODE_RANK: str(node_rank)}}
        return {"host": self.options.local_addr, **meta, **self.conf.options}

    def worker_group(self, env: Callable[[int], Mapping[str, str]]) -> WorkerGroup:
        logs = Logs(self.options, self.job.run_id, self.scratch)
        return WorkerGroup(
            self.options, self.size, env, self.children, logs, self.tasks, self.stop.insisted
        )

    async def stay_out(self, complaint: str, report: str = "") -> NoReturn:
        """Tell the history of a failed health check, and give up."""
        deadline = Deadline(_HISTORY_SECONDS)
        await bridge.call(self.job.note_failed_check(self.name, complaint, deadline))
        raise UnhealthyError(f"this host stays out of {self.job}, because {complaint}", report)


async def run_in_context(
    mode: Callable[[LauncherContext], Awaitable[None]],
    *,
    options: Options,
    embedded: bool = False,
    **fields: Any,
) -> None:
    """Run `mode`, and end all that it has started. `fields` are those of `LauncherContext`."""
    near = len(os.fsencode(tempfile.gettempdir())) <= _LONGEST_TEMP_PATH
    scratch = Path(tempfile.mkdtemp(prefix="asyncrdzv-run-", dir=None if near else "/tmp"))
    failure = None
    async with (
        Children.open(scratch, embedded=embedded) as children,
        anyio.create_task_group() as tasks,
    ):
        health = HealthCheck(options, children)
        context = LauncherContext(
            options=options,
            scratch=scratch,
            children=children,
            health=health,
            tasks=tasks,
            **fields,
        )
        try:
            await mode(context)
        except Exception as error:
            failure = error  # It must not cancel the tasks that show the workers' last lines.
        tasks.cancel_scope.deadline = anyio.current_time() + options.shutdown_timeout + 1
    if failure:
        raise failure
