"""Requests to a cluster: failover, login and retries, on a connection that a process shares."""

import asyncio
import contextlib
import itertools
import math
import re
import socket
import time
from collections.abc import Awaitable, Callable, Iterable, Iterator
from typing import Any, TypeVar

from aetcd import rpc
from grpc.aio import Metadata

from asyncrdzv._etcd import tls
from asyncrdzv._etcd.failures import Busy, NoAnswer, NotServing, RetryableError, TokenExpired
from asyncrdzv._etcd.link import Link
from asyncrdzv._etcd.login import Login
from asyncrdzv._etcd.ops import Compare, Op, Reply
from asyncrdzv._etcd.url import Cluster, route_source
from asyncrdzv._runtime import Task, Tasks, bridge, log
from asyncrdzv._runtime.time import NEVER, Deadline, jitter
from asyncrdzv.errors import ConfigError, EtcdConnectionError

T = TypeVar("T")

#: A try gets the time left to its deadline, but at least this. It waits that long for a login too,
#: but at most `LONGEST_WAIT`, before it moves on to another member.
_SHORTEST_TRY, LONGEST_WAIT = 2.0, 5.0
#: When a request has had no sign of life for this long, the member gets so long to give one.
_OVERDUE_SECONDS, _PROBE_SECONDS = 2.0, 3.0
_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 0.5
_IDLE_SECONDS = 10.0

_pool: dict[Cluster, "Connection"] = {}


class UnansweredError(EtcdConnectionError):
    """The deadline passed after a try that etcd may have carried out."""


def connect(cluster: Cluster) -> "Connection":
    """The process's connection to `cluster`. It opens on use and closes when idle."""
    return _pool.get(cluster) or _pool.setdefault(cluster, Connection(cluster))


