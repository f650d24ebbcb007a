"""Lightning's `Trainer`, made elastic."""

from asyncrdzv.lightning import _compat  # noqa: F401  (first, since it checks the version)
from asyncrdzv.lightning._trainer import ElasticTrainer

__all__ = ["ElasticTrainer"]
