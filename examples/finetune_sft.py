"""Fine-tunes a chat model with LoRA and TRL's SFTTrainer, on a file with one JSON object a line.

Each object has `messages`, or `prompt` and `completion`, or `text`.
"""

import argparse

import torch
from datasets import Dataset
from peft import LoraConfig
from trl import SFTConfig, SFTTrainer

from asyncrdzv import BlockingRendezvous
from asyncrdzv.transformers import ElasticTrainer

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("file")
parser.add_argument(
    "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name or a folder"
)
parser.add_argument("--output", default="finetuned", help="a folder that all hosts share")
parser.add_argument("--epochs", type=int, default=1)
parser.add_argument("--rate", type=float, default=2e-4)
parser.add_argument("--in-process", action="store_true", help="if the launcher has that flag")
args = parser.parse_args()


class ElasticSFTTrainer(ElasticTrainer, SFTTrainer):
    pass


trainer = ElasticSFTTrainer(
    args.model,
    SFTConfig(
        args.output,
        per_device_train_batch_size=4,
        num_train_epochs=args.epochs,
        learning_rate=args.rate,
        bf16=torch.cuda.is_available(),
        logging_steps=5,
        save_steps=100,
        save_total_limit=2,
    ),
    train_dataset=Dataset.from_json(args.file),
    peft_config=LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM"),
    global_batch_size=16,
    rendezvous=BlockingRendezvous.from_env() if args.in_process else None,
)
trainer.train()
trainer.save_model(f"{args.output}/model")
