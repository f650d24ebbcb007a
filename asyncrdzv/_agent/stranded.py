"""Workers that put off SIGTERM to save together, when one of them has gone.

NCCL raises nothing for a dead peer, so they would wait until the launcher's patience ends. Such a
worker listens on one of Linux's abstract sockets, named after its session, to say what it is.
"""

import contextlib
import os
import signal
import socket
from collections.abc import Collection, Iterator

import psutil

from asyncrdzv._runtime import log

#: The pause between two looks. A worker is killed at the second that finds it stranded.
LOOK_SECONDS = 1.0


@contextlib.contextmanager
def needing_all_peers() -> Iterator[None]:
    """In a worker: the block in which it can save nothing once a peer has gone."""
    with socket.socket(socket.AF_UNIX) as listener:
        with contextlib.suppress(OSError):
            listener.bind(_address(os.getsid(0)))
            listener.listen()
        try:
            yield
        finally:
            with contextlib.suppress(OSError):  # A loader's workers have inherited it.
                listener.shutdown(socket.SHUT_RDWR)


class StrandedWorkers:
    """In a launcher, whose workers each lead a session."""

    def __init__(self) -> None:
        self._suspects: set[int] = set()

    def look(self, pids: Collection[int], *, round_is_broken: bool) -> None:
        lost_a_peer = round_is_broken or not all(map(_lives, pids))
        earlier, self._suspects = self._suspects, {p for p in pids if lost_a_peer and _needs(p)}
        for pid in earlier & self._suspects:
            log.warning("killing the worker with pid %d, which waits in NCCL for a lost peer", pid)
            with contextlib.suppress(ProcessLookupError):
                os.killpg(pid, signal.SIGKILL)


def _address(session: int) -> str:
    return f"\0asyncrdzv-needs-peers-{session}"


def _needs(pid: int) -> bool:
    with socket.socket(socket.AF_UNIX) as caller:
        caller.setblocking(False)
        return _lives(pid) and caller.connect_ex(_address(pid)) == 0


def _lives(pid: int) -> bool:
    with contextlib.suppress(psutil.NoSuchProcess):
        return bool(psutil.Process(pid).status() != psutil.STATUS_ZOMBIE)
    return False
