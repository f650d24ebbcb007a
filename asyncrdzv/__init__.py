"""Asyncio-first rendezvous for elastic PyTorch training, on etcd v3."""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING as _TYPE_CHECKING

from asyncrdzv.errors import (
    ConfigError,
    EtcdConnectionError,
    EvictedError,
    JobFinishedError,
    JoinTimeoutError,
    OutcomeUnknownError,
    QueueEmptyError,
    RendezvousError,
    StaleRoundError,
    StateLostError,
    StateMismatchError,
    StoreTimeoutError,
    WorkerFailedError,
)

# Every torchrun imports this module, whatever its backend, so the rest loads on first use.
_LAZY = {
    "BlockingMembership": "_rendezvous",
    "BlockingRendezvous": "_rendezvous",
    "BlockingStore": "_store",
    "Change": "_rendezvous",
    "Ending": "_job",
    "Event": "_job",
    "FailedCheck": "_job",
    "History": "_job",
    "Job": "_job",
    "Launch": "_launch.api",
    "LocalEtcd": "_local",
    "Membership": "_rendezvous",
    "Node": "_rendezvous",
    "PastRound": "_job",
    "Rendezvous": "_rendezvous",
    "Report": "_job",
    "Stall": "_rendezvous",
    "Status": "_job",
    "Store": "_store",
    "launch": "_launch.api",
    "list_jobs": "_job",
}

if _TYPE_CHECKING:
    from asyncrdzv._job import (
        Ending,
        Event,
        FailedCheck,
        History,
        Job,
        PastRound,
        Report,
        Status,
        list_jobs,
    )
    from asyncrdzv._launch.api import Launch, launch
    from asyncrdzv._local import LocalEtcd
    from asyncrdzv._rendezvous import (
        BlockingMembership,
        BlockingRendezvous,
        Change,
        Membership,
        Node,
        Rendezvous,
        Stall,
    )
    from asyncrdzv._store import BlockingStore, Store
else:

    def __getattr__(name: str) -> object:
        if name not in _LAZY:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        value = globals()[name] = getattr(_import_module(f"{__name__}.{_LAZY[name]}"), name)
        return value

    def __dir__() -> list[str]:
        return __all__


__all__ = [
    "BlockingMembership",
    "BlockingRendezvous",
    "BlockingStore",
    "Change",
    "ConfigError",
    "Ending",
    "EtcdConnectionError",
    "Event",
    "EvictedError",
    "FailedCheck",
    "History",
    "Job",
    "JobFinishedError",
    "JoinTimeoutError",
    "Launch",
    "LocalEtcd",
    "Membership",
    "Node",
    "OutcomeUnknownError",
    "PastRound",
    "QueueEmptyError",
    "Rendezvous",
    "RendezvousError",
    "Report",
    "StaleRoundError",
    "Stall",
    "StateLostError",
    "StateMismatchError",
    "Status",
    "Store",
    "StoreTimeoutError",
    "WorkerFailedError",
    "launch",
    "list_jobs",
]
