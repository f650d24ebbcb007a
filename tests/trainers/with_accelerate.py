"""A user's own loop, with an Accelerator that is made in each round."""

import os

import torch
from accelerate import Accelerator
from torch.utils.data import DataLoader

from asyncrdzv.torch import ElasticSampler, ElasticState, run_elastic
from tests.trainers import texts
from tests.trainers.settings import BATCH, EPOCHS, SEED, SIZE

NAMES = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "GROUP_RANK")


def main(folder, rendezvous):
    diary, seen, before = texts.Diary(folder), [], dict(os.environ)
    data = torch.stack([torch.arange(SIZE), torch.arange(SIZE) % 3], 1).float()

    def train(membership, state):
        accelerator = Accelerator()
        assert accelerator.process_index == membership.rank == int(os.environ["RANK"])
        assert accelerator.num_processes == membership.world_size
        seen.append({name: int(os.environ[name]) for name in NAMES})
        model, optimizer, loader = accelerator.prepare(
            state.model, state.optimizer, DataLoader(data, batch_sampler=state.sampler)
        )
        for epoch in range(state.sampler.epoch, EPOCHS):
            state.sampler.set_epoch(epoch)
            for batch in state.sampler.track(loader):
                diary.note(state.step, 0, batch.long())
                loss = (model(batch[:, :1] / SIZE) - batch[:, 1:]).square().mean()
                optimizer.zero_grad()
                accelerator.backward(loss * state.sampler.weight)
                optimizer.step()
                state.step += 1
                state.commit()

    torch.manual_seed(0)
    model = torch.nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.5)
    sampler = ElasticSampler(data, BATCH, seed=SEED)
    run_elastic(
        rendezvous, train, ElasticState(model=model, optimizer=optimizer, sampler=sampler, step=0)
    )
    changed = {name for name, _ in before.items() ^ os.environ.items()}
    diary.finish(model, seen=seen, changed=sorted(changed))
