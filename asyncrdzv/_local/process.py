"""One etcd process, and whether it has started."""

import contextlib
import json
import os
import platform
import signal
import subprocess
import time
from collections.abc import Callable, Sequence

from asyncrdzv._local.guard import Guard
from asyncrdzv._runtime.time import Deadline
from asyncrdzv.errors import RendezvousError

START_SECONDS = 60.0
POLL_SECONDS = 0.01

# What etcd logs once its port is open, and once it also has a leader.
_LISTENING = "now serving peer/client/metrics"
_SERVING = "serving client traffic"
#: After this line it takes no calls, and may take seconds to exit.
_SIGNALLED = b"received signal; shutting down"


class EtcdProcess:
    """One server's command and its latest process, which ends with `guard`."""

    def __init__(
        self, guard: Guard, name: str, url: str, command: Sequence[str], quorum: Callable[[], bool]
    ) -> None:
        self._guard = guard
        self.url = url
        self._command = command
        self._quorum = quorum
        self.log = guard.folder / f"{name}.log"
        self._paused = False
        self._process = self._spawn()

    @property
    def pid(self) -> int:
        return self._process.pid

    def kill(self) -> None:
        self._process.kill()
        self._process.wait()

    def pause(self) -> None:
        if self.running:
            self._paused = True
            self._process.send_signal(signal.SIGSTOP)
            with contextlib.suppress(ChildProcessError):
                os.waitpid(self.pid, os.WUNTRACED)  # Its threads stop a moment after the signal.

    def resume(self) -> None:
        self._process.send_signal(signal.SIGCONT)
        self._paused = False

    def restart(self) -> None:
        self.kill()
        self._process = self._spawn()
        self._paused = False
        deadline = Deadline(START_SECONDS)
        while not self.started(deadline):
            time.sleep(POLL_SECONDS)

    @property
    def running(self) -> bool:
        return self._process.poll() is None and not self._paused

    def is_ending(self) -> bool:
        """Whether it has exited, or has been told to by a signal since the last call."""
        with contextlib.suppress(FileNotFoundError), self.log.open("rb") as log:
            log.seek(self._log_read)
            news = log.read()
            self._log_read += news.rfind(b"\n") + 1
            if _SIGNALLED in news:
                return True
        return self._process.poll() is not None

    def _spawn(self) -> subprocess.Popen[bytes]:
        self._log_read = 0
        for socket in self._guard.folder.glob(f"{self.log.stem}-*:0"):
            socket.unlink()  # A killed etcd leaves its clients' socket, and cannot bind it again.
        # etcd reads every flag from ETCD_* too, and would send its peer traffic to a proxy.
        env = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith("ETCD_") and not name.lower().endswith("_proxy")
        }
        if platform.machine() in ("aarch64", "arm64"):
            env["ETCD_UNSUPPORTED_ARCH"] = "arm64"  # etcd 3.4 refuses to start without it.
        try:
            return self._guard.spawn(self._command, env, self.log)
        except OSError as error:
            raise RendezvousError(f"could not run {self._command[0]}: {error}") from None

    def started(self, deadline: Deadline) -> bool:
        """Whether it has come as far as it can. Raises if it exited or the deadline has passed."""
        if self._process.poll() is not None:
            raise self.wait_for_exit()
        if (_SERVING if self._quorum() else _LISTENING) in self._output():
            return True
        if deadline.passed:
            raise self._failure(f"did not start within {deadline.seconds:g} s")
        return False

    def wait_for_exit(self) -> RendezvousError:
        """Wait for it to end, and say why it did."""
        status = self._process.wait()
        if status < 0:
            return RendezvousError(f"{self._command[0]} was ended by signal {-status}")
        return self._failure(f"exited with status {status}")

    def _output(self) -> str:
        try:
            return self.log.read_text(errors="replace")
        except FileNotFoundError:
            return ""

    def _failure(self, what: str) -> RendezvousError:
        return RendezvousError(f"{self._command[0]} {what}: {_cause(self._output())}")


def _cause(output: str) -> str:
    """The line of etcd's output that says why it stopped."""
    lines = output.strip().splitlines() or ["it printed nothing; is it etcd 3.4 or later?"]
    for line in reversed(lines):
        try:
            record = json.loads(line)
            return ": ".join([record["msg"], *filter(None, [record.get("error")])])
        except (ValueError, TypeError, KeyError):
            continue
    return lines[0]  # A bad flag is named first, and the usage follows.
