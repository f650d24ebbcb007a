"""asyncrdzv for PyTorch: the store, process groups, elastic training and its data."""

from asyncrdzv.torch import _version  # noqa: F401  (first, so that it speaks before any other)
from asyncrdzv.torch._c10d.async_group import AsyncGroup, async_group
from asyncrdzv.torch._c10d.process_group import process_group
from asyncrdzv.torch._c10d.scheme import register as _register_schemes
from asyncrdzv.torch._c10d.store import EtcdStore
from asyncrdzv.torch._data.cycling import CyclingIterator
from asyncrdzv.torch._data.loader import ElasticLoader
from asyncrdzv.torch._data.sampler import ElasticSampler
from asyncrdzv.torch._data.stream import ElasticStream
from asyncrdzv.torch._loop.restarts import save_before_restart
from asyncrdzv.torch._loop.run import run_elastic
from asyncrdzv.torch._loop.state import ElasticState

__all__ = [
    "AsyncGroup",
    "CyclingIterator",
    "ElasticLoader",
    "ElasticSampler",
    "ElasticState",
    "ElasticStream",
    "EtcdStore",
    "async_group",
    "process_group",
    "run_elastic",
    "save_before_restart",
]

_register_schemes()
