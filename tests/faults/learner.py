"""The soak's training: a regression that learns so slowly that a wrong step shows to the end."""

import itertools
import signal
import time

import torch
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, TensorDataset

from asyncrdzv import BlockingRendezvous, StateMismatchError
from asyncrdzv._runtime import handle_of
from asyncrdzv.torch import ElasticSampler, ElasticState, run_elastic
from tests.torch import nccl_stand_in
from tests.torch.nodes import total

SAMPLES, FEATURES, BATCH = 101, 8, 13


def learner(journal, url, name, least, most, *, timeout, steps=None, nccl=False, **settings):
    """Makes so many `steps` at full speed, or else ten a second until `stop_file` exists."""
    backend = None
    if nccl:
        nccl_stand_in.install()
        backend = nccl_stand_in.WITH_GLOO
    torch.manual_seed(0)
    inputs = torch.randn(SAMPLES, FEATURES, dtype=torch.float64)
    data = TensorDataset(inputs, inputs.sum(1, keepdim=True).sin())
    model = torch.nn.Linear(FEATURES, 1).double()
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-5, momentum=0.9)
    state = ElasticState(
        model=model, optimizer=optimizer, sampler=ElasticSampler(data, BATCH), step=0
    )
    flips = []
    signal.signal(signal.SIGUSR1, lambda *_: flips.append(1))

    def train(membership, state):
        roster = [[seat.node_id, seat.registration] for seat in handle_of(membership).roster]
        journal.note(name, "round", token=membership.fencing_token, roster=roster, step=state.step)
        ddp = DistributedDataParallel(model, init_sync=False)
        loader = DataLoader(data, batch_sampler=state.sampler)
        for epoch in itertools.count(state.sampler.epoch):
            state.sampler.set_epoch(epoch)
            for x, y in state.sampler.track(loader):
                if state.step == steps or total(stop_file(journal).exists()):
                    return torch.nn.utils.parameters_to_vector(model.parameters()).tolist()
                optimizer.zero_grad()
                (torch.nn.functional.mse_loss(ddp(x), y) * state.sampler.weight).backward()
                optimizer.step()
                if flips:  # As faulty memory would.
                    model.weight.data.view(torch.int64)[0, 0] ^= flips.pop() << 50
                state.step += 1
                state.commit()
                if steps is None:
                    journal.note(name, "step", step=state.step, nodes=[n for n, _ in roster])
                    time.sleep(0.1)
        return None

    settings = {"run_id": "job", "min_nodes": least, "max_nodes": most} | settings
    rendezvous = BlockingRendezvous(url, node_id=name, join_timeout=None, **settings)
    try:
        weights = run_elastic(rendezvous, train, state, timeout=timeout, backend=backend)
    except SystemExit as error:
        journal.note(name, "exited", code=error.code)
    except StateMismatchError:
        journal.note(name, "exited", code=1)
    else:
        if weights:
            journal.note(name, "done", step=state.step, weights=weights)


def stop_file(journal):
    return journal.path.with_suffix(".stop")
