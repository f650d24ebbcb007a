"""Requests to a cluster: failover, login and retries, on a connection that a process shares."""

import asyncio
import contextlib
import itertools
import math
import random
import re
import socket
import time
from collections.abc import Awaitable, Callable, Iterable
from typing import Any, TypeVar

from aetcd import rpc
from grpc.aio import Metadata

from asyncrdzv._etcd import tls
from asyncrdzv._etcd.failures import Busy, Setback, Silence, TokenExpired, Unwell
from asyncrdzv._etcd.link import Link
from asyncrdzv._etcd.ops import Compare, Op, Reply
from asyncrdzv._etcd.url import Cluster, route_source
from asyncrdzv._runtime import Task, Tasks, bridge, log
from asyncrdzv._runtime.time import NEVER, Deadline
from asyncrdzv.errors import ConfigError, EtcdConnectionError, RendezvousError

T = TypeVar("T")

#: Makes a member that is cut off from its leader fail, where it would keep a silent watch open.
NEEDS_LEADER = Metadata(("hasleader", "true"))

#: One try gets the time left to its deadline, within these bounds at first.
_SHORTEST_TRY, LONGEST_TRY = 2.0, 5.0
_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 0.5
_IDLE_SECONDS = 10.0

_pool: dict[Cluster, "Connection"] = {}


class UnansweredError(EtcdConnectionError):
    """The deadline passed after a try that etcd may have carried out."""


def connect(cluster: Cluster) -> "Connection":
    """The process's connection to `cluster`. It opens on use and closes when idle."""
    return _pool.get(cluster) or _pool.setdefault(cluster, Connection(cluster))


