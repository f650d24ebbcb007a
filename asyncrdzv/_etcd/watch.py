"""A watch that outlives reconnects, and says when its reader must list the keys again."""

import asyncio
import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple, Self

from aetcd import rpc

from asyncrdzv._etcd.connection import LONGEST_TRY, Connection
from asyncrdzv._etcd.failures import Setback, Silence, TokenExpired, classify
from asyncrdzv._etcd.link import Link
from asyncrdzv._etcd.ops import KeyValue, Span
from asyncrdzv._runtime import Task


class Update(NamedTuple):
    """One write to a watched key."""

    kv: KeyValue
    deleted: bool


class Watch:
    """Collects the updates to a span, and calls `wake` when there is `news`.

    It starts from now, because a watch from a past revision waits for etcd's 100 ms tick. So its
    reader takes turns: `take()`; if that gives `None`, list the keys and say `listed(revision)`.
    That happens at the start, and after each reconnect, since older etcds can lose events there.
    With `replay`, a reconnect goes on from the last event, and only a compaction costs a list.
    """

    def __init__(
        self, connection: Connection, span: Span, wake: Callable[[], None], *, replay: bool = False
    ) -> None:
        self._connection = connection
        self._span = span
        self._wake = wake
        self._replay = replay
        self._updates: list[Update] = []
        self._must_list = False
        self._revision = 0
        #: The revision from which the first stream began, until there is a second.
        self._first_began: int | None = None
        self._streams = 0
        self._error: Exception | None = None
        self._task: Task | None = connection.tasks.start(self._run())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def close(self) -> None:
        # Letting go of both frees the stream's buffers now, and not at the next full collection.
        if self._task:
            self._task.cancel()
        self._task, self._wake = None, lambda: None

    @property
    def news(self) -> bool:
        return bool(self._must_list or self._updates or self._error)

    @property
    def failed(self) -> bool:
        return self._error is not None

    def take(self) -> list[Update] | None:
        if self._error:
            raise self._error
        if self._must_list:
            self._must_list = False
            return None
        updates, self._updates = self._updates, []
        return updates

    def listed(self, revision: int) -> None:
        """The reader has seen everything up to `revision`."""
        self._revision = max(self._revision, revision)
        if self._first_began is not None and self._first_began <= revision:
            self._must_list = False
        self._updates = [each for each in self._updates if each.kv.mod_revision > revision]

    async def _run(self) -> None:
        self._refusals = 0
        try:
            while True:
                await self._connection.retry(self._stream)
        except Exception as error:  # Whatever it is, the reader must not wait on in vain.
            self._error = error
            self._wake()

    async def _stream(self, link: Link) -> None:
        """Returns, to be called again at once, when etcd has cancelled the watch."""
        start = self._revision + 1 if self._replay and self._revision else 0
        create = rpc.WatchCreateRequest(
            key=self._span.start, range_end=self._span.end, start_revision=start
        )
        metadata = await self._connection.metadata(link)
        with link.calling(link.watches.Watch, metadata=metadata) as call:
            try:
                async with asyncio.timeout(LONGEST_TRY):
                    # If the call has ended already, the read says why.
                    with contextlib.suppress(asyncio.InvalidStateError, rpc.AioRpcError):
                        await call.write(rpc.WatchRequest(create_request=create))
                    response = await call.read()
            except TimeoutError:
                raise Silence("no answer in time") from None
            while response and not response.canceled:
                self._connection.note_answer(link)
                self._receive(response, resumed=bool(start))
                response = await call.read()
        if not response:
            raise Setback("the watch stream ended")
        if not response.compact_revision:
            raise self._refusal(response.cancel_reason)
        self._revision = 0

    def _receive(self, response: Any, *, resumed: bool) -> None:
        if response.created:
            self._refusals = 0
            self._streams += 1
            began = response.header.revision
            self._first_began = began if self._streams == 1 else None
            # A list from before the first stream serves too, if nothing was written in between.
            if not resumed and (self._streams > 1 or began > self._revision):
                self._must_list, self._revision = True, 0
                self._updates.clear()
        # Older etcds can repeat events. One response holds all the events of a revision.
        fresh = [event for event in response.events if event.kv.mod_revision > self._revision]
        if fresh:
            self._revision = fresh[-1].kv.mod_revision
            self._updates += (Update(each.kv, each.type == rpc.Event.DELETE) for each in fresh)
        if self.news:
            self._wake()

    def _refusal(self, reason: str) -> Exception:
        # etcd 3.4 says "permission denied" for an expired token too, so log in again first.
        self._refusals += 1
        if self._connection.cluster.user and self._refusals < 3:
            return TokenExpired(reason)
        return classify(self._connection.cluster, None, reason)
