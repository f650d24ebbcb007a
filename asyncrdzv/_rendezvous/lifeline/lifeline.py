"""One registration's lifeline: its own listener, and its lines to other nodes."""

import asyncio
import contextlib
from collections.abc import Callable, Iterable

from asyncrdzv._protocol.records import LifelineOptions, RosterEntry
from asyncrdzv._rendezvous.config import Config, roster_excess
from asyncrdzv._rendezvous.interfaces import is_loopback, is_served_on, usable_interfaces
from asyncrdzv._rendezvous.job_handle import JobHandle, Listed
from asyncrdzv._rendezvous.lifeline import challenge
from asyncrdzv._rendezvous.lifeline.listener import Listener
from asyncrdzv._rendezvous.lifeline.watched_node import WatchedNode
from asyncrdzv._runtime import Tasks, log

_MOST_OTHER_HOSTS = 8
#: A node stays watched this long after it is no longer ours to watch, until others have taken over.
_OVERLAP = 1.0


class Lifeline:
    """Lets others watch this node, and watches them.

    It watches each node that any of its duties names, and none with `lifeline=False`.
    """

    def __init__(self, job: JobHandle, config: Config, registration: int, tasks: Tasks) -> None:
        self._job = job
        self._config = config
        self._registration = registration
        self._tasks = tasks
        self._listener: Listener | None = None
        self._watching = config.lifeline_port is not None
        self._wanted: dict[str, set[RosterEntry]] = {}
        self._watched: dict[RosterEntry, WatchedNode] = {}
        self._pruning: asyncio.TimerHandle | None = None
        self._other_hosts: list[str] = []
        #: The revision of the last challenge that this node has answered.
        self._answered = 0

    def listen(self, route: str | None) -> str:
        """Start to listen, and return the address, or nothing. `route` is the address to etcd."""
        if (port := self._config.lifeline_port) is not None:
            try:
                self._listener = self._listener_on_own_host(port) or self._listener_on(route, port)
            except OSError as error:
                log.warning(
                    "%s: no lifeline (%s), so only its lease shows this node's death",
                    self._job,
                    error,
                )
        return self._listener.address if self._listener else ""

    def options(self, entry: RosterEntry) -> LifelineOptions | None:
        """What to add to this node's `entry`, with as many other addresses as a roster holds."""
        if not (self._listener and (self._other_hosts or self._config.unreachable_timeout)):
            return None
        for count in range(len(self._other_hosts), -1, -1):
            options = LifelineOptions(
                tuple(self._other_hosts[:count]), self._config.unreachable_timeout
            )
            if roster_excess(entry._replace(lifeline_options=options), self._config.settings) <= 0:
                break
        return options if options != LifelineOptions() else None

    def answer_challenge(self, control: Listed, then: Callable[[], None]) -> None:
        """`then` is called afterwards, since the answer may have come too late."""
        key = control.get(self._job.keys.challenge(self._registration))
        if key and key.mod_revision != self._answered:
            self._answered = key.mod_revision
            self._tasks.start(challenge.answer(self._job, self._registration, then))

    def watch(self, duty: str, entries: Iterable[RosterEntry], *, insist: bool = True) -> None:
        """Set whom to watch for one duty. Without `insist`, leave a full listener in peace."""
        before = self._wanted.get(duty, set())
        self._wanted[duty] = wanted = {each for each in entries if each.lifeline and self._watching}
        for entry in wanted:
            if entry not in self._watched:
                self._watched[entry] = WatchedNode(
                    self._job, self._config, self._registration, entry, self._tasks, insists=insist
                )
            elif insist:
                self._watched[entry].insist()
        if before - wanted and self._pruning is None:
            loop = asyncio.get_running_loop()
            self._pruning = loop.call_later(_OVERLAP, self._tasks.call, self._prune)

    def stop_watching(self) -> None:
        self._watching = False
        self._wanted.clear()
        self._prune()

    def close(self, *, clean: bool) -> None:
        """Stop listening. A `clean` close tells the watchers that the lease is revoked already."""
        if self._listener:
            self._listener.close(clean=clean)

    def _listener_on_own_host(self, port: int) -> Listener | None:
        """On `host`, if the user has given one of this machine's IP addresses."""
        host = self._config.host
        with contextlib.suppress(OSError, ValueError):
            if host.strip("0.:"):  # Others could not connect to "any address".
                return Listener(host, port, self._registration, self._tasks)
        return None

    def _listener_on(self, route: str | None, port: int) -> Listener:
        """The peers may be on another network than etcd, so it takes the other interfaces too."""
        if route is None:
            raise OSError("no route to etcd")
        interfaces = usable_interfaces()
        if is_loopback(route):  # Other hosts can take part only where this machine serves etcd.
            etcd_port = self._job.url.cluster.endpoints[0].port
            interfaces = [each for each in interfaces if is_served_on(each, etcd_port)]
        others = [each.address for each in interfaces if route not in each.all_addresses]
        self._other_hosts = others[:_MOST_OTHER_HOSTS]
        return Listener(route, port, self._registration, self._tasks, everywhere=bool(others))

    def _prune(self) -> None:
        if self._pruning:
            self._pruning.cancel()
        self._pruning = None
        for entry in set(self._watched).difference(*self._wanted.values()):
            self._watched.pop(entry).close()
