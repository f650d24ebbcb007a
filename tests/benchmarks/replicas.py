"""The same training under `run_elastic` and under torchft, for pauses.py to disturb."""

import asyncio
import os
import signal
import time

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from asyncrdzv import BlockingRendezvous, Job
from asyncrdzv.torch import ElasticState, run_elastic
from tests.benchmarks import torchft_loop
from tests.hosts.namespace import enter

WIDTH, LAYERS, BATCH = 1024, 4, 8
MIN_NODES, MAX_NODES = 2, 3
#: Stands for a step's work on a GPU, during which the cores are free.
SLEEP = 0.1
COLLECTIVE_SECONDS, STRAGGLER_SECONDS = 2, 1


class OnHost:
    def __init__(self, host):
        enter(host.pid)
        os.environ.pop("GLOO_SOCKET_IFNAME", None)
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        os.dup2(1, 2)


class Server(OnHost):
    """Runs on etcd's host."""

    def status(self, url):
        return asyncio.run(Job(url, "job").status())

    def tcp_store(self):
        """Start the one that c10d's agents meet at. Returns its port."""
        self._store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
        return self._store.port

    def lighthouse(self, tuned=True):
        """Start torchft's, if `tuned` with its least time for silence. Returns its port."""
        from torchft.coordination import LighthouseServer

        times = {
            "join_timeout_ms": 1000 * STRAGGLER_SECONDS,
            "quorum_tick_ms": 10,
            "heartbeat_timeout_ms": 1000,
        }
        # As in torchft's README. At this class's own 100 ms, one replica is always left behind.
        usual = {"join_timeout_ms": 10_000}
        self._lighthouse = LighthouseServer("[::]:0", MIN_NODES, **times if tuned else usual)
        return self._lighthouse.address().rpartition(":")[2]


class Replica(OnHost):
    """Notes each step that counts. SIGUSR1 makes it hang at the start of the next."""

    def __init__(self, host, journal):
        super().__init__(host)
        self._host, self._journal, self._hangs = host, journal, False
        signal.signal(signal.SIGUSR1, lambda *_: setattr(self, "_hangs", True))
        layers = (torch.nn.Linear(WIDTH, WIDTH) for _ in range(LAYERS))
        self._model = torch.nn.Sequential(*layers)
        self._optimizer = torch.optim.AdamW(self._model.parameters())

    def ready(self):
        pass

    def asyncrdzv(self, url, settings):
        def train(membership, state):
            model = DistributedDataParallel(self._model, init_sync=False)
            while True:
                self._optimizer.zero_grad()
                self._backward(model)
                self._optimizer.step()
                state.step += 1
                try:
                    state.commit()
                finally:  # The commit at which the ranks regroup counts, and does not return.
                    if state.commits == state.step:
                        self._note(state.step, membership.rank, membership.world_size)

        hang_timeout = settings.pop("hang_timeout", None)
        rendezvous = BlockingRendezvous(
            url,
            run_id="job",
            node_id=self._host.name,
            min_nodes=MIN_NODES,
            max_nodes=MAX_NODES,
            last_call=1,
            lease_ttl=2,
            straggler_timeout=STRAGGLER_SECONDS,
            **settings,
        )
        state = ElasticState(model=self._model, optimizer=self._optimizer, step=0)
        # `hang_timeout` takes the place of the collectives' timeout, which must not come first.
        timeout = COLLECTIVE_SECONDS + (hang_timeout or 0)
        run_elastic(rendezvous, train, state, timeout=timeout, hang_timeout=hang_timeout)

    def torchft(self, lighthouse):
        parts = self._model, self._optimizer, self._backward
        for each in torchft_loop.steps(*parts, lighthouse, self._host.address, COLLECTIVE_SECONDS):
            self._note(each.current_step(), each.participating_rank(), each.num_participants())

    def _backward(self, model):
        time.sleep(3600 if self._hangs else SLEEP)
        model(torch.randn(BATCH, WIDTH)).square().mean().backward()

    def _note(self, step, rank, world):
        weights = self._model[-1].bias.sum().item()
        self._journal.note(self._host.name, "step", step=step, rank=rank, world=world, sum=weights)
