"""Fine-tunes distilgpt2 on the lines of a text file, with Accelerate inside run_elastic."""

import argparse
import os
from pathlib import Path

import torch
from accelerate import Accelerator
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer, DataCollatorForLanguageModeling

from asyncrdzv import BlockingRendezvous
from asyncrdzv.torch import ElasticSampler, ElasticState, run_elastic

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("file", type=Path)
parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
parser.add_argument("--output", default="finetuned", help="a folder that all hosts share")
parser.add_argument("--epochs", type=int, default=1)
parser.add_argument("--rate", type=float, default=5e-5)
args = parser.parse_args()

tokenizer = AutoTokenizer.from_pretrained(args.model)
tokenizer.pad_token = tokenizer.eos_token
lines = [line for line in args.file.read_text(encoding="utf-8").splitlines() if line.strip()]
texts = [tokenizer(line, truncation=True, max_length=128) for line in lines]
collate = DataCollatorForLanguageModeling(tokenizer, mlm=False)


def train(membership, state):
    accelerator = Accelerator()  # A new one in each round
    loader = DataLoader(texts, batch_sampler=state.sampler, collate_fn=collate)
    model, optimizer, loader = accelerator.prepare(state.model, state.optimizer, loader)
    for epoch in range(state.sampler.epoch, args.epochs):
        state.sampler.set_epoch(epoch)
        for batch in state.sampler.track(loader):
            # Every token of the global batch counts the same, whichever rank has it.
            tokens = accelerator.reduce((batch["labels"][:, 1:] != -100).sum(), "sum")
            loss = model(**batch, num_items_in_batch=tokens / membership.world_size).loss
            optimizer.zero_grad()
            accelerator.backward(loss)
            optimizer.step()
            state.schedule.step()
            mean = accelerator.reduce(loss.detach(), "mean")
            accelerator.print(f"step {state.schedule.last_epoch}: loss {mean:.3f}")
            state.commit()
    if accelerator.is_main_process:
        state.model.save_pretrained(f"{args.output}/model")
        tokenizer.save_pretrained(f"{args.output}/model")


model = AutoModelForCausalLM.from_pretrained(args.model).train()
if torch.cuda.is_available():
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    model.cuda()
optimizer = torch.optim.AdamW(model.parameters(), lr=args.rate)
sampler = ElasticSampler(texts, 16)
schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.1, args.epochs * len(sampler))
run_elastic(
    BlockingRendezvous.from_env(),
    train,
    ElasticState(model=model, optimizer=optimizer, schedule=schedule, sampler=sampler),
    checkpoint_dir=f"{args.output}/checkpoints",
)
