"""What is known of a worker that has failed, and how the launcher's output ends."""

import json
import re
import signal
import socket
from pathlib import Path
from typing import NamedTuple

from attrs import frozen

from asyncrdzv._runtime.text import printable

#: Causes: a worker has failed by itself, or may have been taken down by a peer.
OWN, PEER = "own", "peer"
_LONGEST_TRACEBACK = 20_000
#: An error in a traceback, as gloo, NCCL, a store, a socket or `run_elastic` raise for a lost peer.
_LOST_PEER = re.compile(
    r"^(?!\s).*(\bpeers?\b|Dist(Network|Backend|Store)Error|gloo/|Gloo |NCCL (error|communicator)"
    r"|Connection(Reset|Aborted)Error|BrokenPipeError|EOFError|StaleRoundError|StoreTimeoutError)",
    re.MULTILINE,
)
_OWN_SIGNALS = signal.SIGKILL, signal.SIGSEGV, signal.SIGILL, signal.SIGBUS, signal.SIGFPE


class Uncaught(NamedTuple):
    """An error file, as torch's `record` decorator and our hook write it."""

    at: float
    message: str
    traceback: str

    @classmethod
    def read(cls, path: Path) -> "Uncaught | None":
        try:
            said = json.loads(path.read_bytes())["message"]
            stack = str(said["extraInfo"]["py_callstack"])
            return cls(path.stat().st_mtime, str(said["message"]), stack[-_LONGEST_TRACEBACK:])
        except (OSError, ValueError, LookupError, TypeError):
            return None


@frozen(kw_only=True)
class Failure:
    """One worker's bad end."""

    #: `None` if it never had one.
    rank: int | None
    local_rank: int
    pid: int
    #: Such as "exited with 1".
    how: str
    #: As from `time.time()`.
    at: float
    #: No peer's failure can have led to it.
    is_its_own: bool
    uncaught: Uncaught | None
    #: Its exit code or minus its signal. `None` if it has not ended, or the launcher has killed it.
    status: int | None = None
    #: The seconds from its start to `at`.
    ran_for: float = 0

    @property
    def cause(self) -> str:
        """`OWN`, `PEER`, or for an exit with no traceback, its code."""
        if self.uncaught:
            return PEER if _LOST_PEER.search(self.uncaught.traceback) else OWN
        if self.status and 0 < self.status < 128:
            return f"exit {self.status}"
        # A shell gives 128 + N for a program that signal N has ended.
        return OWN if self.status and abs(self.status) % 128 in _OWN_SIGNALS else PEER

    def __str__(self) -> str:
        who = f"local rank {self.local_rank}" if self.rank is None else f"rank {self.rank}"
        said = f": {self.uncaught.message}" if self.uncaught else ""
        return f"the worker of {who} {self.how}{said}"

    def report(self) -> str:
        where = f"local rank {self.local_rank}, pid {self.pid}, on {socket.gethostname()}"
        who = "a worker with no rank" if self.rank is None else f"rank {self.rank}"
        headline = f"the first failure: {who} ({where}) {self.how}"
        return f"{headline}\n{self.uncaught.traceback}" if self.uncaught else headline


class HostFailedError(Exception):
    """The launcher gives up. Its text says why, and the first failure's report follows that."""

    def __init__(self, why: str, report: str = "") -> None:
        # A report may have come from another host.
        lines = (printable(line.expandtabs()) for line in f"{why}\n{report}".strip().split("\n"))
        super().__init__("\n".join(lines))


class UnhealthyError(HostFailedError):
    """The host has failed its health check."""


class JobFailedError(HostFailedError):
    """The script has failed on every host, and so all launchers give up."""


def first_error(error: BaseException) -> BaseException:
    """The error itself, or the first one within nested groups."""
    return first_error(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else error
