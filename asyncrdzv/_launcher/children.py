"""The launcher's child processes: their start, their end, and that none outlives the launcher."""

import contextlib
import os
import signal
import subprocess
import time
from collections.abc import AsyncIterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import anyio
import psutil
from anyio.abc import TaskGroup

from asyncrdzv._runtime.time import Deadline
from asyncrdzv.errors import ConfigError

# Each line lists the process groups that live. `read` fails once the kernel has closed the
# launcher's end of the pipe. Nothing here has a name that `pkill python` or `pkill -f asyncrdzv`
# would match.
_GUARD = """\
trap '' HUP INT QUIT TERM USR1 USR2
while read -r line; do groups=$line; done
[ -z "$groups" ] || kill -s KILL -- $groups
rm -rf -- "$SCRATCH"
"""
#: How long what a child has left behind may clean up, as multiprocessing's resource tracker does.
_LEFTOVER_SECONDS = 1.0
#: How long SIGKILL may take. A process that is stuck in a driver never ends.
_KILL_SECONDS = 30.0
_POLL_SECONDS = 0.025


class Child:
    """A process that leads a session of its own, as torchrun's workers do."""

    def __init__(self, process: subprocess.Popen[bytes]) -> None:
        self._process = process
        self.pid = process.pid
        self.ended = anyio.Event()
        #: When its end was noticed, as from `time.time()`.
        self.ended_at = 0.0

    def poll(self) -> int | None:
        """Its exit code, minus the signal that ended it, or `None` while it runs."""
        if self._process.poll() is not None and not self.ended.is_set():
            self.ended_at = time.time()
            self.ended.set()
        return self._process.returncode

    @property
    def is_stopped(self) -> bool:
        """By a signal or a debugger."""
        with contextlib.suppress(psutil.NoSuchProcess):
            stopped = psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP
            return psutil.Process(self.pid).status() in stopped
        return False

    def signal(self, number: int) -> None:
        """Signal it and its children, even if they are stopped."""
        if self.poll() is None:
            _signal_group(self.pid, number)
            _signal_group(self.pid, signal.SIGCONT)

    async def kill(self) -> None:
        self.signal(signal.SIGKILL)
        with anyio.move_on_after(_KILL_SECONDS, shield=True):
            await self.ended.wait()


class Children:
    """Starts processes. Every process group that may have a member is known to the guard."""

    def __init__(self, tasks: TaskGroup, scratch: Path) -> None:
        self._tasks = tasks
        self._scratch = scratch
        self._living: set[Child] = set()
        self._guard = self._start_guard()

    @classmethod
    @contextlib.asynccontextmanager
    async def open(cls, scratch: Path, *, embedded: bool = False) -> AsyncIterator["Children"]:
        """The folder `scratch` is deleted when the block ends, or the launcher.

        An `embedded` launcher is a thread of the user's program. That program's signals and other
        children are not its own, so it polls.
        """
        with (
            contextlib.nullcontext(_ticks()) if embedded
            else anyio.open_signal_receiver(signal.SIGCHLD)
        ) as notices:  # fmt: skip
            async with anyio.create_task_group() as reaper:
                try:
                    async with anyio.create_task_group() as tasks:
                        children = cls(tasks, scratch)
                        reaper.start_soon(children._reap, notices, embedded)
                        yield children
                        for child in children._living:
                            child.signal(signal.SIGKILL)
                        tasks.cancel_scope.deadline = anyio.current_time() + _KILL_SECONDS
                finally:
                    reaper.cancel_scope.cancel()
        children._guard.communicate()

    def start(self, command: Sequence[str], env: Mapping[str, str], **options: Any) -> Child:
        """`options` are those of `subprocess.Popen`."""
        try:
            child = Child(subprocess.Popen(command, env=env, start_new_session=True, **options))
        except OSError as error:
            raise ConfigError(f"cannot run {command[0]!r}: {error.strerror}") from None
        self._living.add(child)
        self._tell_guard()
        self._tasks.start_soon(self._clear_up_after, child)
        return child

    async def _clear_up_after(self, child: Child) -> None:
        """End what it leaves behind: a loader's workers would keep their memory on the GPU."""
        await child.ended.wait()
        _signal_group(child.pid, signal.SIGTERM)
        patience = Deadline(_LEFTOVER_SECONDS)
        while _signal_group(child.pid, 0):
            if patience.passed:
                _signal_group(child.pid, signal.SIGKILL)
                break
            await anyio.sleep(0.02)
        self._living.remove(child)
        self._tell_guard()

    async def _reap(self, notices: AsyncIterator[object], embedded: bool) -> None:
        async for _ in notices:
            for child in self._living:
                child.poll()
            if self._guard.poll() is not None:
                self._guard.communicate()
                self._guard = self._start_guard()
                self._tell_guard()
            if os.getpid() == 1 and not embedded:
                self._reap_orphans()

    def _reap_orphans(self) -> None:
        """A container's first process inherits all whose parents have gone."""
        ours = {self._guard.pid, *(child.pid for child in self._living)}
        for process in psutil.Process().children():
            if process.pid not in ours:
                with contextlib.suppress(ChildProcessError):
                    os.waitpid(process.pid, os.WNOHANG)

    def _start_guard(self) -> subprocess.Popen[bytes]:
        return subprocess.Popen(
            ["/bin/sh", "-c", _GUARD],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            bufsize=0,
            cwd="/",
            env={"PATH": os.defpath, "SCRATCH": str(self._scratch)},
            start_new_session=True,
        )

    def _tell_guard(self) -> None:
        assert self._guard.stdin
        with contextlib.suppress(BrokenPipeError):  # Its successor will be told.
            self._guard.stdin.write(b" ".join(b"-%d" % each.pid for each in self._living) + b"\n")


async def _ticks() -> AsyncIterator[None]:
    while True:
        await anyio.sleep(_POLL_SECONDS)
        yield


def _signal_group(group: int, number: int) -> bool:
    """False if it has no member."""
    try:
        os.killpg(group, number)
    except (ProcessLookupError, PermissionError):
        return False
    return True


def how_it_ended(status: int) -> str:
    if status >= 0:
        return f"exited with {status}"
    with contextlib.suppress(ValueError):
        return f"was killed by {signal.Signals(-status).name}"
    return f"was killed by signal {-status}"
