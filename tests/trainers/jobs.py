"""Starts the processes of one training job, and reads what they have done."""

import collections
import json
import signal
import time

import torch

from asyncrdzv import Job as Observer
from asyncrdzv._runtime import bridge
from tests.torch.zygote import eventually


class Job:
    def __init__(self, zygote, url, folder, script):
        self.url, self.folder, self._zygote, self._script = url, folder, zygote, script
        self._processes = {}
        folder.mkdir()

    def run(self, name, code, env=None):
        env = {"NAME": name, "GLOO_SOCKET_IFNAME": "lo", **(env or {})}
        code = f"from tests.trainers.exits import run_and_exit; run_and_exit({code!r})"
        self._processes[name] = self._zygote.start(code, stem=self.folder / name, env=env)
        return self._processes[name]

    def check(self, code):
        """Run code that asserts by itself. It may train many times, so only pytest times it out."""
        process = self.run("check", code)
        while process.poll() is None:
            time.sleep(0.02)
        assert process.poll() == 0, process.output[-20_000:]
        return process.output

    def alone(self, name="alone", **options):
        """Train in one process with no launcher, and return its result."""
        self.run(name, self._main(options))
        return self.results(name)[0]

    def in_process(self, name, least=2, most=3, last_call=60, env=None, **options):
        code = (
            "from asyncrdzv import BlockingRendezvous\n"
            f"rendezvous = BlockingRendezvous({self.url!r}, run_id='job', min_nodes={least}, "
            f"max_nodes={most}, last_call={last_call}, lease_ttl=60)\n"
        )
        return self.run(name, code + self._main(options, "rendezvous"), env)

    def launch(self, way, name, least=2, most=3, last_call=60, **options):
        """`way` is `torchrun`, `run` or `run --in-process`."""
        rendezvous = "BlockingRendezvous.from_env()" if "--in-process" in way else None
        code = f"from asyncrdzv import BlockingRendezvous\n{self._main(options, rendezvous)}"
        return self.launch_code(way, name, code, least, most, last_call)

    def launch_code(self, way, name, code, least, most, last_call=60):
        settings = (way, self.url, least, most, last_call, code)
        return self.run(name, f"from tests.trainers.agent import agent; agent(*{settings!r})")

    def order(self, *names):
        for name in names:
            (self.folder / name).touch()

    def release(self, step):
        (self.folder / f"hold-{step}").unlink()

    def wait_for_step(self, step, world_size):
        def ranks():
            assert any(each.poll() is None for each in self._processes.values()), self.outputs()
            here = [each for each in self.diary() if each["step"] == step]
            return {each["rank"] for each in here if each["world_size"] == world_size}

        eventually(lambda: len(ranks()) == world_size, self.outputs)

    def status(self):
        return bridge.block(Observer(self.url, "job").status())

    def diary(self):
        path = self.folder / "diary"
        lines = path.read_text().splitlines(keepends=True) if path.exists() else []
        return [json.loads(line) for line in lines if line.endswith("\n")]

    def steps(self):
        """For each step, its entries by world size, in the order in which those first took it."""
        steps = collections.defaultdict(dict)
        for entry in self.diary():
            steps[entry["step"]].setdefault(entry["world_size"], []).append(entry)
        return [steps[step] for step in range(len(steps))]

    def results(self, *names):
        for name in names:
            assert self._processes[name].wait() == 0, self.outputs()
        return [torch.load(self.folder / f"{name}.pt") for name in names]

    def outputs(self, *names):
        names = names or self._processes
        return "\n".join(f"--- {name}\n{self._processes[name].output[-5000:]}" for name in names)

    def close(self):
        for hold in self.folder.glob("hold-*"):
            hold.unlink()
        for process in self._processes.values():
            process.send_signal(signal.SIGKILL)
            process.wait()

    def _main(self, options, rendezvous=None):
        return (
            f"from tests.trainers.{self._script} import main\n"
            f"main({str(self.folder)!r}, {rendezvous}, **{options!r})"
        )
