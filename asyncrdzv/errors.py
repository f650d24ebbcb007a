"""The errors of asyncrdzv. Each message names the state and the remedy."""


class RendezvousError(Exception):
    """The base of every error that asyncrdzv raises."""


class ConfigError(RendezvousError, ValueError):
    """An argument, URL or credential is wrong, or past a limit. Trying again will not help."""


class StateMismatchError(ConfigError):
    """A load has not given back what was saved, or this rank's state keeps diverging."""


class JoinTimeoutError(RendezvousError, TimeoutError):
    """No round took this node within `join_timeout`. The node has left."""


class StoreTimeoutError(RendezvousError, TimeoutError):
    """A key, or a rank at a barrier, did not come in time."""


class QueueEmptyError(RendezvousError):
    """`queue_pop(block=False)` found no item."""


class EtcdConnectionError(RendezvousError, ConnectionError):
    """etcd did not answer in time. A store write that raises this was not applied."""


class JobFinishedError(RendezvousError):
    """The run's work is done: somebody called `finish()`."""


class EvictedError(RendezvousError):
    """An operator evicted this node, or another took its `node_id`. It cannot join again."""


class StaleRoundError(RendezvousError):
    """The round cannot go on. Call `join()` for the next one."""


class OutcomeUnknownError(RendezvousError):
    """etcd was lost between a write and its reply. The write was applied once or not at all."""


class StateLostError(RendezvousError):
    """The run has trained, and neither a node nor a checkpoint has that state."""


class WorkerFailedError(RendezvousError):
    """A worker of `launch` has failed, and was not replaced. The text has its traceback."""
