"""One process for the script: first perhaps a standby, and then a worker."""

import asyncio
import contextlib
import json
import os
import socket
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from string import Template
from typing import Any

import anyio

from asyncrdzv._agent import restart_policy
from asyncrdzv._launcher import programs
from asyncrdzv._launcher.children import Child, Children, how_it_ended
from asyncrdzv._launcher.devices import local_rank_variables
from asyncrdzv._launcher.failure import Failure, Uncaught
from asyncrdzv._launcher.logs import WorkerLogs
from asyncrdzv._launcher.options import Options
from asyncrdzv._launcher.waiting import first_of

_HOOK = Path(__file__).with_name("hook")


def obstacle_to_standbys(options: Options) -> str | None:
    """A Python that skipped the hook would run the script at once, with no rank."""
    if options.no_python:
        return "--no-python is given"
    if "PYTHON_EXEC" in os.environ:
        return "PYTHON_EXEC is set"
    if not _hook_is_usable():
        return f"{str(_HOOK)!r} cannot be put on PYTHONPATH"
    return None


def _hook_is_usable() -> bool:
    return _HOOK.is_dir() and os.pathsep not in str(_HOOK)


class Worker:
    """A process that has been told to run the script."""

    def __init__(self, child: Child, local_rank: int, logs: WorkerLogs) -> None:
        self.child = child
        self.local_rank = local_rank
        self.logs = logs
        #: Its latest, if the launcher knows of one.
        self.rank: int | None = None
        self._began = time.time()

    @property
    def has_failed(self) -> bool:
        """One that has raised an error may be slower to exit than those that it takes down."""
        status = self.child.poll()
        return self.logs.error_file.exists() if status is None else status != 0

    def failure(self, how: str | None = None) -> Failure:
        status, uncaught = self.child.poll(), Uncaught.read(self.logs.error_file)
        at = uncaught.at if uncaught else self.child.ended_at
        return Failure(
            rank=self.rank,
            local_rank=self.local_rank,
            pid=self.child.pid,
            how=how or (how_it_ended(status) if status else "raised an error"),
            at=at,
            is_its_own=not uncaught and restart_policy.is_own_fault(status or 0),
            uncaught=uncaught,
            status=None if how else status,
            ran_for=at - self._began,
        )


class WorkerSpec:
    """What all workers of one local rank have in common: their command and most variables."""

    def __init__(
        self, options: Options, children: Children, local_rank: int, env: Mapping[str, str]
    ) -> None:
        self._options = options
        self._children = children
        self._env = {**os.environ, **env, **local_rank_variables(options, local_rank)}
        self._cpus = options.cpus[local_rank] if options.cpus else None
        words = [
            Template(word).safe_substitute(local_rank=local_rank) for word in options.arguments
        ]
        python = [] if options.no_python else [programs.python(), "-u", *["-m"] * options.module]
        self._command = [*python, options.script, *words]

    def start_cold(self, env: Mapping[str, str], logs: WorkerLogs) -> Child:
        with contextlib.ExitStack() as stack:
            files = {n: stack.enter_context(path.open("ab")) for n, path in logs.streams.items()}
            return self._start(env, None, stdout=files.get(1), stderr=files.get(2))

    def start_standby(self) -> "Standby":
        ours, theirs = socket.socketpair()
        with theirs:
            return Standby(self._start({}, theirs.fileno(), pass_fds=[theirs.fileno()]), ours)

    def _start(self, env: Mapping[str, str], channel: int | None, **options: Any) -> Child:
        env = {**self._env, **env}
        if not self._options.no_python and _hook_is_usable():
            path = env.get("PYTHONPATH")
            settings = {"pythonpath": path, "channel": channel, "preload": self._options.preload}
            env["ASYNCRDZV_HOOK"] = json.dumps(settings)
            env["PYTHONPATH"] = os.pathsep.join(filter(None, [str(_HOOK), path]))
        with _running_on(self._cpus):
            return self._children.start(self._command, env, cwd=self._options.cwd, **options)


@contextlib.contextmanager
def _running_on(cpus: set[int] | None) -> Iterator[None]:
    """Bind this thread, and so a process that it starts, from that one's first instruction."""
    if cpus is None:
        yield
        return
    before = os.sched_getaffinity(0)
    os.sched_setaffinity(0, cpus)
    try:
        yield
    finally:
        os.sched_setaffinity(0, before)


class Standby:
    """A process that the hook holds before the script. It can be released before it is ready."""

    def __init__(self, child: Child, channel: socket.socket) -> None:
        self.child = child
        self._channel = channel
        self._channel.setblocking(False)
        #: Set once it has made its imports, or has died.
        self.ready = anyio.Event()
        #: What it could not do, if anything.
        self.problem = ""

    async def follow(self) -> None:
        """Hear what it says, and return once it has ended."""
        with self._channel:
            await first_of(self._listen, self.child.ended.wait)
            self.ready.set()
            await self.child.ended.wait()

    async def _listen(self) -> None:
        said = b""
        with contextlib.suppress(ConnectionError):
            while more := await asyncio.get_running_loop().sock_recv(self._channel, 1 << 16):
                if (said := said + more).endswith(b"\n"):
                    self.problem = str(json.loads(said))
                    return

    def release(self, env: Mapping[str, str], logs: WorkerLogs) -> None:
        order = {"env": dict(env), "streams": {n: str(path) for n, path in logs.streams.items()}}
        with contextlib.suppress(ConnectionError):  # It then counts as a worker that has failed.
            self._channel.sendall(json.dumps(order).encode() + b"\n")
