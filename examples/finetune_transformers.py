"""Fine-tunes distilgpt2 on the lines of a text file, with Hugging Face's Trainer."""

import argparse
from pathlib import Path

from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    DataCollatorForLanguageModeling,
    TrainingArguments,
)

from asyncrdzv import BlockingRendezvous
from asyncrdzv.transformers import ElasticTrainer

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("file", type=Path)
parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
parser.add_argument("--output", default="finetuned", help="a folder that all hosts share")
parser.add_argument("--epochs", type=int, default=1)
parser.add_argument("--rate", type=float, default=5e-5)
parser.add_argument("--in-process", action="store_true", help="if the launcher has that flag")
args = parser.parse_args()

tokenizer = AutoTokenizer.from_pretrained(args.model)
tokenizer.pad_token = tokenizer.eos_token
lines = [line for line in args.file.read_text(encoding="utf-8").splitlines() if line.strip()]

trainer = ElasticTrainer(
    AutoModelForCausalLM.from_pretrained(args.model),
    TrainingArguments(
        args.output,
        per_device_train_batch_size=4,
        num_train_epochs=args.epochs,
        learning_rate=args.rate,
        logging_steps=5,
        save_steps=100,
        save_total_limit=2,
    ),
    data_collator=DataCollatorForLanguageModeling(tokenizer, mlm=False),
    train_dataset=[tokenizer(line, truncation=True, max_length=128) for line in lines],
    global_batch_size=16,
    rendezvous=BlockingRendezvous.from_env() if args.in_process else None,
)
trainer.train()
trainer.save_model(f"{args.output}/model")
