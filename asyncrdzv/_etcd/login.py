"""Getting a token for a user's password, also from an etcd that a crowd of logins keeps busy."""

import contextlib
import copy

from aetcd import rpc
from attrs import define
from grpc.aio import Metadata

from asyncrdzv._etcd.failures import NoAnswer, RetryableError, TokenExpired
from asyncrdzv._etcd.link import NEEDS_LEADER, Link
from asyncrdzv._etcd.url import Cluster, Endpoint
from asyncrdzv._runtime import Tasks
from asyncrdzv._runtime.time import Deadline, Signal
from asyncrdzv.errors import RendezvousError

_FIRST_PATIENCE = 60.0
_CHECK_SECONDS = 2.0


@define
class _Try:
    """One login at one member."""

    ended: bool = False
    error: Exception | None = None


class Login:
    """One process's token for one cluster. Each member has at most one of its logins at a time.

    Checking a password costs etcd about 75 ms, and it goes on after the client has given up. So a
    crowd that gave up and asked again would never get in. Here a caller may give up, but the login
    runs on, over a link that no ping ends, and whoever asks next gets its token.
    """

    def __init__(self, cluster: Cluster, tasks: Tasks) -> None:
        self._cluster = cluster
        self._tasks = tasks
        self._without_token = NEEDS_LEADER if cluster.user is None else None
        #: What each call carries, or `None` until there is a token.
        self.metadata: Metadata | None = self._without_token
        self._tries: dict[Endpoint, _Try] = {}
        self._try_ended = Signal()
        self._patience = _FIRST_PATIENCE
        self._checking = False

    async def obtain(self, link: Link, seconds: float) -> Metadata:
        """The metadata, after waiting this long at most for a login at the link's member."""
        if self.metadata is None:
            running = self._tries.get(link.endpoint) or self._start(link)
            await self._try_ended.until(lambda: self.metadata or running.ended, Deadline(seconds))
            if self.metadata is None:
                error = copy.copy(running.error) or NoAnswer("no answer to the login in time")
                if isinstance(error, RetryableError):
                    error.delivered = False  # The caller's own request has not been sent.
                raise error
        return self.metadata

    def forget(self, metadata: Metadata | None) -> None:
        """Log in again at the next call, unless that has happened since `metadata` was used."""
        if self.metadata is metadata:
            self.metadata = self._without_token

    def refused(self, metadata: Metadata | None) -> None:
        """etcd wants a new token, or a first one."""
        if self._cluster.password:
            self._without_token = None
        self.forget(metadata)

    def suspect(self, link: Link) -> None:
        """The member has gone silent. Find out in the background whether the token is why."""
        if self.metadata not in (None, NEEDS_LEADER) and not self._checking:
            self._checking = True
            self._tasks.start(self._check_token(link.twin(), self.metadata))

    def _start(self, link: Link) -> _Try:
        running = self._tries[link.endpoint] = _Try()
        self._tasks.start(self._run(link.twin(patient=True), running))
        return running

    async def _run(self, link: Link, running: _Try) -> None:
        try:
            self.metadata = await self._authenticate(link)
        except Exception as error:  # Whatever it is, it belongs to those who wait.
            running.error = error
            self._patience *= 2 if isinstance(error, NoAnswer) else 1
        finally:
            running.ended = True
            del self._tries[link.endpoint]
            self._try_ended.notify()
            await link.close()

    async def _authenticate(self, link: Link) -> Metadata:
        cluster = self._cluster
        request = rpc.AuthenticateRequest(name=cluster.login_name, password=cluster.password)
        options = {"timeout": self._patience, "metadata": NEEDS_LEADER}
        try:
            with link.calling(link.auth.Authenticate, request, **options) as call:
                return Metadata(*NEEDS_LEADER, ("token", (await call).token))
        except RendezvousError as error:
            if "authentication is not enabled" not in str(error):
                raise
            return NEEDS_LEADER

    async def _check_token(self, link: Link, metadata: Metadata) -> None:
        """etcd's default token names an entry of its log, and a call with it waits for that entry.

        After a restore from a snapshot, that wait does not end. So a token is bad if a member is
        silent to it, between two answers to a call without one.
        """
        try:
            with contextlib.suppress(RetryableError):
                await _probe_without_token(link)
                try:
                    await link.probe(metadata, _CHECK_SECONDS)
                except NoAnswer:
                    await _probe_without_token(link)
                    self.forget(metadata)
        finally:
            self._checking = False
            await link.close()


async def _probe_without_token(link: Link) -> None:
    with contextlib.suppress(TokenExpired):  # To be asked for a login is an answer too.
        await link.probe(NEEDS_LEADER, _CHECK_SECONDS / 4)
