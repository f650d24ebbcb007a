"""The training that goodput.py disturbs: `goodput_worker.py WAY FOLDER [LIGHTHOUSE]`.

It imports only what its way needs, since the time that it takes to start is measured.
"""

import json
import os
import socket
import sys
import time
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

WIDTH, LAYERS, BATCH = 256, 4, 8
#: Stands for a step's work on a GPU, during which the cores are free.
SLEEP = 0.2
PATIENCE = 2
#: The best interval is the root of twice what one costs times the time between restarts.
STEPS_PER_CHECKPOINT = 2


class Training:
    """Notes each step that it has made. It hangs if there is a file `hang-<its host>`."""

    def __init__(self, folder):
        self._folder, self._host = Path(folder), socket.gethostname()
        self._model = torch.nn.Sequential(*(torch.nn.Linear(WIDTH, WIDTH) for _ in range(LAYERS)))
        self._optimizer = torch.optim.AdamW(self._model.parameters())

    def restarts(self):
        """A plain script for torchrun."""
        dist.init_process_group("gloo", timeout=timedelta(seconds=10))
        file, done = self._folder / "checkpoint", 0
        if file.exists():
            saved = torch.load(file)
            self._model.load_state_dict(saved["model"])
            self._optimizer.load_state_dict(saved["optimizer"])
            done = saved["done"]
        model = DistributedDataParallel(self._model)
        dist.group.WORLD.set_timeout(timedelta(seconds=PATIENCE))
        while True:
            self._backward(model)
            self._optimizer.step()
            self._note(done := done + 1, dist.get_world_size())
            if done % STEPS_PER_CHECKPOINT == 0 and dist.get_rank() == 0:
                parts = {"model": self._model, "optimizer": self._optimizer}
                saved = {name: part.state_dict() for name, part in parts.items()} | {"done": done}
                torch.save(saved, partial := self._folder / f"partial-{os.getpid()}")
                partial.replace(file)

    def in_process(self):
        from asyncrdzv import BlockingRendezvous
        from asyncrdzv.torch import ElasticState, run_elastic

        def train(membership, state):
            model = DistributedDataParallel(self._model, init_sync=False)
            while True:
                self._backward(model)
                self._optimizer.step()
                state.step += 1
                state.commit()
                self._note(state.step, membership.world_size)

        state = ElasticState(model=self._model, optimizer=self._optimizer, step=0)
        run_elastic(BlockingRendezvous.from_env(), train, state, hang_timeout=PATIENCE)

    def torchft(self, lighthouse):
        from tests.benchmarks.torchft_loop import steps

        parts = self._model, self._optimizer, self._backward
        for step, _, size in steps(*parts, lighthouse, self._host, PATIENCE):
            self._note(step, size)

    def _backward(self, model):
        if (order := self._folder / f"hang-{self._host}").exists():
            order.unlink()
            time.sleep(3600)
        time.sleep(SLEEP)
        self._optimizer.zero_grad()
        model(torch.randn(BATCH, WIDTH)).square().mean().backward()

    def _note(self, step, size):
        facts = {"step": step, "size": size, "sum": self._model[-1].bias.sum().item()}
        entry = {"node": self._host, "kind": "step", "time": time.monotonic(), **facts}
        with (self._folder / "journal").open("a") as file:
            file.write(json.dumps(entry) + "\n")


if __name__ == "__main__":
    way, folder, *more = sys.argv[1:]
    getattr(Training(folder), way)(*more)
