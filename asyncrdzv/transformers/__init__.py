"""Hugging Face's `Trainer`, made elastic. It uses only the public names of asyncrdzv."""

from asyncrdzv.transformers._devices import let_arguments_be_made_before_a_round
from asyncrdzv.transformers._trainer import ElasticTrainer

__all__ = ["ElasticTrainer"]

let_arguments_be_made_before_a_round()
