"""The training that goodput.py disturbs. torchrun starts it as `goodput_worker.py SETTING FOLDER`.

It imports only what each way needs, since the time that torchrun takes to start it is measured.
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

DEFAULTS, BEST = "defaults", "best"
HOSTS = 3
#: 34 MB of weights, and 101 MB with AdamW's moments. Each host takes a batch in each step.
WIDTH, LAYERS, BATCH = 1024, 8, 8
#: Stands for a step's work on a GPU, during which the cores are free.
SLEEP = 0.5
PATIENCE = 2
_OUR_BEST = {"last_call": 1, "lease_ttl": 2, "unreachable_timeout": 1, "straggler_timeout": 1}
#: The best interval is the root of twice what one costs times the time between restarts.
STEPS_PER_CHECKPOINT = 10


class Training:
    """Notes each step that it has made. It hangs if there is a file `hang-<its host>`."""

    def __init__(self, setting, folder):
        torch.set_num_threads(1)
        self._best, self._folder, self._host = setting == BEST, Path(folder), socket.gethostname()
        self._model = torch.nn.Sequential(*(torch.nn.Linear(WIDTH, WIDTH) for _ in range(LAYERS)))
        self._optimizer = torch.optim.AdamW(self._model.parameters(), fused=True)

    def plain(self, rank):
        url = f"file://{self._folder}/store"
        dist.init_process_group("gloo", init_method=url, rank=rank, world_size=HOSTS)
        self._ddp(saves=False)

    def torchrun(self):
        # The group's first timeout must outlast the differences between the workers' starts.
        dist.init_process_group("gloo", timeout=timedelta(seconds=10) if self._best else None)
        self._ddp(saves=True)

    def _ddp(self, saves):
        file, saved = self._folder / "checkpoint", {"step": 0, "samples": 0}
        parts = {"model": self._model, "optimizer": self._optimizer}
        if file.exists():
            saved = torch.load(file)
            for name, part in parts.items():
                part.load_state_dict(saved.pop(name))
        model = DistributedDataParallel(self._model, gradient_as_bucket_view=True)
        if self._best:
            dist.group.WORLD.set_timeout(timedelta(seconds=PATIENCE))
        while True:
            self._backward(model)
            self._optimizer.step()
            saved["step"] += 1
            saved["samples"] += BATCH * dist.get_world_size()
            self._note(saved["samples"], dist.get_world_size())
            if saves and saved["step"] % STEPS_PER_CHECKPOINT == 0 and dist.get_rank() == 0:
                whole = saved | {name: part.state_dict() for name, part in parts.items()}
                torch.save(whole, partial := self._folder / f"partial-{os.getpid()}")
                partial.replace(file)
            self._wait_for_turn(dist.get_world_size())

    def asyncrdzv(self, url):
        from asyncrdzv import BlockingRendezvous
        from asyncrdzv.torch import ElasticState, run_elastic

        def train(membership, state):
            model = DistributedDataParallel(
                self._model, init_sync=False, gradient_as_bucket_view=True
            )
            while True:
                self._backward(model)
                self._optimizer.step()
                state.samples += BATCH * membership.world_size
                state.commit()
                self._note(state.samples, membership.world_size)
                self._wait_for_turn(membership.world_size)

        state = ElasticState(model=self._model, optimizer=self._optimizer, samples=0)
        times = _OUR_BEST if self._best else {}
        rendezvous = BlockingRendezvous(url, run_id="job", min_nodes=2, max_nodes=HOSTS, **times)
        options = {"hang_timeout": PATIENCE, "copy_weights": False} if self._best else {}
        run_elastic(rendezvous, train, state, **options)

    def torchft(self, lighthouse):
        from tests.benchmarks.torchft_loop import steps

        parts = self._model, self._optimizer, self._backward
        for manager in steps(*parts, lighthouse, self._host, PATIENCE if self._best else None):
            self._note(BATCH * manager.batches_committed(), manager.num_participants())
            self._wait_for_turn(manager.num_participants())

    def _backward(self, model):
        if (order := self._folder / f"hang-{self._host}").exists():
            order.unlink()
            time.sleep(3600)
        time.sleep(SLEEP)
        self._optimizer.zero_grad()
        model(torch.randn(BATCH, WIDTH)).square().mean().backward()

    def _wait_for_turn(self, size):
        if size == HOSTS and (turns := self._folder / "turns").exists():
            with turns.open("rb", buffering=0) as fifo:
                self._write("ready")
                fifo.read(1)

    def _note(self, samples, size):
        self._write("step", samples=samples, size=size, sum=self._model[-1].bias.sum().item())

    def _write(self, kind, **facts):
        entry = {"node": self._host, "kind": kind, "time": time.monotonic(), **facts}
        with (self._folder / "journal").open("a") as file:
            file.write(json.dumps(entry) + "\n")


if __name__ == "__main__":
    Training(*sys.argv[1:]).torchrun()
