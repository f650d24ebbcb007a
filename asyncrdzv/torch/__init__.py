"""asyncrdzv for PyTorch: the store, process groups, elastic training and its data."""

from asyncrdzv.torch import _version  # noqa: F401  (first, so that it speaks before any other)
from asyncrdzv.torch._cycling import CyclingIterator
from asyncrdzv.torch._elastic import run_elastic
from asyncrdzv.torch._group import process_group
from asyncrdzv.torch._sampler import ElasticSampler
from asyncrdzv.torch._scheme import register as _register_schemes
from asyncrdzv.torch._state import ElasticState
from asyncrdzv.torch._store import EtcdStore

__all__ = [
    "CyclingIterator",
    "ElasticSampler",
    "ElasticState",
    "EtcdStore",
    "process_group",
    "run_elastic",
]

_register_schemes()
