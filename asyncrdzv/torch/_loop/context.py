"""What all the rounds of one `run_elastic` share."""

import weakref
from collections.abc import Callable
from datetime import timedelta

from attrs import define, field, frozen

from asyncrdzv._rendezvous.progress import JobProgress
from asyncrdzv._rendezvous.shard_holders import ShardHolders
from asyncrdzv._runtime.time import Deadline
from asyncrdzv._training.retries import RetryBudget
from asyncrdzv.torch._checkpoint.writer import CheckpointWriter
from asyncrdzv.torch._loop.pitfalls import Pitfalls
from asyncrdzv.torch._loop.preemption import PreemptionHandler
from asyncrdzv.torch._loop.replicas import ReplicaChecker
from asyncrdzv.torch._loop.steering import Steering
from asyncrdzv.torch._snapshot.store import SnapshotStore
from asyncrdzv.torch._state.registry import StateRegistry


@frozen
class RunConfig:
    """The checked arguments of `run_elastic`. Numbers are seconds."""

    backend: str
    timeout: timedelta
    #: With `None`, idle ranks are left out.
    hang_timeout: float | None
    join_timeout: float
    linger: float
    on_stop: Callable[[], object] | None


@define(eq=False)
class RunContext:
    config: RunConfig
    registry: StateRegistry
    store: SnapshotStore
    writer: CheckpointWriter | None
    progress: JobProgress
    holders: ShardHolders
    steering: Steering
    replicas: ReplicaChecker
    pitfalls: Pitfalls = field(factory=Pitfalls)
    retries: RetryBudget = field(factory=RetryBudget)
    preemption: PreemptionHandler = field(factory=PreemptionHandler)
    #: The attached objects, by their `id`, that have proved to outlast their rounds.
    lasting: weakref.WeakValueDictionary[int, object] = field(factory=weakref.WeakValueDictionary)
    #: The last commits at which the ranks began a checkpoint together, and found too few to stay.
    saved_at: int | None = None
    stopped_at: int | None = None
    #: Until when the ranks wait for the holders of missing shards, once they have begun to.
    holders_due: Deadline | None = None
    #: Likewise for storage that has the only state, and when to warn of that.
    storage_due: tuple[Deadline, Deadline] | None = None
