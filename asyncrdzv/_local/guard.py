"""A temporary folder and child processes that end with this process, however it ends."""

import os
import shutil
import socket
import subprocess
import tempfile
import threading
from collections.abc import Sequence
from pathlib import Path

from asyncrdzv._runtime import bridge
from asyncrdzv.errors import RendezvousError

# The children join this shell's process group, which a Ctrl-C for ours does not reach. Its `read`
# returns when the kernel closes our end of the pipe. PDEATHSIG would not do: it fires when the
# spawning thread ends, and removes no folder. Nor would Python, which `pkill python` kills too.
_WATCHDOG = """\
trap '' HUP INT QUIT TERM USR1 USR2
read -r _
rm -rf -- "$1" || rm -rf -- "$1"
kill -s KILL 0
"""

_open: set["Guard"] = set()


class Guard:
    """Owns a folder, reserved ports, and the processes that run in the folder."""

    def __init__(self) -> None:
        self.folder = Path(tempfile.mkdtemp(prefix="asyncrdzv-etcd-"))
        self._lock = threading.RLock()
        self._children: list[subprocess.Popen[bytes]] = []
        self._ports: list[socket.socket] = []
        self._watchdog = subprocess.Popen(
            ["/bin/sh", "-c", _WATCHDOG, "asyncrdzv-watchdog", self.folder],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            bufsize=0,
            cwd="/",
            env={"PATH": os.environ.get("PATH", "") + os.pathsep + os.defpath},
            process_group=0,
        )
        _open.add(self)

    @property
    def open(self) -> bool:
        """False once closed, and in a forked child."""
        return self in _open

    def reserve_port(self) -> int:
        """A free port that the kernel gives to nobody else, even while its server is down.

        A server that asks for it with SO_REUSEADDR, as etcd does, gets it, because this socket
        never listens. Until then, connections are refused.
        """
        holder = socket.socket()
        self._ports.append(holder)
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("", 0))
        port: int = holder.getsockname()[1]
        return port

    def spawn(
        self, command: Sequence[str], env: dict[str, str], log: Path
    ) -> subprocess.Popen[bytes]:
        with self._lock:
            if not self.open:
                raise RendezvousError("this LocalEtcd was stopped, or belongs to a parent process")
            with log.open("wb") as output:
                child = subprocess.Popen(
                    command,
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                    cwd=self.folder,
                    env=env,
                    process_group=self._watchdog.pid,
                )
            self._children = [*(c for c in self._children if c.poll() is None), child]
            return child

    def close(self) -> None:
        if not self.open:
            return
        with self._lock:
            for child in self._children:
                child.kill()
            for child in self._children:
                child.wait()
            shutil.rmtree(self.folder, ignore_errors=True)
            self._watchdog.kill()
            self._watchdog.wait()
            self.let_go()

    def let_go(self) -> None:
        """Stop owning anything, and leave it as it is."""
        _open.discard(self)
        assert self._watchdog.stdin
        self._watchdog.stdin.close()
        for holder in self._ports:
            holder.close()
        for child in (self._watchdog, *self._children):
            child.poll()  # After a fork: learn that it is not ours, and so never signal or warn.


def _close_all() -> None:
    for guard in list(_open):
        guard.close()


def _after_fork() -> None:
    for guard in list(_open):
        guard.let_go()


bridge.servers.add(_close_all)
os.register_at_fork(after_in_child=_after_fork)
