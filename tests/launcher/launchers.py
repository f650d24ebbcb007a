"""Real launchers, whose workers are puppets of the test."""

import contextlib
import json
import os
import subprocess
import sys
from pathlib import Path

import psutil

import asyncrdzv
from asyncrdzv._runtime import bridge
from tests.support import ROOT
from tests.torch.zygote import PATIENCE, eventually, private_listener

PUPPET = Path(__file__).with_name("puppet.py")
RUN = [sys.executable, "-m", "asyncrdzv._cli", "run"]
WITHOUT_TORCH = {"PYTHONPATH": f"{Path(__file__).with_name('no_torch')}{os.pathsep}{ROOT}"}


def lives(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


class Worker:
    def __init__(self, connection):
        connection.settimeout(PATIENCE)
        self.connection, self._lines = connection, connection.makefile()
        self.pid, self.env = json.loads(self._lines.readline())
        self.process = psutil.Process(self.pid)
        self.restarts = int(self.env["TORCHELASTIC_RESTART_COUNT"])
        self.local_rank = int(self.env["LOCAL_RANK"])

    @property
    def alive(self):
        return lives(self.process)

    def send(self, expression):
        self.connection.sendall(expression.encode() + b"\n")

    def result(self):
        return json.loads(self._lines.readline())

    def run(self, expression):
        self.send(expression)
        return self.result()

    def end_with(self, expression):
        self.send(expression)
        eventually(lambda: not self.alive)

    def exit(self, status):
        self.end_with(f"sys.exit({status})")

    def close(self):
        self._lines.close()
        self.connection.close()


class Launcher(subprocess.Popen):
    def __init__(self, name, command, log, **options):
        self.name, self._log = name, log
        with log.open("wb") as file:
            super().__init__(list(map(str, command)), stdout=file, stderr=file, **options)

    @property
    def output(self):
        return self._log.read_text()

    def status(self):
        eventually(lambda: self.poll() is not None, lambda: self.output)
        return self.returncode

    def wait_for_output(self, text):
        eventually(lambda: text in self.output, lambda: self.output)

    def family(self):
        return psutil.Process(self.pid).children(recursive=True)

    def standbys(self, count, but=()):
        """Wait until it has so many."""

        def found():
            with contextlib.suppress(psutil.NoSuchProcess):
                waiting = [p for p in self.family() if p.name() == "standby" and p not in but]
                return len(waiting) == count and waiting

        return eventually(found, lambda: self.output)


class Launchers:
    def __init__(self, folder, url):
        self.url, self.folder = url, folder
        self.job = asyncrdzv.Job(url, "job")
        self._listener, address = private_listener()
        self._listener.setblocking(False)
        self.puppet = [PUPPET, address]
        self._launchers, self._workers = [], []

    def start(self, nnodes, *flags, script=None, env=None, before=(), run=RUN):
        name = f"host{len(self._launchers)}"
        flags = (f"--rdzv-endpoint={self.url}", "--rdzv-id=job", f"--nnodes={nnodes}", *flags)
        command = [*before, *run, *flags, *(script or self.puppet)]
        env = {**os.environ, **WITHOUT_TORCH, "LAUNCHER": name, **(env or {})}
        log = self.folder / f"{name}.log"
        self._launchers.append(Launcher(name, command, log, env=env, cwd=self.folder))
        return self._launchers[-1]

    def workers(self, launcher, count=1):
        """Wait for so many new workers of that launcher. Returns them by local rank."""

        def found():
            self._accept()
            new = [w for w in self._workers if w.env["LAUNCHER"] == launcher.name and w.new]
            new = [worker for worker in new if worker.alive]
            assert len(new) == count or launcher.poll() is None, self.outputs()
            return len(new) == count and new

        workers = eventually(found, self.outputs)
        for worker in workers:
            worker.new = False
        return sorted(workers, key=lambda worker: worker.local_rank)

    def world(self, *launchers):
        """One new worker of each, in one round."""
        workers = [self.workers(launcher)[0] for launcher in launchers]
        assert sorted(int(worker.env["RANK"]) for worker in workers) == list(range(len(workers)))
        assert {worker.env["WORLD_SIZE"] for worker in workers} == {str(len(workers))}
        return workers

    def complete(self, workers, *launchers):
        for worker in workers:
            worker.exit(0)
        assert [each.status() for each in launchers] == [0] * len(launchers), self.outputs()

    def ever_started(self, launcher):
        self._accept()
        return [worker for worker in self._workers if worker.env["LAUNCHER"] == launcher.name]

    def status_when(self, holds):
        return eventually(
            lambda: holds(status := bridge.block(self.job.status())) and status, self.outputs
        )

    def history(self):
        return bridge.block(self.job.history())

    def endings(self):
        return [(each.reason, each.host) for past in self.history().rounds for each in past.endings]

    def outputs(self):
        return "\n".join(f"--- {each.name}\n{each.output}" for each in self._launchers)

    def close(self):
        for launcher in self._launchers:
            launcher.kill()
            launcher.wait()
        self._listener.close()
        for worker in self._workers:
            worker.close()

    def _accept(self):
        with contextlib.suppress(BlockingIOError):
            while True:
                connection, _ = self._listener.accept()
                try:
                    self._workers.append(Worker(connection))
                    self._workers[-1].new = True
                except (ValueError, ConnectionError, psutil.NoSuchProcess):  # It was stopped.
                    connection.close()
