"""examples/supervisor.py, with real workers."""

import asyncio
import contextlib
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import psutil

from asyncrdzv import Job

EXAMPLE = Path(__file__).parents[2] / "examples" / "supervisor.py"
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

    def end(self):
        """Its exit code, once it and all its workers have gone."""
        self.output += self.process.stdout.read()
        assert "Traceback" not in self.output
        code = self.process.wait()
        workers = map(int, re.findall(r"process (\d+)", self.output))
        assert not any(map(psutil.pid_exists, workers))
        return code


@contextlib.contextmanager
def supervisor(url, *argv):
    with subprocess.Popen(
        [sys.executable, EXAMPLE, "--workers=2", *argv],
        env={**os.environ, "ASYNCRDZV_URL": url},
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
        assert f"{job}: worker-0.0 exited with -9; replacing it" in run.output
        assert f"{job}: round 2: worker-1.0, worker-0.1" in run.output
        # The survivor may hear of the death before it hears that the last barrier was complete.
        assert re.search(f"{job}: working from step [23]", run.output)
        assert f"{job}: finished" in run.output


def test_a_frozen_worker_that_loses_its_place_is_killed_and_replaced(url):
    with supervisor(url, "gpt", ENDLESS) as run:
        run.expect("round 1")
        os.kill(int(run.expect(r"worker-1\.0 as process (\d+)")[1]), signal.SIGSTOP)
        asyncio.run(Job(url, "gpt").evict("worker-1.0"))
        run.expect("worker-1.0 exited with -9")
        run.expect("round 2: worker-0.0, worker-1.1")
        asyncio.run(Job(url, "gpt").finish())
        assert run.end() == 0


def test_a_job_without_restarts_fails_alone_and_sigterm_ends_the_rest(url):
    with supervisor(url, "gpt", "bert", ENDLESS, "--max-restarts=0") as run:
        run.expect("gpt: round 1")
        run.expect("bert: round 1")
        os.kill(int(run.expect(r"gpt: started worker-1\.0 as process (\d+)")[1]), signal.SIGKILL)
        run.expect("gpt: .* no restarts are left")
        run.expect("gpt: failed")
        status = asyncio.run(Job(url, "bert").status())
        assert (status.state, len(status.nodes)) == ("current", 2)
        run.process.terminate()
        assert run.end() == 1
