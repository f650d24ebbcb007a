"""`trainer.py URL NAME` trains under run_elastic, to the epoch's end once STOP_FILE exists."""

import os
import sys
import time

import torch
import torch.distributed as dist

import asyncrdzv
from asyncrdzv.torch import ElasticSampler, ElasticState, run_elastic

url, name = sys.argv[1:]
print("running", asyncrdzv.__file__)


def train(membership, state):
    print(f"{membership.world_size} ranks hold the state of {state.origin}")
    for steps in range(1_000_000):
        if not len(state.sampler):
            state.sampler.set_epoch(state.sampler.epoch + 1)
        batch = next(state.sampler.track(state.sampler))
        total = torch.tensor(float(sum(batch)))
        dist.all_reduce(total)
        state.model.bias.data += total
        state.step += 1
        state.commit()
        if steps == 2:
            print(f"trained in round {membership.round} with {membership.world_size} ranks")
        stop = torch.tensor(float(os.path.exists(os.environ["STOP_FILE"])))
        dist.all_reduce(stop)
        if stop and not len(state.sampler):
            return state
        time.sleep(0.01)
    raise AssertionError("nobody stopped this")


model = torch.nn.Linear(1, 1, dtype=torch.float64)
model.bias.data.zero_()
state = ElasticState(model=model, sampler=ElasticSampler(range(30), 6), step=0, origin=name)
rendezvous = asyncrdzv.BlockingRendezvous(
    url, run_id="job", node_id=name, min_nodes=1, max_nodes=3, last_call=0, lease_ttl=600
)
assert run_elastic(rendezvous, train, state) is state
epochs = state.sampler.epoch + 1
# Each sample was added once in each epoch, whoever was there.
assert (state.step, model.bias.item()) == (5 * epochs, sum(range(30)) * epochs)
print(f"ended at step {state.step}")
