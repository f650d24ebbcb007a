"""Pre-trains a small GPT on text files, which it streams as bytes and packs into full samples.

asyncrdzv run --in-process --url etcd://127.0.0.1:2379 --rdzv-id gpt --nnodes 1:8 \\
    examples/pretrain_gpt.py --checkpoints checkpoints FILE...
"""

import argparse
from itertools import islice
from pathlib import Path

import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.nn.parallel import DistributedDataParallel

from asyncrdzv import BlockingRendezvous
from asyncrdzv.torch import ElasticState, ElasticStream, run_elastic

CONTEXT, WIDTH, LAYERS = 32, 64, 2

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("files", type=Path, nargs="+", help="each is a lane; make them equally long")
parser.add_argument("--steps", type=int, default=2000)
parser.add_argument("--checkpoints", help="a folder that all hosts share")
args = parser.parse_args()


class PackedText:
    """One epoch of one lane: a file's lines, but for empty ones, cut into samples of one length."""

    def __init__(self, lane, lanes, epoch):
        self.path, self.offset, self.rest = args.files[lane], 0, b""

    def __iter__(self):
        with self.path.open("rb") as file:
            file.seek(self.offset)
            while True:
                while len(self.rest) > CONTEXT:
                    # The state moves past a sample before that is yielded.
                    sample, self.rest = self.rest[: CONTEXT + 1], self.rest[CONTEXT:]
                    yield list(sample)
                if not (line := file.readline(4096)):
                    return
                self.offset += len(line)
                self.rest += line if line.strip() else b""

    # With these two, a resume seeks to its place. Without them, it would replay the epoch.
    def state_dict(self):
        return {"offset": self.offset, "rest": self.rest}

    def load_state_dict(self, state):
        self.offset, self.rest = state["offset"], state["rest"]


class GPT(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(256, WIDTH), nn.Embedding(CONTEXT, WIDTH)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, 0, batch_first=True, norm_first=True)
            for _ in range(LAYERS)
        )
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 256))

    def forward(self, tokens):
        hidden = self.tokens(tokens) + self.positions.weight
        mask = nn.Transformer.generate_square_subsequent_mask(CONTEXT)
        for layer in self.layers:
            hidden = layer(hidden, mask, is_causal=True)
        return self.head(hidden)


def train(membership, state):
    """Runs once in each round, and goes on from `state`."""
    model, stream = DistributedDataParallel(state.model, init_sync=False), state.stream
    for batch in islice(stream, max(args.steps - stream.step, 0)):
        loss = cross_entropy(model(batch[:, :-1]).mT, batch[:, 1:])
        state.optimizer.zero_grad()
        (loss * stream.weight).backward()
        state.optimizer.step()
        state.commit()
        if stream.step % 20 == 0 and membership.rank == 0:
            print(
                f"step {stream.step} on {membership.world_size} ranks: loss {loss:.3f}", flush=True
            )


model = GPT()
state = ElasticState(
    model=model,
    optimizer=torch.optim.AdamW(model.parameters(), lr=3e-3),
    stream=ElasticStream(
        PackedText, 32, lanes=len(args.files), shuffle_buffer=1000, collate_fn=torch.tensor
    ),
)
run_elastic(BlockingRendezvous.from_env(), train, state, checkpoint_dir=args.checkpoints)
