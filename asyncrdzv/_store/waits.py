"""Waiting for keys: read, and if they are missing, watch until another read is worthwhile."""

from collections.abc import Awaitable, Callable
from typing import TypeVar

from attrs import define

from asyncrdzv._etcd import Span, Watch
from asyncrdzv._runtime.time import Deadline, Signal
from asyncrdzv._store.layout import is_content, stem_of
from asyncrdzv._store.scope import Scope
from asyncrdzv.errors import StoreTimeoutError

T = TypeVar("T")


@define
class Missing:
    """What a look did not find."""

    #: For the error: "key 'a'".
    what: str
    revision: int
    #: Look again once all of these have been written. If there are none, after any write.
    stems: set[bytes]
    #: Seeing them all written ends the wait, with `None` and without another look.
    sight_suffices: bool = False
    #: Look again after any write here too.
    alarm: Span | None = None


async def wait_for(
    scope: Scope,
    span: Span,
    look: Callable[[bool], Awaitable[T | Missing]],
    deadline: Deadline,
    *,
    watch_first: bool = False,
) -> T:
    """`look` is told whether it is the last look, after which its `Missing` becomes an error.

    `watch_first` saves a read where the keys are likely to be missing.
    """
    waiter = None
    try:
        if watch_first:
            waiter = _Waiter(scope, span)
            await waiter.sighted(Missing("", 0, set()), scope.changed.count, deadline)
        while True:
            futility, late = scope.futility(), deadline.passed
            epoch = scope.changed.count
            found = await look(bool(futility or late))
            if not isinstance(found, Missing):
                return found
            if futility:
                raise type(futility)(f"stopped waiting for {found.what}: {futility}")
            if late:
                raise StoreTimeoutError(
                    f"waited {deadline.seconds:g} s for {found.what}; check the other nodes, or "
                    "raise the timeout"
                )
            waiter = waiter or _Waiter(scope, span)
            if await waiter.sighted(found, epoch, deadline) and found.sight_suffices:
                scope.check()
                return None  # type: ignore[return-value]
    finally:
        if waiter:
            waiter.close()


class _Waiter:
    """The watches of one wait, which tell it when to look again."""

    def __init__(self, scope: Scope, span: Span) -> None:
        self._scope = scope
        self._signal = Signal()
        self._watch = self._open(span)
        self._alarm: Watch | None = None

    def _open(self, span: Span) -> Watch:
        return Watch(self._scope.connection, span, self._signal.notify)

    def close(self) -> None:
        self._watch.close()
        if self._alarm:
            self._alarm.close()

    async def sighted(self, missing: Missing, epoch: int, deadline: Deadline) -> bool:
        """Return when it is time to look again; `True` if all that was missing has been seen."""
        watch, changed = self._watch, self._scope.changed
        watch.listed(missing.revision)
        if missing.alarm and not self._alarm:
            self._alarm = self._open(missing.alarm)

        def disturbed() -> bool:
            return changed.count != epoch or bool(self._alarm and self._alarm.news)

        while await self._signal.until(lambda: watch.news or disturbed(), deadline, also=changed):
            if disturbed():
                if self._alarm:
                    self._alarm.take()
                return False
            updates = watch.take()
            if updates is None or not missing.stems:
                return False
            written = (each.kv.key for each in updates if not each.deleted)
            missing.stems.difference_update(stem_of(key) for key in written if is_content(key))
            if not missing.stems:
                return True
        return False
