"""What runs on the hosts. Each takes `(journal, url, name, least, most)` and further settings."""

import contextlib
import ctypes
import os
import signal
import sys
import time

import torch
from torch.nn.parallel import DistributedDataParallel

from asyncrdzv import StaleRoundError
from asyncrdzv.torch import ElasticState, process_group, run_elastic
from tests.hosts import torchrun_worker
from tests.torch.nodes import LONG, die, job, total

GIL_SECONDS = 4


def member(journal, url, name, least, most, **settings):
    """Joins again after each change. SIGUSR1 makes it hold the GIL for a while."""

    def hold_the_gil(*_):
        ctypes.PyDLL(None).sleep(GIL_SECONDS)
        journal.note(name, "released")

    signal.signal(signal.SIGUSR1, hold_the_gil)
    with job(url, least, most, node_id=name, **settings) as rendezvous:
        while True:
            membership = rendezvous.join()
            with contextlib.suppress(StaleRoundError):
                journal.note(name, "round", **_place(membership))
            change = membership.changed()
            nodes = "".join(node.node_id for node in change.nodes)
            journal.note(name, "change", reason=change.reason, nodes=nodes)


def summer(journal, url, name, least, most, **settings):
    """Makes one all-reduce in each round, with `process_group`."""
    with job(url, least, most, node_id=name, **settings) as rendezvous:
        while True:
            membership = rendezvous.join()
            try:
                with process_group(membership, timeout=LONG):
                    journal.note(name, "round", total=total(1), **_place(membership))
                    membership.changed()
            except StaleRoundError:
                journal.note(name, "stale", round=membership.round)


def trainer(journal, url, name, least, most, timeout=LONG, crashes=False, **settings):
    """Trains for ever under `run_elastic`. `origin` tells whose state the job has."""
    model = torch.nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    def train(membership, state):
        ddp, place = DistributedDataParallel(model, init_sync=False), _place(membership)
        kind = "round"
        while True:
            optimizer.zero_grad()
            ddp(torch.ones(1)).square().sum().backward()
            optimizer.step()
            state.step += 1
            state.commit()
            journal.note(name, kind, step=state.step, origin=state.origin, **place)
            if crashes:
                die()
            kind = "step"
            time.sleep(0.1)

    state = ElasticState(model=model, optimizer=optimizer, step=0, origin=name)
    run_elastic(job(url, least, most, node_id=name, **settings), train, state, timeout=timeout)


def agent(journal, url, name, least, most, timeout=LONG, fork=True, **settings):
    """torchrun, with one torchrun_worker.py. With `fork`, that need not import torch."""
    from torch.distributed.run import main

    settings = {"node_id": name, "last_call": 60, "lease_ttl": 60} | settings
    flags = {
        "rdzv-backend": "asyncrdzv",
        "rdzv-endpoint": url,
        "rdzv-id": "job",
        "rdzv-conf": ",".join(f"{key}={value}" for key, value in settings.items()),
        "nnodes": f"{least}:{most}",
        "max-restarts": 3,
        "log-dir": journal.path.with_name(name),
    }
    os.environ["PYTHONPATH"] = os.pathsep.join(sys.path)
    main(
        [
            *(f"--{flag}={value}" for flag, value in flags.items()),
            *(["--start-method=fork", "--run-path"] if fork else []),
            *(torchrun_worker.__file__, str(journal.path), name, str(timeout)),
        ]
    )


def _place(membership):
    names = "".join(sorted(node.node_id for node in membership.nodes()))
    return {"round": membership.round, "rank": membership.rank, "names": names}
