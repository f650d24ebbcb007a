"""The store's errors as types that are torch's too, since torch's helpers catch its own."""

import torch.distributed as dist

from asyncrdzv import errors


class RendezvousError(errors.RendezvousError, dist.DistStoreError):
    """Ours, and torch's `DistStoreError`."""


class ConfigError(errors.ConfigError, dist.DistStoreError):
    """Ours, and torch's `DistStoreError`."""


class StoreTimeoutError(errors.StoreTimeoutError, dist.DistStoreError):
    """Ours, and torch's `DistStoreError`."""


class StaleRoundError(errors.StaleRoundError, dist.DistStoreError):
    """Ours, and torch's `DistStoreError`."""


class QueueEmptyError(errors.QueueEmptyError, dist.QueueEmptyError):
    """Ours, and torch's `QueueEmptyError`."""


class EtcdConnectionError(errors.EtcdConnectionError, dist.DistNetworkError):
    """Ours, and torch's `DistNetworkError`."""


class OutcomeUnknownError(errors.OutcomeUnknownError, dist.DistNetworkError):
    """Ours, and torch's `DistNetworkError`."""


_SPECIFIC = (
    ConfigError,
    StoreTimeoutError,
    StaleRoundError,
    QueueEmptyError,
    EtcdConnectionError,
    OutcomeUnknownError,
)


def for_torch(error: errors.RendezvousError) -> errors.RendezvousError:
    twin = next((each for each in _SPECIFIC if isinstance(error, each.__mro__[1])), RendezvousError)
    return twin(*error.args)
