"""`Job` and `list_jobs`, for observers and operators."""

import contextlib
from collections.abc import AsyncGenerator

from asyncrdzv import _runtime
from asyncrdzv._etcd import LeaseGoneError, Span, connect, ops, parse_url
from asyncrdzv._protocol.keys import checked_id, jobs_root, unescape
from asyncrdzv._protocol.records import Ousted
from asyncrdzv._rendezvous.observer import Observer, read_status
from asyncrdzv._rendezvous.reports import Event, Status, some
from asyncrdzv._rendezvous.site import Listed, Site, put
from asyncrdzv._runtime import on_loop
from asyncrdzv._runtime.time import Deadline, Duration, seconds, timeout_seconds
from asyncrdzv.errors import ConfigError, RendezvousError


class Job:
    """A job, for those who watch or manage it without joining. It holds nothing to close.

    Args:
        url: Where etcd is.
        run_id: The job's name.
        timeout: How long a call waits for etcd.
    """

    def __init__(self, url: str, run_id: str, *, timeout: Duration | None = 10) -> None:
        self._site = Site(parse_url(url), run_id)
        self._timeout = timeout_seconds("timeout", timeout)

    def __repr__(self) -> str:
        return f"<Job {self.run_id!r} at {self._site.url}>"

    @property
    def run_id(self) -> str:
        """The job's name."""
        return self._site.run_id

    @on_loop
    async def status(self) -> Status:
        """The job now. One that etcd does not know has the state `"absent"`."""
        return await read_status(self._site, Deadline(self._timeout))

    async def events(self) -> AsyncGenerator[Event, None]:
        """A `"snapshot"`, then everything that happens, in order, through all runs and for ever.

        It outlasts reconnects. If etcd compacted its history during one, another snapshot comes.
        """
        observer = Observer(self._site, self._timeout)
        try:
            while True:
                yield await _runtime.call(observer.next())
        finally:
            _runtime.soon(observer.close)

    @on_loop
    async def evict(self, node_id: str) -> None:
        """Remove a node. The others regroup, and its `join()` raises `EvictedError` for good."""
        site, deadline = self._site, Deadline(self._timeout)
        key = site.keys.member(checked_id("node_id", node_id))
        while True:
            listed = await self._live_run(deadline)
            if key not in listed:
                raise RendezvousError(
                    f"{site} has no node {node_id!r}; its nodes are {some(self._node_ids(listed))}"
                )
            with contextlib.suppress(LeaseGoneError):
                if await site.evict("evicted", listed[key], listed[site.keys.run], deadline):
                    return

    @on_loop
    async def finish(self, linger: Duration = 0) -> None:
        """End the run, as `Rendezvous.finish` does."""
        site, deadline, lingering = self._site, Deadline(self._timeout), seconds("linger", linger)
        while True:
            run = (await self._live_run(deadline))[site.keys.run]
            with contextlib.suppress(LeaseGoneError):
                if await site.finish(run, [ops.held_by(run.key, run.lease)], lingering, deadline):
                    return

    @on_loop
    async def reset(self, *, force: bool = False) -> None:
        """Delete all that etcd has of the job. One with nodes needs `force`, which evicts them."""
        site, deadline = self._site, Deadline(self._timeout)
        while True:
            listed = await self._list(deadline)
            if (names := self._node_ids(listed)) and not force:
                raise RendezvousError(
                    f"{site} is live ({some(names)}); stop its nodes first, or force the reset"
                )
            if names and (run := listed.get(site.keys.run)):
                notice = put(site.keys.ousted, Ousted("reset"), run.lease)
                with contextlib.suppress(LeaseGoneError):
                    await site.connection.txn(
                        [site.same(run.key, listed)], [notice], deadline=deadline
                    )
            if await site.wipe(listed, [] if force else [ops.absent(site.members)], deadline):
                break
        linger = site.keys.linger
        await site.connection.txn(
            [site.same(linger, listed)], [ops.delete(linger)], deadline=deadline
        )

    async def _list(self, deadline: Deadline) -> Listed:
        get = ops.get(self._site.overview, keys_only=True)
        return (await self._site.connection.read(get, deadline=deadline)).by_key()

    async def _live_run(self, deadline: Deadline) -> Listed:
        listed = await self._list(deadline)
        if self._site.keys.run not in listed or not self._node_ids(listed):
            raise RendezvousError(
                f"{self._site} has no nodes at {self._site.url}; check the run_id and the prefix"
            )
        return listed

    def _node_ids(self, listed: Listed) -> list[str]:
        members = self._site.keys.members
        return [unescape(key.removeprefix(members)) for key in listed if key.startswith(members)]


@on_loop
async def list_jobs(url: str, *, timeout: Duration | None = 10) -> list[Job]:
    """The jobs under the URL's prefix, ordered by `run_id`."""
    parsed, deadline = parse_url(url), Deadline(timeout_seconds("timeout", timeout))
    connection, root = connect(parsed.cluster), jobs_root(parsed.prefix)
    start, end = Span.under(root)
    jobs: dict[str, Job] = {}
    while True:  # One key from each job, so that no job's store is listed.
        get = ops.get(Span(start, end), limit=1, keys_only=True)
        if not (first := (await connection.read(get, deadline=deadline)).found[0].kvs):
            return [jobs[run_id] for run_id in sorted(jobs)]
        segment, slash, _ = first[0].key.removeprefix(root).partition(b"/")
        start = Span.under(root + segment + slash).end if slash else first[0].key + b"\0"
        with contextlib.suppress(ConfigError):  # Another program's key.
            if slash:
                jobs[unescape(segment)] = Job(url, unescape(segment), timeout=timeout)
