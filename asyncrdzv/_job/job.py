"""`Job` and `list_jobs`, for observers and operators."""

import contextlib
from collections.abc import AsyncGenerator

from asyncrdzv._etcd import parse_url
from asyncrdzv._job import operations
from asyncrdzv._job.history import History, read_history
from asyncrdzv._job.observer import Observer, read_status
from asyncrdzv._job.status import Event, Status
from asyncrdzv._protocol.keys import checked_id
from asyncrdzv._rendezvous.job_handle import JobHandle
from asyncrdzv._runtime import Facade, bridge
from asyncrdzv._runtime.time import Deadline, Duration, seconds, timeout_seconds
from asyncrdzv.errors import ConfigError


class Job(Facade[JobHandle]):
    """A job, for those who watch or manage it without joining. It holds nothing to close.

    Args:
        url: Where etcd is.
        run_id: The job's name.
        timeout: How long a call waits for etcd.
    """

    def __init__(self, url: str, run_id: str, *, timeout: Duration | None = 10) -> None:
        self._handle = JobHandle(parse_url(url), run_id)
        self._timeout = timeout_seconds("timeout", timeout)

    def __repr__(self) -> str:
        return f"<Job {self.run_id!r} at {self._handle.url}>"

    @property
    def run_id(self) -> str:
        """The job's name."""
        return self._handle.run_id

    async def status(self) -> Status:
        """The job now. One that etcd does not know has the state `"absent"`."""
        return await bridge.call(read_status(self._handle, Deadline(self._timeout)))

    async def events(self) -> AsyncGenerator[Event, None]:
        """A `"snapshot"`, then everything that happens, in order, through all runs and for ever.

        It outlasts reconnects. If etcd compacted its history during one, or was restored to an
        earlier state, another snapshot comes.
        """
        observer = Observer(self._handle, self._timeout)
        try:
            while True:
                yield await bridge.call(observer.next())
        finally:
            bridge.soon(observer.close)

    async def history(self) -> History:
        """Its last 500 rounds, and why each ended. They are kept for a week after its last node."""
        return await bridge.call(read_history(self._handle, Deadline(self._timeout)))

    async def drain(self, node_id: str) -> None:
        """Have a node leave as on a SIGTERM. This returns at once, and `events` shows it go.

        Only `run_elastic`, torchrun's agents and launchers can be drained.
        """
        node_id = checked_id("node_id", node_id)
        await bridge.call(operations.drain(self._handle, node_id, Deadline(self._timeout)))

    async def evict(self, node_id: str) -> None:
        """Remove a node. The others regroup, and its `join()` raises `EvictedError` for good."""
        node_id = checked_id("node_id", node_id)
        await bridge.call(operations.evict(self._handle, node_id, Deadline(self._timeout)))

    async def finish(self, linger: Duration = 0) -> None:
        """End the run, as `Rendezvous.finish` does."""
        linger = seconds("linger", linger)
        await bridge.call(operations.finish(self._handle, linger, Deadline(self._timeout)))

    async def reset(self, *, force: bool = False) -> None:
        """Delete the job and its history. One with nodes needs `force`, which evicts them."""
        await bridge.call(operations.reset(self._handle, bool(force), Deadline(self._timeout)))


async def list_jobs(url: str, *, timeout: Duration | None = 10) -> list[Job]:
    """The jobs under the URL's prefix, ordered by `run_id`."""
    parsed, deadline = parse_url(url), Deadline(timeout_seconds("timeout", timeout))
    jobs = []
    for run_id in sorted(await bridge.call(operations.run_ids(parsed, deadline))):
        with contextlib.suppress(ConfigError):  # Another program's key.
            jobs.append(Job(url, run_id, timeout=timeout))
    return jobs
