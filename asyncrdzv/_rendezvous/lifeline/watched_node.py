"""One node as its watcher sees it, and what the watcher does when that node fails."""

import asyncio
import functools

from asyncrdzv._protocol.records import LifelineOptions, RosterEntry
from asyncrdzv._rendezvous.config import Config
from asyncrdzv._rendezvous.job_handle import JobHandle
from asyncrdzv._rendezvous.lifeline.challenge import Challenge
from asyncrdzv._rendezvous.lifeline.line import Line, LineState
from asyncrdzv._runtime import Task, Tasks, log

#: If its first address has not greeted by then, the others are called too.
_HEAD_START = 0.1


class WatchedNode:
    """Revokes the node's lease once it is dead, and challenges it for as long as it is silent.

    It has one line, to the first of the node's addresses that has greeted.
    """

    def __init__(
        self,
        job: JobHandle,
        config: Config,
        watcher: int,
        entry: RosterEntry,
        tasks: Tasks,
        *,
        insists: bool,
    ) -> None:
        """`watcher` is the registration of the node that watches."""
        self._job = job
        self._config = config
        self._watcher = watcher
        self._entry = entry
        self._options = entry.lifeline_options or LifelineOptions()
        self._tasks = tasks
        self._insists = insists
        self._lines: dict[str, Line] = {}
        self._trying_others: Task | None = None
        self._challenging: Task | None = None
        self._call(entry.lifeline)
        if self._options.other_hosts:
            self._trying_others = tasks.start(self._try_other_addresses())

    def insist(self) -> None:
        self._insists = True
        for line in self._lines.values():
            line.insist()

    def close(self) -> None:
        self._keep_only(None)
        self._stop_challenging()

    def _call(self, address: str) -> None:
        self._lines[address] = Line(
            self._entry._replace(lifeline=address),
            functools.partial(self._act_on, address),
            self._tasks,
            insists=self._insists,
        )

    async def _try_other_addresses(self) -> None:
        await asyncio.sleep(_HEAD_START)
        port = self._entry.lifeline.rpartition(":")[2]
        for host in self._options.other_hosts:
            self._call(f"{host}:{port}")

    def _keep_only(self, address: str | None) -> None:
        if self._trying_others:
            self._trying_others.cancel()
        for other in self._lines.keys() - {address}:
            self._lines.pop(other).close()

    def _stop_challenging(self) -> None:
        if self._challenging:
            self._challenging.cancel()
        self._challenging = None

    def _act_on(self, address: str, state: LineState) -> None:
        job, entry = self._job, self._entry
        self._keep_only(address)
        self._stop_challenging()
        if state is LineState.DEAD:
            log.debug("%s: the process of %r has gone; revoking its lease", job, entry.node_id)
            job.revoke_soon(entry.registration, self._config.lease_ttl)
        elif state is LineState.SILENT and (timeout := self._options.unreachable_timeout):
            challenge = Challenge(job, self._config, self._watcher, entry, timeout)
            self._challenging = self._tasks.start(challenge.run())
