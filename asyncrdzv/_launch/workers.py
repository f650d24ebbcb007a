"""The workers of a `launch`: nodes that come and go one by one, and whose number can change."""

import asyncio
import contextlib
import itertools
import signal
from collections.abc import Callable, Mapping

import anyio
from anyio.abc import TaskStatus
from attrs import define, field

from asyncrdzv._job import Job, Status, operations
from asyncrdzv._job.view import JobView
from asyncrdzv._launch.plan import LaunchPlan
from asyncrdzv._launcher.context import LauncherContext
from asyncrdzv._launcher.supervisor import WorkerSupervisor
from asyncrdzv._launcher.waiting import first_of
from asyncrdzv._rendezvous.node.heartbeat import HEARTBEAT_SECONDS, Heartbeat
from asyncrdzv._runtime import bridge, log
from asyncrdzv._runtime.time import Deadline
from asyncrdzv.errors import JobFinishedError, RendezvousError

_ETCD_SECONDS = 10.0


@define
class _SupervisingTask:
    """The task that keeps a worker for one local rank."""

    scope: anyio.CancelScope = field(factory=anyio.CancelScope)
    ended: anyio.Event = field(factory=anyio.Event)
    dismissed: bool = False


class LaunchedWorkers(WorkerSupervisor):
    """A worker that is drained or evicted goes alone, and is not replaced."""

    def __init__(
        self, context: LauncherContext, plan: LaunchPlan, on_start: Callable[[], None]
    ) -> None:
        super().__init__(context, plan.shared_variables(context.url, context.scratch))
        self._plan, self._on_start = plan, on_start
        self._size = plan.nodes
        self._supervising: dict[int, _SupervisingTask] = {}
        self._resizing = anyio.Lock()
        self._was_resized = self._run_has_finished = False
        #: A worker has ended well.
        self.has_returned = False

    @property
    def pids(self) -> list[int]:
        return self._workers.pids

    async def resize(self, nodes: int) -> None:
        """Start or dismiss workers, and set the job's maximum if that follows their number."""
        async with self._resizing:
            self._check_running()
            # They go anyway, so they must not count, and new workers get their local ranks.
            await asyncio.gather(*map(self._dismiss, await self._leaving()))
            self._check_running()
            if (lacking := nodes - len(self._supervising)) < 0:
                # These leave first, so that the job regroups once, and keeps the same workers.
                surplus = await self._most_dispensable(-lacking)
                monitors = [self._monitors[each] for each in surplus]
                await asyncio.gather(*map(self._dismiss, surplus))
                self._was_resized = True  # Even if this run cannot be told, the next must be.
                names = {each.latest.node_id for each in monitors if each.latest}
                await self._evict_if_forming(names)
            await self._tell_job(nodes)
            self._size, self._was_resized = nodes, True
            free = (each for each in itertools.count() if each not in self._supervising)
            for local_rank in itertools.islice(free, max(0, lacking)):
                self._check_running()
                self._workers.add(local_rank)
                await self._tasks.start(self._supervise_until_dismissed, local_rank)

    def ended_error(self) -> JobFinishedError:
        return JobFinishedError(f"the workers of {self._context.job} are ending, or have ended")

    def _check_running(self) -> None:
        if self._done.is_set() or self._context.stop.signal or not self._supervising:
            raise self.ended_error()

    # What `WorkerSupervisor` asks for

    async def _supervise_each(self) -> None:
        async def keep_all() -> None:
            async with anyio.create_task_group() as self._tasks:
                for local_rank in range(self._plan.nodes):
                    await self._tasks.start(self._supervise_until_dismissed, local_rank)
                self._on_start()

        await first_of(keep_all, self._tell_new_runs)

    def _variables_of(self, local_rank: int) -> Mapping[str, str]:
        return self._plan.variables_of(local_rank, self._size)

    def _was_dismissed(self, local_rank: int, heartbeat: Heartbeat | None) -> bool:
        has_returned = self._workers[local_rank].child.poll() == 0
        self.has_returned |= has_returned
        self._run_has_finished |= bool(heartbeat and heartbeat.finished)
        if self._supervising[local_rank].dismissed:
            return True
        # The end of a worker that never joined says nothing about the work of the others.
        return heartbeat.drained or heartbeat.evicted if heartbeat else has_returned

    async def _on_drain(self) -> None:
        """The other workers stay."""

    # One local rank

    async def _supervise_until_dismissed(
        self, local_rank: int, task_status: TaskStatus[None]
    ) -> None:
        task = self._supervising[local_rank] = _SupervisingTask()
        task_status.started()
        try:
            with task.scope:
                await self._supervise(local_rank)
        finally:
            if task.scope.cancel_called:  # Its pause may have ended at that very moment.
                self._workers[local_rank].child.signal(signal.SIGKILL)
            self._workers.remove(local_rank)
            del self._supervising[local_rank]
            self._size = min(self._size, len(self._supervising))
            task.ended.set()
        # A worker that has come too late for the run would wait for another.
        latest = [self._monitors[each].latest for each in self._supervising]
        if self._run_has_finished and not any(each and each.token for each in latest):
            for late in self._supervising:
                self._tasks.start_soon(self._dismiss, late)

    async def _dismiss(self, local_rank: int) -> None:
        """End a worker for good. One that trains is drained, and has until its next commit."""
        if not (task := self._supervising.get(local_rank)):
            return
        task.dismissed = True
        child, monitor = self._workers[local_rank].child, self._monitors[local_rank]
        while not child.ended.is_set() and await self._is_draining(monitor.latest):
            with anyio.move_on_after(HEARTBEAT_SECONDS):
                await child.ended.wait()
        if child.ended.is_set():  # It may be waiting to start a replacement.
            task.scope.cancel()
        elif not (monitor.latest and monitor.latest.drained):
            child.signal(signal.SIGTERM)
        with anyio.move_on_after(self._options.shutdown_timeout):
            await child.ended.wait()
        await child.kill()
        await task.ended.wait()

    async def _is_draining(self, heartbeat: Heartbeat | None) -> bool:
        """Ask a node to leave at its next commit. False if it is no such node, or has left."""
        if not (heartbeat and heartbeat.registered):
            return False
        try:
            if not heartbeat.drained:
                await Job(heartbeat.url, heartbeat.run_id).drain(heartbeat.node_id)
        except RendezvousError:
            return False
        return True

    async def _leaving(self) -> list[int]:
        """The local ranks of the workers that an operator has drained or evicted."""
        job = self._context.job
        listed = await bridge.call(operations.list_overview(job, Deadline(_ETCD_SECONDS)))

        def is_leaving(beat: Heartbeat) -> bool:
            member = listed.get(job.keys.member(beat.node_id))
            is_asked = member is not None and job.keys.drain(member.lease) in listed
            return is_asked or beat.drained or beat.evicted

        beats = {each: self._monitors[each].latest for each in self._supervising}
        return [each for each, beat in beats.items() if beat and is_leaving(beat)]

    async def _evict_if_forming(self, node_ids: set[str]) -> None:
        """Remove the nodes of workers that have ended, whose leases might hold up the first round.

        If one of them has only just begun the run, nobody can resize that while its lease lasts.
        """
        if (status := await self._status()).state == "forming":
            for node_id in node_ids.intersection(node.node_id for node in status.spares):
                evicting = operations.evict(self._context.job, node_id, Deadline(_ETCD_SECONDS))
                with contextlib.suppress(RendezvousError):  # It has gone meanwhile.
                    await bridge.call(evicting)

    async def _most_dispensable(self, count: int) -> list[int]:
        """So many local ranks: those without a rank, and then the highest.

        If the others are newcomers, this waits until one of them has been sent the state.
        """
        patience = Deadline(self._options.shutdown_timeout)
        while True:
            ranked = {node.node_id for node in (await self._status()).nodes}
            beats = {each: self._monitors[each].latest for each in self._supervising}
            ranks = {n: beat for n, beat in beats.items() if beat and beat.node_id in ranked}
            holders = {n for n, beat in ranks.items() if beat.has_trained}
            order = sorted(beats, key=lambda n: (patience.passed and n in holders, n in ranks, -n))
            if not holders or not holders.isdisjoint(order[count:]) or patience.passed:
                return order[:count]
            await anyio.sleep(HEARTBEAT_SECONDS)

    # The job's settings

    async def _status(self) -> Status:
        job = self._context.job
        listed = await bridge.call(operations.list_overview(job, Deadline(_ETCD_SECONDS)))
        return JobView(job, listed).status()

    async def _tell_job(self, nodes: int) -> None:
        state, follows = (await self._status()).state, self._plan.max_follows
        if state == "forming" or (follows and state in ("current", "outdated", "broken")):
            most, deadline = nodes if follows else None, Deadline(_ETCD_SECONDS)
            await bridge.call(operations.resize(self._context.job, None, most, deadline, nodes))

    async def _tell_new_runs(self) -> None:
        """A run starts with its first node's settings, which are those from before any resize."""
        job = Job(self._context.url, self._context.job.run_id, timeout=None)
        while True:
            try:
                async with contextlib.aclosing(job.events()) as events:
                    async for event in events:
                        if event.kind in ("snapshot", "started"):
                            async with self._resizing:
                                if self._was_resized:
                                    await self._tell_job(self._size)
            except RendezvousError as error:
                log.warning("cannot give %s its size: %s", self._context.job, error)
                await anyio.sleep(_ETCD_SECONDS)
