"""Lightning's `Trainer`, made elastic. It uses only the public names of asyncrdzv."""

from asyncrdzv.lightning._trainer import ElasticTrainer

__all__ = ["ElasticTrainer"]
