"""asyncrdzv for PyTorch: the store, process groups, elastic training and its data."""

from asyncrdzv.torch._cycling import CyclingIterator
from asyncrdzv.torch._sampler import ElasticSampler
from asyncrdzv.torch._state import ElasticState

__all__ = ["CyclingIterator", "ElasticSampler", "ElasticState"]
