"""One worker that fine-tunes distilgpt2 on a text file, with FSDP2. Start as many as you like.

pip install transformers tqdm
python examples/finetune_gpt2.py etcd://127.0.0.1:2379 FILE

With GPUs, give each worker of a host its own LOCAL_RANK, from 0.
"""

import argparse
import os
from pathlib import Path

import torch
from torch.distributed import init_device_mesh
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader
from tqdm import tqdm
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.utils.logging import disable_progress_bar

from asyncrdzv import BlockingRendezvous
from asyncrdzv.torch import ElasticSampler, ElasticState, run_elastic

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("url")
parser.add_argument("file", type=Path)
parser.add_argument("--model", default="distilbert/distilgpt2", help="a GPT-2, by name or folder")
parser.add_argument("--output", type=Path, default="finetuned", help="a folder that all share")
parser.add_argument("--epochs", type=int, default=1)
parser.add_argument("--batch-size", type=int, default=8, help="for all ranks together")
parser.add_argument("--context", type=int, default=128)
parser.add_argument("--rate", type=float, default=5e-5)
parser.add_argument("--min-nodes", type=int, default=1)
args = parser.parse_args()

disable_progress_bar()
tokenizer = AutoTokenizer.from_pretrained(args.model)
tokens = torch.tensor(tokenizer(args.file.read_text(encoding="utf-8"), verbose=False).input_ids)
if len(tokens) < args.context * args.batch_size:
    parser.error(f"{args.file} has only {len(tokens)} tokens; lower --context or --batch-size")
windows = tokens.unfold(0, args.context, args.context)
steps = args.epochs * (len(windows) // args.batch_size)
device = "cuda" if torch.cuda.is_available() else "cpu"
if device == "cuda":
    torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)))


def train(membership, state):
    """Runs once in each round, and builds the model for that round's ranks."""
    model = AutoModelForCausalLM.from_pretrained(args.model).train()
    mesh = init_device_mesh(device, (membership.world_size,))
    for part in *model.transformer.h, model:
        fully_shard(part, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters(), lr=args.rate)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.1, steps)
    state.attach(model=model, optimizer=optimizer, schedule=schedule)  # They get the last commit.

    loader = DataLoader(windows, batch_sampler=state.sampler)
    title = f"round {membership.round}, world size {membership.world_size}"
    with tqdm(desc=title, total=steps, initial=state.step, disable=membership.rank != 0) as bar:
        for epoch in range(state.sampler.epoch, args.epochs):
            state.sampler.set_epoch(epoch)
            for batch in state.sampler.track(loader):
                batch = batch.to(device)
                loss = model(batch, labels=batch).loss
                optimizer.zero_grad()
                (loss * state.sampler.weight).backward()
                optimizer.step()
                schedule.step()
                state.step += 1
                bar.set_postfix(loss=f"{loss.item():.3f}", refresh=False)
                bar.update()
                state.commit()

    options = StateDictOptions(full_state_dict=True, cpu_offload=True)
    weights = get_model_state_dict(model, options=options)
    if membership.rank == 0:
        whole = AutoModelForCausalLM.from_pretrained(args.model)
        whole.load_state_dict(weights)
        whole.save_pretrained(args.output / "model")
        tokenizer.save_pretrained(args.output / "model")


torch.seed()  # Each rank needs dropout masks of its own.
run_elastic(
    BlockingRendezvous(
        args.url, run_id="gpt2", min_nodes=args.min_nodes, max_nodes=args.batch_size
    ),
    train,
    ElasticState(sampler=ElasticSampler(windows, args.batch_size), step=0),
    backend="cpu:gloo,cuda:nccl" if device == "cuda" else "gloo",
    checkpoint_dir=args.output / "checkpoints",
    checkpoint_interval=60,
)
