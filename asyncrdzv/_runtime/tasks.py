"""Background work, each piece of which has an owner that hears of its failure and can end it."""

import asyncio
import concurrent.futures
import contextlib
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar, TypeVarTuple

import anyio
from anyio.abc import TaskGroup

from asyncrdzv._runtime.logs import log
from asyncrdzv._runtime.time import NEVER, Deadline, Signal

T = TypeVar("T")
Ts = TypeVarTuple("Ts")
Work = Coroutine[Any, Any, T]
AnyFuture = asyncio.Future[Any] | concurrent.futures.Future[Any]


def log_failure(error: BaseException) -> None:
    log.error("a background task has failed; please report this as a bug", exc_info=error)


async def outlast_cancellation(future: asyncio.Future[T]) -> T:
    """Await work that cannot be interrupted. A cancellation is raised once that has ended."""
    cancellation = None
    with anyio.CancelScope(shield=True):
        while not future.done():
            try:
                await asyncio.wait([future])
            except asyncio.CancelledError as error:
                cancellation = error
    if cancellation:
        raise cancellation from future.exception()
    return future.result()


class Task:
    """One coroutine of a `Tasks`. If it is cancelled before its first step, it takes none.

    It is cancelled in asyncio's way, since gRPC replaces a cancellation with one that no scope of
    anyio's would know as its own. So a time limit around a request must be `asyncio.timeout`.
    """

    __slots__ = ("_cancelled", "_outcome", "_running", "_work", "done")

    def __init__(self, work: Work[Any], outcome: AnyFuture | None) -> None:
        self._work: Work[Any] | None = work
        self._outcome = outcome
        self._running: asyncio.Task[Any] | None = None
        self._cancelled = False
        self.done = False

    def cancel(self) -> None:
        self._cancelled = True
        if self._running and self._running is asyncio.current_task():
            # It may return without another await, and then its whole group would be cancelled.
            self._running.get_loop().call_soon(self.cancel)
        elif self._running:
            self._running.cancel()

    async def run(self, on_failure: Callable[[BaseException], None]) -> None:
        """Never raises, so that one task's end cannot take the others of its group along."""
        self._running = asyncio.current_task()
        assert self._work
        assert self._running
        try:
            if not self._cancelled:
                self._settle(await self._work, None)
        except asyncio.CancelledError as error:
            if not (self._running.cancelling() or self._outcome):  # Nobody has asked for this.
                on_failure(error)
        except Exception as error:
            self._settle(None, error) if self._outcome else on_failure(error)
        finally:
            self._work.close()
            if self._outcome:
                self._outcome.cancel()
            # An error's traceback leads here. It must not lead on to the error, or to a node.
            self._work = self._outcome = self._running = None
            self.done = True

    def _settle(self, result: object, error: Exception | None) -> None:
        if outcome := self._outcome:
            with contextlib.suppress(
                asyncio.InvalidStateError, concurrent.futures.InvalidStateError
            ):
                outcome.set_exception(error) if error else outcome.set_result(result)


class Tasks:
    """The background work of one owner, such as a node or a connection, in one task group.

    The group is open for as long as it has a task, and is itself a task of its `parent`. Only the
    bridge's has none. An exception that nobody waits for goes to `on_failure`.
    """

    def __init__(
        self, parent: "Tasks | None", on_failure: Callable[[BaseException], None] = log_failure
    ) -> None:
        self._parent = parent
        self._on_failure = on_failure
        self._group: TaskGroup | None = None
        self._root: asyncio.Task[None] | None = None
        self._unfinished: dict[Task, None] = {}
        self._ended = Signal()
        self._closed = False

    def start(self, work: Work[Any], outcome: AnyFuture | None = None) -> Task:
        """`outcome` gets the result or the exception, and is cancelled if there is neither."""
        task, already_opening = Task(work, outcome), bool(self._unfinished)
        self._unfinished[task] = None
        if self._closed:
            task.cancel()
        if self._group:
            self._group.start_soon(self._run, task, name="asyncrdzv")
        elif not already_opening and self._parent:
            self._parent.start(self._open_group())
        elif not already_opening:
            self._root = asyncio.create_task(self._open_group())
        return task

    def shielded(self, work: Work[T]) -> asyncio.Future[T]:
        """The result of `work`, which runs to its end even if its caller is cancelled."""
        outcome: asyncio.Future[T] = asyncio.get_running_loop().create_future()
        self.start(work, outcome)
        return outcome

    def call(self, callback: Callable[[*Ts], object], *args: *Ts) -> None:
        """Run a callback of the loop's as this owner's work."""
        try:
            callback(*args)
        except Exception as error:
            self._on_failure(error)

    def cancel(self) -> None:
        """Cancel all that has been started so far."""
        for task in self._unfinished:
            task.cancel()

    def close(self) -> None:
        """Cancel all that has been started, and whatever is started from now on."""
        self._closed = True
        self.cancel()

    def abort(self) -> None:
        """Cancel the group itself, with every group below it and all that they start meanwhile."""
        if self._group:
            self._group.cancel_scope.cancel()

    async def wait(self, deadline: Deadline = NEVER) -> None:
        """Until no task is left, and the group has closed."""
        await self._ended.until(lambda: not (self._unfinished or self._group), deadline)

    async def _open_group(self) -> None:
        group = anyio.create_task_group()
        try:
            async with group:
                self._group = group
                first, *others = self._unfinished
                for task in others:
                    self._group.start_soon(self._run, task, name="asyncrdzv")
                await self._run(first)  # This task would only wait, and a new one is dear.
                if not self._unfinished:
                    # An empty group yields once as it closes, and would not wait for a late task.
                    self._group = None
        finally:
            if self._group is group:
                self._group = None
            self._ended.notify()

    async def _run(self, task: Task) -> None:
        try:
            await task.run(self._on_failure)
        finally:
            del self._unfinished[task]
