"""Whether a thread that does not move is at work all the same, as far as Linux's `/proc` shows."""

import contextlib
import re
import threading
from collections import deque
from pathlib import Path
from typing import NamedTuple

import psutil

_THREADS = Path("/proc/self/task")
#: The background loop and the threads that do the watching. A checkpoint's writer is not one.
_WATCHERS = re.compile("asyncrdzv(_|$)")


class _Usage(NamedTuple):
    """What a thread or a process has used since it began."""

    #: CPU time, in hundredths of a second.
    ticks: float = 0
    #: Read and written. Most traffic on sockets is not counted here, and shows as wake-ups.
    bytes: float = 0
    wake_ups: float = 0


#: The number of looks over which use adds up.
_WINDOW = 10
#: The least use that counts as work. A loader's idle workers wake every 5 s, and stay below it.
_SOME_WORK = _Usage(ticks=3, bytes=1, wake_ups=10)
#: For the other threads, since those of gloo, NCCL and gRPC are never quite still.
_HARD_WORK = _Usage(ticks=100, bytes=2**20, wake_ups=float("inf"))


class WorkMeter:
    """Watches one thread of this process, the process's children, and its other threads."""

    def __init__(self, thread: int) -> None:
        """`thread` is a native id."""
        self._thread = thread
        #: What the looks have found, from the last sign of work on.
        self._recent = deque[dict[Path, _Usage]]([{}], maxlen=_WINDOW)

    def has_worked(self, *, waits_for_a_thread: bool) -> bool:
        """Whether there is a sign of work since the last one. If it cannot tell, there is.

        Other Python threads count only if this one `waits_for_a_thread`. It may block.
        """
        try:
            limits = self._limits(waits_for_a_thread)
        except (OSError, psutil.Error):
            return True
        now, active = {}, False
        for folder in limits:
            with contextlib.suppress(OSError):  # It has ended.
                state, now[folder] = _read(folder)
                # It waits for a disk, as in the `fsync` of a large file, or for a core.
                active |= state == "D" or (state == "R" and limits[folder] is _SOME_WORK)
        before = self._recent[0]
        if worked := active or any(
            new - old >= least
            for folder, usage in now.items()
            for new, old, least in zip(
                usage, before.get(folder, _Usage()), limits[folder], strict=True
            )
        ):
            self._recent.clear()
        self._recent.append(now)
        return worked or not now

    def _limits(self, waits_for_a_thread: bool) -> dict[Path, _Usage]:
        ignored = {
            str(each.native_id)
            for each in threading.enumerate()
            if _WATCHERS.match(each.name) or not waits_for_a_thread
        }
        others = (each for each in _THREADS.iterdir() if each.name not in ignored)
        children = (Path(f"/proc/{each.pid}") for each in psutil.Process().children(recursive=True))
        own = _THREADS / str(self._thread), *children
        return dict.fromkeys(others, _HARD_WORK) | dict.fromkeys(own, _SOME_WORK)


def _read(folder: Path) -> tuple[str, _Usage]:
    """A thread's or a process's state, as `ps` shows it, and its use."""
    stat = (folder / "stat").read_bytes().rpartition(b")")[2].split()
    wake_ups = re.findall(rb"\nvoluntary_ctxt_switches:\s*(\d+)", (folder / "status").read_bytes())
    moved = []
    with contextlib.suppress(OSError):  # Not every kernel counts, and `sudo` hides it.
        moved = re.findall(rb"[rw]char: (\d+)", (folder / "io").read_bytes())
    return stat[0].decode(), _Usage(*(sum(map(int, x)) for x in (stat[11:13], moved, wake_ups)))
