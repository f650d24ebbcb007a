"""What is known of a worker that has failed, and how the launcher's output ends."""

import json
import socket
from pathlib import Path
from typing import NamedTuple

from attrs import frozen

from asyncrdzv._runtime.text import printable

_LONGEST_TRACEBACK = 20_000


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
