"""examples/supervisor.py, with real workers."""

import asyncio
import contextlib
import json
import os
import re
import signal
import subprocess
import sys

import psutil
import pytest

from asyncrdzv import Job
from tests.support import ROOT

ENDLESS = "--steps=1000000"


class Running:
    def __init__(self, process):
        self.process = process
        self.output = ""

    def expect(self, pattern):
        while not (match := re.search(pattern, self.output)):
            line = self.process.stdout.readline()
            assert line, self.output
            self.output += line
        return match

    def pids(self, job):
        return json.loads(self.expect(rf"{job}: started processes (.*)")[1])

    def end(self):
        self.output += self.process.stdout.read()
        assert "Traceback" not in self.output
        return self.process.wait()


@contextlib.contextmanager
def supervisor(url, *argv):
    no_torch = str(ROOT / "tests/launcher/no_torch")
    with subprocess.Popen(
        [sys.executable, ROOT / "examples/supervisor.py", "--workers=2", *argv],
        env={**os.environ, "ASYNCRDZV_URL": url, "PYTHONPATH": no_torch},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as process:
        try:
            yield Running(process)
        finally:
            process.terminate()


def test_two_jobs_each_replace_a_crashed_worker_and_resume():
    with supervisor("", "gpt", "bert", "--steps=6", "--crash-at=3") as run:
        assert run.end() == 0
    for job in ("gpt", "bert"):
        # The survivor may hear of the death before it hears that the last barrier was complete.
        assert re.search(f"{job}: round 2 works from step [23]", run.output)
        assert f"{job}: finished after 6 steps" in run.output


@pytest.mark.slow
def test_a_frozen_worker_is_replaced_and_a_job_without_restarts_fails_alone(url):
    with supervisor(url, "gpt", "bert", ENDLESS, "--max-restarts=1") as run:
        run.expect("gpt: round 1")
        run.expect("bert: round 1")
        frozen, other = run.pids("gpt")
        os.kill(frozen, signal.SIGSTOP)
        nodes = asyncio.run(Job(url, "gpt").status()).nodes
        asyncio.run(Job(url, "gpt").evict(nodes[0].node_id))
        run.expect("gpt: round 2")
        assert not psutil.pid_exists(frozen)
        os.kill(other, signal.SIGKILL)
        run.expect("gpt: failed, because .* no restart is left")
        status = asyncio.run(Job(url, "bert").status())
        assert (status.state, len(status.nodes)) == ("current", 2)
