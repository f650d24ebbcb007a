"""A watch that outlives reconnects, and says when its reader must list the keys again."""

import asyncio
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, Self

from aetcd import rpc

from asyncrdzv._etcd import ops
from asyncrdzv._etcd.connection import LONGEST_WAIT, Connection
from asyncrdzv._etcd.failures import (
    CompactedError,
    FullError,
    NoAnswer,
    RetryableError,
    TokenExpired,
    classify,
)
from asyncrdzv._etcd.link import Link
from asyncrdzv._etcd.ops import KeyValue, Span
from asyncrdzv._runtime import Task
from asyncrdzv._runtime.time import NEVER


class Update(NamedTuple):
    """One write to a watched key."""

    kv: KeyValue
    deleted: bool


class Watch:
    """Collects the updates to a span, and calls `wake` when there is `news`.

    It starts from now, because a watch from a past revision waits for etcd's 100 ms tick. So its
    reader takes turns: `take()`; if that gives `None`, list the keys and say `listed(revision)`.
    That happens at the start, and after each reconnect, since older etcds can lose events there.
    With `replay`, a reconnect goes on from the last event, unless etcd no longer has the history
    that led there: it was compacted, or etcd was restored from a snapshot or wiped.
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
        #: With `replay`: when each key of the span was written, as of `_revision`.
        self._written: dict[bytes, int] | None = None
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
            # The list may be of an earlier revision than the last one, after a restore.
            self._must_list, self._revision, self._written = False, 0, None
            return None
        updates, self._updates = self._updates, []
        return updates

    def listed(self, revision: int, kvs: Iterable[KeyValue] = ()) -> None:
        """The reader has seen everything up to `revision`. A `replay` needs the keys it found."""
        self._revision = max(self._revision, revision)
        if self._first_began is not None and self._first_began <= revision:
            self._must_list = False
        self._updates = [each for each in self._updates if each.kv.mod_revision > revision]
        if self._replay and not self._must_list:
            self._written = {kv.key: kv.mod_revision for kv in kvs}
            self._note(self._updates)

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
        start = self._revision + 1 if await self._can_resume() else 0
        create = rpc.WatchCreateRequest(
            key=self._span.start, range_end=self._span.end, start_revision=start
        )
        metadata = await self._connection.metadata(link)
        requests = [rpc.WatchRequest(create_request=create)]
        with link.streaming(link.watches.Watch, requests, metadata=metadata) as (call, _):
            try:
                async with asyncio.timeout(LONGEST_WAIT):
                    response = await call.read()
            except TimeoutError:
                raise NoAnswer("no answer in time") from None
            while response and not response.canceled:
                self._connection.note_answer(link)
                self._receive(response, resumed=bool(start))
                response = await call.read()
        if not response:
            raise RetryableError("the watch stream ended")
        if not response.compact_revision:
            raise self._refusal(response.cancel_reason)
        self._written = None

    async def _can_resume(self) -> bool:
        """Whether etcd's keys, as of the last event, are the ones that this watch has seen."""
        if self._written is None:
            return False
        then = ops.get(self._span, revision=self._revision, keys_only=True)
        try:
            found = (await self._connection.read(then, deadline=NEVER)).found[0].kvs
        except CompactedError:
            return False
        except FullError:  # Older etcds refuse even reads, so a list would fail too.
            return True
        return self._written == {kv.key: kv.mod_revision for kv in found}

    def _note(self, updates: Iterable[Update]) -> None:
        if self._written is not None:
            for kv, deleted in updates:
                if deleted:
                    self._written.pop(kv.key, None)
                else:
                    self._written[kv.key] = kv.mod_revision

    def _receive(self, response: Any, *, resumed: bool) -> None:
        if response.created:
            self._refusals = 0
            self._streams += 1
            began = response.header.revision
            self._first_began = began if self._streams == 1 else None
            # A list from before the first stream serves too, if nothing was written in between.
            if not resumed and (self._streams > 1 or began != self._revision):
                self._must_list, self._revision, self._written = True, 0, None
                self._updates.clear()
        # Older etcds can repeat events. One response holds all the events of a revision.
        fresh = [event for event in response.events if event.kv.mod_revision > self._revision]
        if fresh:
            self._revision = fresh[-1].kv.mod_revision
            updates = [Update(each.kv, each.type == rpc.Event.DELETE) for each in fresh]
            self._updates += updates
            self._note(updates)
        if self.news:
            self._wake()

    def _refusal(self, reason: str) -> Exception:
        # etcd 3.4 says "permission denied" for an expired token too, so log in again first.
        self._refusals += 1
        if self._connection.cluster.password and self._refusals < 3:
            return TokenExpired(reason)
        return classify(self._connection.cluster, None, reason)
