"""Hugging Face's `Trainer`, made elastic."""

from asyncrdzv.transformers import _compat  # noqa: F401  (first, since it checks the versions)
from asyncrdzv.transformers._devices import let_arguments_be_made_before_a_round
from asyncrdzv.transformers._trainer import ElasticTrainer

__all__ = ["ElasticTrainer"]

let_arguments_be_made_before_a_round()
