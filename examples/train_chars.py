"""One worker that trains a small character model. Start and stop as many hosts as you like.

asyncrdzv run --in-process --url etcd://127.0.0.1:2379 --rdzv-id chars --nnodes 1:3 \\
    examples/train_chars.py FILE
"""

import argparse
from pathlib import Path

import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.nn.parallel import DistributedDataParallel

from asyncrdzv import BlockingRendezvous
from asyncrdzv.torch import CyclingIterator, ElasticSampler, ElasticState, run_elastic

CONTEXT = 8

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("file", type=Path)
parser.add_argument("--epochs", type=int, help="by default, until the job is finished from outside")
args = parser.parse_args()

text = args.file.read_text(encoding="utf-8")
alphabet = sorted(set(text))
codes = {character: code for code, character in enumerate(alphabet)}
windows = torch.tensor([codes[character] for character in text]).unfold(0, CONTEXT + 1, 1)


def train(membership, state):
    """Runs once in each round, and goes on from `state`."""
    print(
        f"round {membership.round}: rank {membership.rank} of {membership.world_size}, "
        f"from step {state.step}",
        flush=True,
    )
    model = DistributedDataParallel(state.model, init_sync=False)  # All ranks have one state.

    def epoch(number):
        state.sampler.set_epoch(number)
        return state.sampler.track(windows[indices] for indices in state.sampler)

    for batch in CyclingIterator(args.epochs, epoch, state.sampler.epoch):
        if state.step % 100 == 0 and membership.rank == 0:
            report(state)
        loss = cross_entropy(model(batch[:, :-1]), batch[:, -1]) * state.sampler.weight
        state.optimizer.zero_grad()
        loss.backward()
        state.optimizer.step()
        state.step += 1
        state.commit()


@torch.no_grad()
def report(state):
    """Print the loss on samples from all over the text, and some text that the model makes up."""
    probe = windows[:: len(windows) // 2000 + 1]
    loss = cross_entropy(state.model(probe[:, :-1]), probe[:, -1])
    written = windows[0, :-1].tolist()
    for _ in range(36):
        logits = state.model(torch.tensor([written[-CONTEXT:]]))
        written.append(torch.multinomial((logits * 1.5).softmax(-1), 1).item())
    sample = "".join(alphabet[code] for code in written[CONTEXT:])
    print(f"step {state.step:4}  loss {loss:.3f}  {sample!r}", flush=True)


torch.set_num_threads(1)
model = nn.Sequential(
    nn.Embedding(len(alphabet), 16),
    nn.Flatten(),
    nn.Linear(16 * CONTEXT, 192),
    nn.GELU(),
    nn.Linear(192, len(alphabet)),
)
state = ElasticState(
    model=model,
    optimizer=torch.optim.Adam(model.parameters(), lr=3e-3),
    sampler=ElasticSampler(windows, batch_size=128),
    step=0,
)
run_elastic(BlockingRendezvous.from_env(), train, state)
