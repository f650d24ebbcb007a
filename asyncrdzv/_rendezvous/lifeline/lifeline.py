"""One registration's lifeline: its own listener, and its lines to other nodes."""

import asyncio
from collections.abc import Iterable

from asyncrdzv._protocol.records import RosterEntry
from asyncrdzv._rendezvous.config import Config
from asyncrdzv._rendezvous.job_handle import JobHandle
from asyncrdzv._rendezvous.lifeline.line import Line
from asyncrdzv._rendezvous.lifeline.listener import Listener, listen
from asyncrdzv._runtime import Tasks, log

#: A node stays watched this long after it is no longer ours to watch, until others have taken over.
_OVERLAP = 1.0


class Lifeline:
    """Lets others watch this node, and revokes the lease of a watched node that has died.

    It has one line to each node that any of its duties names, and none with `lifeline=False`.
    """

    def __init__(self, job: JobHandle, config: Config, registration: int, tasks: Tasks) -> None:
        self._job = job
        self._config = config
        self._registration = registration
        self._tasks = tasks
        self._listener: Listener | None = None
        self._watching = config.lifeline_port is not None
        self._wanted: dict[str, set[RosterEntry]] = {}
        self._lines: dict[RosterEntry, Line] = {}
        self._pruning: asyncio.TimerHandle | None = None

    def listen(self, route: str | None) -> str:
        """Start to listen, and return the address, or nothing. `route` is the address to etcd."""
        if (port := self._config.lifeline_port) is not None:
            hosts = self._config.host, route
            try:
                self._listener = listen(hosts, port, self._registration, self._tasks)
            except OSError as error:
                log.warning(
                    "%s: no lifeline (%s), so only its lease shows this node's death",
                    self._job,
                    error,
                )
        return self._listener.address if self._listener else ""

    def watch(self, duty: str, entries: Iterable[RosterEntry], *, insist: bool = True) -> None:
        """Set whom to watch for one duty. Without `insist`, leave a full listener in peace."""
        before = self._wanted.get(duty, set())
        self._wanted[duty] = wanted = {each for each in entries if each.lifeline and self._watching}
        for entry in wanted:
            if entry not in self._lines:
                self._lines[entry] = Line(entry, self._report_death, self._tasks, insists=insist)
            elif insist:
                self._lines[entry].insist()
        if before - wanted and self._pruning is None:
            loop = asyncio.get_running_loop()
            self._pruning = loop.call_later(_OVERLAP, self._tasks.call, self._prune)

    def stop_watching(self) -> None:
        self._watching = False
        self._wanted.clear()
        self._prune()

    def close(self, *, farewell: bool) -> None:
        """Stop listening. A `farewell` tells the watchers that the lease is revoked already."""
        if self._listener:
            self._listener.close(farewell=farewell)

    def _prune(self) -> None:
        if self._pruning:
            self._pruning.cancel()
        self._pruning = None
        for entry in set(self._lines).difference(*self._wanted.values()):
            self._lines.pop(entry).close()

    def _report_death(self, entry: RosterEntry) -> None:
        log.debug("%s: the process of %r has gone; revoking its lease", self._job, entry.node_id)
        self._job.revoke_soon(entry.registration, self._config.lease_ttl)
