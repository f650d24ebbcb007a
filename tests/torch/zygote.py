"""Starts Python processes that have torch imported already, by forking one that has.

Unlike multiprocessing's children they end as any program does, with exit handlers and a status.
"""

import contextlib
import gc
import importlib
import json
import os
import signal
import socket
import subprocess
import sys
import time
import uuid
from pathlib import Path

PATIENCE = 150


def eventually(condition, explain=lambda: ""):
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < deadline, f"waited in vain\n{explain()}"
        time.sleep(0.02)
    return result


def private_listener():
    """A listener, and its name among Linux's abstract sockets.

    On a TCP port it would get the calls of other tests' nodes to whatever had that port before.
    """
    name = uuid.uuid4().hex
    return socket.create_server(f"\0{name}", family=socket.AF_UNIX), name


class Process:
    def __init__(self, pid, stem):
        self.pid = pid
        self._log, self._status = Path(f"{stem}.log"), Path(f"{stem}.status")

    @property
    def output(self):
        return self._log.read_text()

    def poll(self):
        return int(self._status.read_text()) if self._status.exists() else None

    def wait(self):
        eventually(lambda: self.poll() is not None, lambda: self.output)
        return self.poll()

    def wait_for_output(self, text):
        eventually(lambda: text in self.output, lambda: self.output)

    def send_signal(self, number):
        if self.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)


class Zygote:
    def __init__(self, *modules):
        """`modules` are imported beforehand too."""
        self._modules = modules

    def __enter__(self):
        self._server = subprocess.Popen(
            [sys.executable, "-P", __file__, *self._modules],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env={**os.environ, "OMP_NUM_THREADS": "1", "PYTHONUNBUFFERED": "1"},
        )
        return self

    def __exit__(self, *_):
        self._server.communicate()

    def start(self, code, *args, stem, env=None):
        """Like `python -c code *args`, with its output and status in files named after `stem`."""
        Path(f"{stem}.log").touch()
        request = {"code": code, "args": list(map(str, args)), "env": env or {}, "stem": str(stem)}
        print(json.dumps(request), file=self._server.stdin, flush=True)
        return Process(int(self._server.stdout.readline()), stem)


def serve():
    """Returns a request in each child, and None in the server once its input has ended."""
    for line in sys.stdin:
        request = json.loads(line)
        if os.fork():
            continue
        # This middle process stays to record the status.
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        if not (pid := os.fork()):
            return request
        print(pid, flush=True)
        os.close(1)
        status = Path(f"{request['stem']}.partial")
        status.write_text(str(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])))
        status.rename(f"{request['stem']}.status")
        os._exit(0)
    return None


if __name__ == "__main__":
    gc.disable()  # The imports are faster without it.
    import torch.distributed.run  # noqa: F401

    import asyncrdzv.torch._torchrun.handler  # noqa: F401

    sys.path.append(str(Path(__file__).parents[2]))
    for module in sys.argv[1:]:
        importlib.import_module(module)
    gc.freeze()
    gc.enable()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    if request := serve():
        log = os.open(f"{request['stem']}.log", os.O_WRONLY | os.O_APPEND)
        os.dup2(log, 1)
        os.dup2(log, 2)
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.environ.update(request["env"])
        sys.argv = ["-c", *request["args"]]
        exec(request["code"], {"__name__": "__main__"})
