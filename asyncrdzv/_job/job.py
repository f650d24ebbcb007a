"""`Job` and `list_jobs`, for observers and operators."""

import asyncio
import contextlib
import threading
from collections.abc import AsyncGenerator
from typing import Any, TypeVar

from asyncrdzv._etcd import parse_url
from asyncrdzv._job import operations, requests
from asyncrdzv._job.display import LiveTable
from asyncrdzv._job.history import History, read_history
from asyncrdzv._job.observer import Observer, read_status
from asyncrdzv._job.reports import ReportReader
from asyncrdzv._job.status import Event, Status
from asyncrdzv._protocol.keys import checked_id
from asyncrdzv._protocol.steering import Answer, Report, Request, assignment
from asyncrdzv._rendezvous.config import checked_count
from asyncrdzv._rendezvous.job_handle import JobHandle
from asyncrdzv._runtime import Facade, Work, bridge
from asyncrdzv._runtime.time import Deadline, Duration, seconds, timeout_seconds
from asyncrdzv.errors import ConfigError, JobFinishedError

T = TypeVar("T")

#: How long etcd's last news may trail the end of the workers that wrote it.
_TRAILING_SECONDS = 0.25


class Job(Facade[JobHandle]):
    """A job, for those who watch or manage it without joining. It holds nothing to close.

    Args:
        url: Where etcd is.
        run_id: The job's name.
        timeout: How long a call waits for etcd.
    """

    #: Only for the job of a `launch`, whose workers may not have joined yet, or may start anew.
    _workers_ended: threading.Event | None = None

    def __init__(self, url: str, run_id: str, *, timeout: Duration | None = 10) -> None:
        self._handle = JobHandle(parse_url(url), run_id)
        self._timeout = timeout_seconds("timeout", timeout)

    def __repr__(self) -> str:
        return f"<Job {self.run_id!r} at {self._handle.url}>"

    def _ipython_display_(self) -> None:
        LiveTable(self._handle, self._timeout, self._workers_ended).show(repr(self))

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

    async def reports(self) -> AsyncGenerator[Report, None]:
        """Rank 0's calls of `state.report`, from the latest on, until the run ends.

        If the job has not started, this waits for it. It outlasts reconnects.
        """
        ended = self._workers_ended
        if ended and ended.is_set():
            return
        reader = ReportReader(self._handle, self._timeout, across_runs=bool(ended))
        try:
            with contextlib.suppress(JobFinishedError):
                while reports := await self._call(reader.next()):
                    for report in reports:
                        yield report
        finally:
            bridge.soon(reader.close)

    async def assign(self, /, **values: Any) -> int:
        """Set plain values of the `ElasticState` on every rank, in one commit and exactly once.

        It waits for as long as training takes to get there. In a job with a `checkpoint_dir` it
        also waits until that commit is saved, so that the values outlast the loss of all nodes.

        Args:
            **values: JSON values, up to 64 KiB in all, by the names that they have in the state.

        Returns:
            The commit. The values are there when `state.commit()` returns with that count.

        Raises:
            ConfigError: A value is no JSON, or the state has no plain value of that name.
            JobFinishedError: Training ended first.
            OutcomeUnknownError: All nodes died first, or etcd was lost as the request was sent.
            RendezvousError: The job has no nodes, or they do not run `run_elastic`.
        """
        return (await self._ask(assignment(values))).commit

    async def checkpoint(self) -> str:
        """Save a checkpoint at the next commit, and return its path once it is complete.

        Raises:
            ConfigError: The job has nowhere to save.
            JobFinishedError: Training ended first.
            RendezvousError: Saving failed, or as for `assign`.
        """
        return (await self._ask(Request("checkpoint"))).text

    async def resize(self, *, min_nodes: int | None = None, max_nodes: int | None = None) -> None:
        """Change the range of a live run. This returns at once, and `events` shows the new round.

        Spares get the ranks that a higher maximum allows, and the ranks beyond a lower one become
        spares. From then on, a node's own `min_nodes` and `max_nodes` do not count.

        Args:
            min_nodes: The new minimum, if it changes. A smaller round runs until it must regroup.
            max_nodes: The new maximum, if it changes.

        Raises:
            ConfigError: The range is empty, or does not fit `node_unit` or `nodes_per_host`.
            RendezvousError: The job has no nodes, or one of an earlier release.
        """
        if min_nodes is None and max_nodes is None:
            raise ConfigError("resize needs min_nodes, max_nodes or both")
        low = None if min_nodes is None else checked_count("min_nodes", min_nodes)
        high = None if max_nodes is None else checked_count("max_nodes", max_nodes)
        if self._workers_ended:
            self._check_workers_run()
            await self._call(operations.until_live(self._handle, self._timeout))
        await bridge.call(operations.resize(self._handle, low, high, Deadline(self._timeout)))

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

    async def _ask(self, request: Request) -> Answer:
        self._check_workers_run()
        launched = bool(self._workers_ended)
        return await self._call(
            requests.ask(self._handle, request, self._timeout, across_runs=launched)
        )

    def _check_workers_run(self) -> None:
        if self._workers_ended and self._workers_ended.is_set():
            raise JobFinishedError(f"the workers of {self._handle} have ended")

    async def _call(self, work: Work[T]) -> T:
        """Run work that waits for the job's nodes, for as long as any can come."""
        if not (ended := self._workers_ended):
            return await bridge.call(work)
        outcome, gone = bridge.submit(work), False
        waiting = asyncio.wrap_future(outcome)
        try:
            while not (
                (await asyncio.wait([waiting], timeout=_TRAILING_SECONDS))[0] or outcome.done()
            ):
                if gone:
                    self._check_workers_run()
                gone = ended.is_set()
            return await waiting
        finally:
            waiting.cancel()


class LaunchedJob(Job):
    """The job of a `launch`. Its calls wait for the workers to join, and end when they do."""

    def __init__(self, url: str, run_id: str, workers_ended: threading.Event) -> None:
        super().__init__(url, run_id)
        self._workers_ended = workers_ended


async def list_jobs(url: str, *, timeout: Duration | None = 10) -> list[Job]:
    """The jobs under the URL's prefix, ordered by `run_id`."""
    parsed, deadline = parse_url(url), Deadline(timeout_seconds("timeout", timeout))
    jobs = []
    for run_id in sorted(await bridge.call(operations.run_ids(parsed, deadline))):
        with contextlib.suppress(ConfigError):  # Another program's key.
            jobs.append(Job(url, run_id, timeout=timeout))
    return jobs
