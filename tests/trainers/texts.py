"""A tiny GPT-2, texts of unequal lengths, and a diary of what each process has trained on."""

import json
import os
import signal
import time
from pathlib import Path

import tokenizers
import torch
from transformers import (
    GPT2Config,
    GPT2ForSequenceClassification,
    GPT2LMHeadModel,
    PreTrainedTokenizerFast,
)

from tests.trainers.settings import SIZE, STEPS_PER_EPOCH, global_batches


def gpt(classifier=False):
    torch.manual_seed(0)
    sizes = {"vocab_size": 64, "n_positions": 16, "n_embd": 16, "n_layer": 1, "n_head": 2}
    config = GPT2Config(
        **sizes,
        **dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0),
        **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"), 63),
    )
    return (GPT2ForSequenceClassification if classifier else GPT2LMHeadModel)(config)


def save_gpt(folder, words):
    """With a tokenizer for those words."""
    numbers = {word: number for number, word in enumerate([*words, "end"])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(numbers, "end"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="end").save_pretrained(folder)
    gpt().save_pretrained(folder)


def next_word(folder, text):
    tokenizer = PreTrainedTokenizerFast.from_pretrained(folder)
    logits = GPT2LMHeadModel.from_pretrained(folder)(**tokenizer(text, return_tensors="pt")).logits
    return tokenizer.decode(logits[0, -1].argmax())


def texts(count=SIZE):
    """Each begins with its index."""
    return [
        {"input_ids": [index, *((index * 7 + n) % 60 for n in range(1 + index * 5 % 13))]}
        for index in range(count)
    ]


def collate(samples):
    rows = [torch.tensor(sample["input_ids"]) for sample in samples]
    labels = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=-100)
    return {"input_ids": labels.where(labels >= 0, 63), "labels": labels}


class SameBatches:
    """A batch sampler for the frameworks' own trainers, in one process."""

    def __init__(self):
        self.sampler, self.epoch = self, 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        yield from global_batches(self.epoch)

    def __len__(self):
        return STEPS_PER_EPOCH


class Diary:
    """In a process that trains: notes each micro-batch, and does what the test has asked for.

    The test's orders are files. `hold-7` keeps every rank in step 7, `hold-7-NAME` keeps one, and
    `NAME-dies-7` kills one. A rank that has had SIGTERM while it is kept writes `signalled-7-NAME`.
    """

    def __init__(self, folder):
        self.folder, self.name = Path(folder), os.environ.get("NAME", "alone")

    def note(self, step, rate, input_ids):
        """`step` counts from 0."""
        entry = {
            "step": step,
            "rate": rate,
            "samples": input_ids[:, 0].tolist(),
            "rank": int(os.environ.get("RANK", 0)),
            "world_size": int(os.environ.get("WORLD_SIZE", 1)),
            "name": self.name,
        }
        with (self.folder / "diary").open("a") as file:
            file.write(json.dumps(entry) + "\n")
        self.obey(step)

    def obey(self, moment):
        if (self.folder / f"{self.name}-dies-{moment}").exists():
            if agent := os.environ.get("AGENT_PID"):
                os.kill(int(agent), signal.SIGKILL)
            os.kill(os.getpid(), signal.SIGKILL)
        while any((self.folder / f"hold-{moment}{who}").exists() for who in ("", f"-{self.name}")):
            if getattr(signal.getsignal(signal.SIGTERM), "requested", False):
                (self.folder / f"signalled-{moment}-{self.name}").touch()
            time.sleep(0.02)

    def finish(self, model, **more):
        torch.save({"weights": model.state_dict(), **more}, self.folder / f"{self.name}.pt")
