"""The store's errors as types that are torch's too, since torch's helpers catch its own."""

import torch.distributed as dist

from asyncrdzv import errors


class RendezvousError(errors.RendezvousError, dist.DistStoreError):
    pass


class ConfigError(errors.ConfigError, dist.DistStoreError):
    pass


class StoreTimeoutError(errors.StoreTimeoutError, dist.DistStoreError):
    pass


class StaleRoundError(errors.StaleRoundError, dist.DistStoreError):
    pass


class QueueEmptyError(errors.QueueEmptyError, dist.QueueEmptyError):
    pass


class EtcdConnectionError(errors.EtcdConnectionError, dist.DistNetworkError):
    pass


class OutcomeUnknownError(errors.OutcomeUnknownError, dist.DistNetworkError):
    pass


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