class Connection:
    """One process's way to one cluster. It has at most one link, and moves on when that fails.

    A request may take until its deadline, however slow the link is, as long as the member shows
    signs of life. One that does not is left after a few seconds, whatever the deadline.
    """

    def __init__(self, cluster: Cluster) -> None:
        self.cluster = cluster
        #: Its watches, and the requests that outlast their callers.
        self.tasks = Tasks(bridge.tasks)
        #: How often etcd has gone back in time, as it does when it is restored from a snapshot.
        self.rollbacks = 0
        #: When a try last failed, by `time.monotonic`.
        self.last_failure = -math.inf
        #: The latest that a transaction has seen.
        self._revision = 0
        # Nodes spread over the members.
        order = jitter.sample(cluster.endpoints, len(cluster.endpoints))
        self._endpoints = itertools.cycle(order)
        self._link: Link | None = None
        self._pems: list[bytes | None] = []
        self._users = 0
        self._closer: Task | None = None
        self._login = Login(cluster, self.tasks)
        #: That of etcd's leader, as of the latest answer; 0 before the first.
        self._term = 0
        #: The link whose member is being probed.
        self._probed: Link | None = None
        self._probe_seconds = _PROBE_SECONDS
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
            if reply.revision < known:
                self._roll_back(reply.revision)
            self._revision = max(self._revision, reply.revision)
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
        async def attempt(link: Link) -> Any:
            metadata = await self.metadata(link, max(deadline.remaining, _SHORTEST_TRY))
            left = max(deadline.remaining, _SHORTEST_TRY)
            timeout = None if left == math.inf else left
            with (
                link.calling(method(link), request, timeout=timeout, metadata=metadata) as call,
                self._minding(link, metadata),
            ):
                response = await call
            self.note_term(response)
            return response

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
                answers, login, began = link.answers, self._login.metadata, time.monotonic()
                try:
                    result = await attempt(link)
                except RetryableError as failure:
                    if failure.delivered and on_doubt:
                        on_doubt()
                    delivered |= failure.delivered
                    silence = isinstance(failure, NoAnswer)
                    if isinstance(failure, TokenExpired):
                        self._login.refused(login)
                    elif not silence or link.answers == answers:
                        await self._note_failure(link, failure)
                    if deadline.passed and (silence or tries > len(self.cluster.endpoints)):
                        raise (UnansweredError if delivered else EtcdConnectionError)(
                            f"no answer from etcd at {self.cluster} in {deadline.seconds:g} s "
                            f"({_gist(failure)}); check that it runs there, and has a quorum"
                        ) from None
                else:
                    self.note_answer(link)
                    return result
                pause = began + self._pause(tries) - time.monotonic()
                await asyncio.sleep(min(pause, deadline.remaining))
                tries += 1
        finally:
            self._release()

    def metadata(self, link: Link, seconds: float = LONGEST_WAIT) -> Awaitable[Metadata]:
        """What each call carries; logs in first if need be."""
        return self._login.obtain(link, min(seconds, LONGEST_WAIT))

    def note_term(self, response: Any) -> None:
        self._term = response.header.raft_term or self._term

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

    @contextlib.contextmanager
    def _minding(self, link: Link, metadata: Metadata) -> Iterator[None]:
        """While the block runs, probe the member whenever it has answered nobody for a while."""
        term = self._term

        def look(answers: int) -> None:
            if term and term != self._term and link is self._link:
                # A write on its way to the old leader is lost, and etcd takes 7 s to say so.
                self._drop_link()
            elif link.answers == answers and self._probed is not link:
                self._probed = link
                self.tasks.start(self._probe(link, metadata))

        timers: list[asyncio.TimerHandle] = []
        _look_later(look, link, timers)
        try:
            yield
        finally:
            timers.pop().cancel()

    async def _probe(self, link: Link, metadata: Metadata) -> None:
        answers = link.answers
        try:
            if response := await link.aside.probe(metadata, self._probe_seconds):
                self.note_term(response)
        except (Busy, TokenExpired):
            self.note_answer(link)
        except RetryableError as failure:
            if link.answers == answers and link is self._link:
                # etcd may only be overloaded, and starting over does not help with that.
                self._probe_seconds = min(2 * self._probe_seconds, 8 * _PROBE_SECONDS)
                with contextlib.suppress(ConfigError):  # The requests get it too.
                    await self._note_failure(link, failure)
        else:
            self.note_answer(link)
            self._probe_seconds = _PROBE_SECONDS
        finally:
            self._probed = None if self._probed is link else self._probed

    def _roll_back(self, revision: int) -> None:
        """End the watches, which would wait for the old revisions behind a proxy that stayed up."""
        log.warning(
            "etcd at %s has gone back from revision %d to %d; it was restored or wiped",
            *(self.cluster, self._revision, revision),
        )
        self._revision = revision
        self.rollbacks += 1
        self._drop_link()

    def _drop_link(self) -> None:
        if link := self._link:
            self._link = None
            self.tasks.start(link.close())

    async def _note_failure(self, link: Link, failure: RetryableError) -> None:
        """Move on to the next member, unless another caller has."""
        self.last_failure = time.monotonic()
        if link is self._link and not isinstance(failure, Busy):
            if not self._failures:
                self._down_since = time.monotonic()
                log.warning(
                    "cannot reach etcd at %s (%s); trying again", link.endpoint, _gist(failure)
                )
            self._failures += 1
            if isinstance(failure, NoAnswer):
                self._login.suspect(link)
            self._drop_link()  # Even one address may lead to another member next time.
            if not self._proven and not isinstance(failure, NoAnswer | NotServing):
                cause = await tls.diagnose(self.cluster, link.endpoint)
                self._mistake = f"etcd at {link.endpoint} {cause}" if cause else self._mistake
        if self._mistake and not self._proven and self._failures >= len(self.cluster.endpoints):
            raise ConfigError(self._mistake) from None

    def _pause(self, tries: int) -> float:
        """Each member gets a try at once; further laps slow down."""
        laps = tries // len(self.cluster.endpoints)
        return min(_FIRST_PAUSE * laps, _LONGEST_PAUSE) * jitter.uniform(0.5, 1)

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
        link, self._link, self._closer = self._link, None, None
        self._login.forget(self._login.metadata)
        self._revision, self._term, self._probe_seconds = 0, 0, _PROBE_SECONDS
        self._forget_history()
        if link:
            await link.close()


def _look_later(look: Callable[[int], None], link: Link, timers: list[asyncio.TimerHandle]) -> None:
    """Call `look` now and then, with the link's answers as of the time before, until cancelled."""

    def due(answers: int) -> None:
        _look_later(look, link, timers)
        look(answers)

    timers[:] = [asyncio.get_running_loop().call_later(_OVERDUE_SECONDS, due, link.answers)]


def _gist(failure: RetryableError) -> str:
    """gRPC's details wrap the cause in several layers of context, and older ones in more."""
    cause = re.split(r"Failed to connect to remote host: |last error: \w+: ", str(failure))[-1]
    return re.sub(r"^connect: | \(\d+\)$", "", cause)