class Connection:
    """One process's way to one cluster. It has at most one link, and moves on when that fails."""

    def __init__(self, cluster: Cluster) -> None:
        self.cluster = cluster
        #: Its watches, and the requests that outlast their callers.
        self.tasks = Tasks(bridge.tasks)
        #: How often etcd has gone back in time, as it does when it is restored from a snapshot.
        self.rollbacks = 0
        #: When a try last failed, by `time.monotonic`.
        self.last_setback = -math.inf
        self._revision = 0
        # Nodes spread over the members.
        order = random.Random().sample(cluster.endpoints, len(cluster.endpoints))
        self._endpoints = itertools.cycle(order)
        self._link: Link | None = None
        self._pems: list[bytes | None] = []
        self._users = 0
        self._closer: Task | None = None
        self._login: Metadata | None = None
        self._login_lock = asyncio.Lock()
        self._forget_history()

    def _forget_history(self) -> None:
        self._proven = False
        self._failures = 0
        self._down_since = 0.0
        self._mistake: str | None = None

    async def txn(
        self,
        compares: Iterable[Compare],
        then: Iterable[Op],
        otherwise: Iterable[Op] = (),
        *,
        deadline: Deadline,
        on_doubt: Callable[[], Iterable[Op]] | None = None,
    ) -> Reply:
        """Run a transaction. It may be sent again, so its compares must make that harmless.

        `on_doubt` hears of each try that may have landed, and gives `otherwise` for the next.
        """
        request = rpc.TxnRequest(compare=compares, success=then, failure=otherwise)

        def doubt() -> None:
            if on_doubt:
                request.ClearField("failure")
                request.MergeFrom(rpc.TxnRequest(failure=on_doubt()))

        known, rollbacks = self._revision, self.rollbacks
        reply = Reply(await self.unary(lambda link: link.kv.Txn, request, deadline, doubt))
        # etcd answers a transaction without operations from one member's copy, which may lag.
        if rollbacks == self.rollbacks and request.success:
            went_back = reply.revision < known
            self._revision = reply.revision if went_back else max(self._revision, reply.revision)
            self.rollbacks += went_back
        return reply

    async def read(self, *gets: Op, deadline: Deadline) -> Reply:
        return await self.txn((), gets, deadline=deadline)

    def unary(
        self,
        method: Callable[[Link], Any],
        request: object,
        deadline: Deadline,
        on_doubt: Callable[[], None] | None = None,
    ) -> Awaitable[Any]:
        longest = LONGEST_TRY

        async def attempt(link: Link) -> Any:
            nonlocal longest
            patience = min(max(deadline.remaining, _SHORTEST_TRY), longest)
            metadata = await self.metadata(link)
            try:
                with link.calling(
                    method(link), request, timeout=patience, metadata=metadata
                ) as call:
                    return await call
            except Silence:
                longest *= 2  # It may be a large message on a slow link. Pings find a dead one.
                raise

        if deadline is not NEVER:
            return self.retry(attempt, deadline, on_doubt)

        # gRPC leaks a kilobyte for each call that is cancelled in flight. Background work, which
        # has no deadline, is cancelled as a matter of routine, so its tries run their course.
        return self.retry(lambda link: self.tasks.shielded(attempt(link)), deadline, on_doubt)

    async def retry(
        self,
        attempt: Callable[[Link], Awaitable[T]],
        deadline: Deadline = NEVER,
        on_doubt: Callable[[], None] | None = None,
    ) -> T:
        """Try until etcd answers. Even a zero deadline gets a whole try, or a lap of quick ones."""
        delivered, tries = False, 0
        self._users += 1
        try:
            while True:
                link = self._link = self._link or self._open()
                answers, login, began = link.answers, self._login, time.monotonic()
                try:
                    result = await attempt(link)
                except Setback as setback:
                    if setback.delivered and on_doubt:
                        on_doubt()
                    delivered |= setback.delivered
                    silence = isinstance(setback, Silence)
                    if isinstance(setback, TokenExpired):
                        self.forget_login(login)
                    elif not silence or link.answers == answers:
                        await self._note_failure(link, setback)
                    if deadline.passed and (silence or tries > len(self.cluster.endpoints)):
                        raise (UnansweredError if delivered else EtcdConnectionError)(
                            f"no answer from etcd at {self.cluster} in {deadline.seconds:g} s "
                            f"({_gist(setback)}); check that it runs there, and has a quorum"
                        ) from None
                else:
                    self.note_answer(link)
                    return result
                pause = began + self._pause(tries) - time.monotonic()
                await asyncio.sleep(min(pause, deadline.remaining))
                tries += 1
        finally:
            self._release()

    async def metadata(self, link: Link) -> Metadata:
        """What each call carries; logs in first if need be."""
        if self.cluster.user is None:
            return NEEDS_LEADER
        async with self._login_lock:
            if self._login is None:
                self._login = await self._authenticate(link)
            return self._login

    def forget_login(self, login: Metadata | None) -> None:
        if self._login is login:
            self._login = None

    def note_answer(self, link: Link) -> None:
        link.answers += 1
        if self._failures and link is self._link:
            waited = time.monotonic() - self._down_since
            log.info("connected to etcd at %s after %.1f s", link.endpoint, waited)
            self._failures = 0
        self._proven = True

    async def warm_up(self) -> None:
        """Begin to connect. Any failure is left for the first request to report."""
        with contextlib.suppress(ConfigError):
            self._users += 1
            self._link = self._link or self._open()
            self._link.connect()
        self._release()

    async def local_address(self) -> str | None:
        """This machine's address on its route to etcd."""
        link, endpoints = self._link, self.cluster.endpoints
        address = (
            (link and link.local_address)
            or route_source(endpoints, socket.AI_NUMERICHOST)
            or await asyncio.to_thread(route_source, endpoints)
        )
        if link:
            link.local_address = address
        return address

    def _open(self) -> Link:
        """Certificates are read anew, since they are rotated. Meanwhile a file may be missing."""
        cluster = self.cluster
        try:
            files = (cluster.cacert, cluster.key, cluster.cert)
            self._pems = [file.read_bytes() if file else None for file in files]
        except OSError as error:
            if not self._pems:
                raise ConfigError(
                    f"cannot read a TLS file for etcd at {cluster}: {error}"
                ) from None
        return Link(cluster, next(self._endpoints), self._pems)

    async def _authenticate(self, link: Link) -> Metadata:
        request = rpc.AuthenticateRequest(name=self.cluster.user, password=self.cluster.password)
        try:
            with link.calling(link.auth.Authenticate, request, timeout=LONGEST_TRY) as call:
                return Metadata(*NEEDS_LEADER, ("token", (await call).token))
        except RendezvousError as error:
            if "authentication is not enabled" not in str(error):
                raise
            return NEEDS_LEADER

    async def _note_failure(self, link: Link, setback: Setback) -> None:
        """Move on to the next member, unless another caller has."""
        self.last_setback = time.monotonic()
        if link is self._link and not isinstance(setback, Busy):
            if not self._failures:
                self._down_since = time.monotonic()
                log.warning(
                    "cannot reach etcd at %s (%s); trying again", link.endpoint, _gist(setback)
                )
            self._failures += 1
            if len(self.cluster.endpoints) > 1 or not isinstance(setback, Unwell):
                self._link = None
                self.tasks.start(link.close())
            if not self._proven and not isinstance(setback, Silence | Unwell):
                cause = await tls.diagnose(self.cluster, link.endpoint)
                self._mistake = f"etcd at {link.endpoint} {cause}" if cause else self._mistake
        if self._mistake and not self._proven and self._failures >= len(self.cluster.endpoints):
            raise ConfigError(self._mistake) from None

    def _pause(self, tries: int) -> float:
        """Each member gets a try at once; further laps slow down."""
        laps = tries // len(self.cluster.endpoints)
        return min(_FIRST_PAUSE * laps, _LONGEST_PAUSE) * random.uniform(0.5, 1)

    def _release(self) -> None:
        self._users -= 1
        if not self._users and (self._failures or not self._proven):
            self._forget_history()  # The next caller deserves its own warning and diagnosis.
        self._last_used = time.monotonic()
        if self._closer is None:
            bridge.connections.add(self._close)
            self._closer = self.tasks.start(self._close_when_idle())

    async def _close_when_idle(self) -> None:
        while self._users or time.monotonic() - self._last_used < _IDLE_SECONDS:
            await asyncio.sleep(_IDLE_SECONDS)
        self._closer = None
        await self._close()

    async def _close(self) -> None:
        bridge.connections.discard(self._close)
        if self._closer:
            self._closer.cancel()
        link, self._link, self._closer, self._login = self._link, None, None, None
        self._forget_history()
        if link:
            await link.close()


def _gist(setback: Setback) -> str:
    """gRPC's details wrap the cause in several layers of context."""
    return re.split(r"Failed to connect to remote host: |last error: \w+: ", str(setback))[-1]
