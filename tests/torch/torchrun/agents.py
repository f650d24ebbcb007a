"""Real torchrun agents, whose workers are puppets of the test."""

import contextlib
import json
import select
import signal
import sys
from pathlib import Path

import pytest

import asyncrdzv
from asyncrdzv._runtime import bridge
from tests.torch.zygote import Zygote, eventually, private_listener

PUPPET = Path(__file__).with_name("puppet.py")
TORCHRUN = "from torch.distributed.run import main; main()"


class Worker:
    def __init__(self, connection, env):
        self.connection, self.env = connection, env
        self.rank = int(env["RANK"])
        self.restarts = int(env["TORCHELASTIC_RESTART_COUNT"])
        self.master = (env["MASTER_ADDR"], int(env["MASTER_PORT"]))

    @property
    def alive(self):
        poller = select.poll()
        poller.register(self.connection, select.POLLIN)
        return not poller.poll(0)

    def exit(self, status):
        with contextlib.suppress(ConnectionError):
            self.connection.sendall(str(status).encode())
        eventually(lambda: not self.alive)


class Agents:
    def __init__(self, zygote, folder, url):
        self.url, self._zygote, self._folder = url, zygote, folder
        self._listener, self._address = private_listener()
        self._listener.setblocking(False)
        self._agents, self._workers, self._reported = [], [], set()

    def start(self, nnodes, *, nproc=1, conf="", prelude="", env=None, **flags):
        """Start an agent. A flag whose value is None is left out."""
        flags = {"rdzv_endpoint": self.url, "rdzv_id": "job", "max_restarts": 0, **flags}
        name = f"agent{len(self._agents)}"
        agent = self._zygote.start(
            f"{prelude}\n{TORCHRUN}",
            "--rdzv-backend=asyncrdzv",
            f"--nnodes={nnodes}",
            f"--nproc-per-node={nproc}",
            f"--rdzv-conf={conf}",
            f"--log-dir={self._folder / name}",
            *(f"--{flag}={value}" for flag, value in flags.items() if value is not None),
            "--no-python",
            *(sys.executable, "-IS", PUPPET, self._address),
            stem=self._folder / name,
            env={"AGENT": name, **(env or {})},
        )
        agent.name, agent.nproc = name, nproc
        self._agents.append(agent)
        return agent

    def world(self, *agents):
        """Wait until just these agents run new workers together. Returns those, agent by agent."""

        def formed():
            self._accept()
            for agent in agents:
                assert agent.poll() is None, self.outputs()
            workers = [
                worker
                for agent in agents
                for worker in self._workers
                if worker.env["AGENT"] == agent.name
                and worker.alive
                and worker not in self._reported
            ]
            size = sum(agent.nproc for agent in agents)
            return (
                len(workers) == size
                and {worker.env["WORLD_SIZE"] for worker in workers} == {str(size)}
                and len({worker.master for worker in workers}) == 1
                and workers
            )

        workers = eventually(formed, self.outputs)
        assert sorted(worker.rank for worker in workers) == list(range(len(workers)))
        self._reported.update(workers)
        return workers

    def complete(self, workers, *agents):
        for worker in workers:
            worker.exit(0)
        assert [agent.wait() for agent in agents] == [0] * len(agents), self.outputs()

    def workers_of(self, agent):
        """All that it has ever started."""
        self._accept()
        return [worker for worker in self._workers if worker.env["AGENT"] == agent.name]

    def status(self):
        return bridge.block(asyncrdzv.Job(self.url, "job").status())

    def wait_for_spares(self, count):
        eventually(lambda: len(self.status().spares) == count, self.outputs)

    def outputs(self):
        return "\n".join(f"--- {agent.name}\n{agent.output}" for agent in self._agents)

    def close(self):
        for agent in self._agents:
            agent.send_signal(signal.SIGKILL)
            agent.wait()
        # Workers outlive a killed agent, but not their connection.
        self._listener.close()
        for worker in self._workers:
            worker.connection.close()

    def _accept(self):
        with contextlib.suppress(BlockingIOError):
            while True:
                connection, _ = self._listener.accept()
                with connection.makefile() as stream:
                    line = stream.readline()
                if line.endswith("\n"):
                    self._workers.append(Worker(connection, json.loads(line)))
                else:
                    connection.close()


@pytest.fixture(scope="module")
def zygote():
    with Zygote() as zygote:
        yield zygote


@pytest.fixture
def agents(zygote, tmp_path, url):
    with contextlib.closing(Agents(zygote, tmp_path, url)) as agents:
        yield agents
