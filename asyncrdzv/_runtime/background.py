"""The one background event loop, which does all of the process's I/O, and the bridge to it."""

import asyncio
import atexit
import concurrent.futures
import contextlib
import functools
import os
import queue
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor  # An exit handler could not import it any more.
from typing import Any, Concatenate, ParamSpec, TypeVar

import anyio

from asyncrdzv._runtime.logs import LogRelay
from asyncrdzv._runtime.tasks import Task, Tasks, Work, log_failure
from asyncrdzv._runtime.time import Deadline
from asyncrdzv.errors import RendezvousError

P = ParamSpec("P")
T = TypeVar("T")

_EXIT_SECONDS = 2.0
_SIGNAL_SECONDS = 1.0


class ThreadSignal:
    """Stands in for a signal on a thread other than the main one, which can get none.

    Its handler runs on that thread, when that next waits for the bridge or while it does.
    """

    def __init__(self, handler: Callable[[], None]) -> None:
        self._handler = handler
        self._sent = False
        self._wakes = queue.SimpleQueue[None]()

    def send(self) -> None:
        """From any thread."""
        self._sent = True
        self._wakes.put(None)

    def wake_for(self, outcome: asyncio.Future[Any]) -> None:
        if not outcome.cancelled():
            outcome.exception()  # Or asyncio would log the error of a caller that is interrupted.
        self._wakes.put(None)

    def handle_until(self, outcome: asyncio.Future[Any]) -> None:
        while not outcome.done():
            # A real signal that comes just before the thread sleeps is handled only when it wakes.
            with contextlib.suppress(queue.Empty):
                self._wakes.get(timeout=_SIGNAL_SECONDS)
            if self._sent:
                self._sent = False
                self._handler()


class _Caller(threading.local):
    """What is known of the thread that calls the bridge."""

    is_the_loop = False
    #: It is inside a blocking twin, where `call` has no event loop to wait in.
    blocks = False
    signal: ThreadSignal | None = None


class Bridge:
    """Runs coroutines on the background loop, for callers on any thread or event loop.

    Only asyncrdzv's own code runs there, so nothing that a user does can cost a lease. That means
    that a caller checks and converts a user's arguments before it hands anything over.
    """

    def __init__(self) -> None:
        #: The task groups of all nodes and connections.
        self.tasks = Tasks(None)
        #: The callers' work. Each has an owner in its caller, so it is spared the cost of a task
        #: group, which is a sixth of a store's `get`.
        self._calls: dict[Task, asyncio.Task[None]] = {}
        #: What to close when the interpreter exits: first etcd's users, then its connections.
        self.users: set[Callable[[], Work[None]]] = set()
        self.connections: set[Callable[[], Work[None]]] = set()
        #: What to end last of all, with or without a loop: the etcd servers of this process.
        self.servers: set[Callable[[], None]] = set()
        self._caller = _Caller()
        self._starting = threading.RLock()
        self._loop: asyncio.AbstractEventLoop | None = None
        self._exiting = asyncio.Event()
        #: Why no more work is taken.
        self._unusable: str | None = None

    def submit(self, work: Work[T]) -> concurrent.futures.Future[T]:
        """Start `work`, from any thread. Cancelling the future cancels it."""
        outcome: concurrent.futures.Future[T] = concurrent.futures.Future()
        self._loop_for(work).call_soon_threadsafe(self._begin_submitted, work, outcome)
        return outcome

    async def call(self, work: Work[T]) -> T:
        """Await `work` from any loop. Cancelling the caller cancels it."""
        if self._caller.is_the_loop:
            return await work
        if self._caller.blocks:
            return self.block(work)
        return await interruptible(asyncio.wrap_future(self.submit(work)))

    def block(self, work: Work[T]) -> T:
        """Block this thread until `work` ends. An interrupt cancels it.

        The future is asyncio's, which has no lock. An interrupt can leave the lock of a
        `concurrent.futures.Future` held, and the loop would wait for that for ever.
        """
        loop, signal = self._loop_for(work), self._caller.signal or ThreadSignal(lambda: None)
        outcome: asyncio.Future[T] = loop.create_future()
        outcome.add_done_callback(signal.wake_for)
        task = Task(work, outcome)
        try:
            loop.call_soon_threadsafe(self._begin, task)
            signal.handle_until(outcome)
            if outcome.cancelled():
                raise SystemExit  # Only a daemon thread still waits when the loop ends.
            return outcome.result()
        finally:
            if not outcome.done():
                self._cancel(task)
            del outcome  # An error's traceback holds this frame, which must not hold the error.

    @contextlib.contextmanager
    def receiving(self, signal: ThreadSignal) -> Iterator[None]:
        """Let `signal` interrupt this thread's calls of `block`."""
        before, self._caller.signal = self._caller.signal, signal
        try:
            yield
        finally:
            self._caller.signal = before

    def drive(self, steps: Work[T]) -> T:
        """Run a coroutine that awaits nothing but `call` on this thread, with no event loop."""
        before, self._caller.blocks = self._caller.blocks, True
        try:
            steps.send(None)
        except StopIteration as end:
            result: T = end.value
            return result
        finally:
            self._caller.blocks = before
        raise AssertionError("a method with a blocking twin may await only the bridge")

    def soon(self, cleanup: Callable[[], Work[None]]) -> None:
        """Start `cleanup` without waiting. Safe in a finalizer; idle after a fork or at exit."""
        if self._loop and not self._unusable:
            self._loop.call_soon_threadsafe(lambda: self.tasks.start(cleanup()))

    def stop(self) -> None:
        """Close everything, since the interpreter exits."""
        try:
            if self._loop and not self._unusable:
                self._unusable = "asyncrdzv has shut down, because the interpreter is exiting"
                self._loop.call_soon_threadsafe(self._exiting.set)
                with contextlib.suppress(KeyboardInterrupt):
                    self._thread.join()
                    self._logs.close(_EXIT_SECONDS)
        finally:
            for stop in list(self.servers):
                stop()

    def note_fork(self) -> None:
        if self._loop:
            self._unusable = (
                "this process was forked from one that uses asyncrdzv, and gRPC does not survive a "
                "fork; start it with multiprocessing's 'spawn' method"
            )

    def _loop_for(self, work: Work[Any]) -> asyncio.AbstractEventLoop:
        if self._unusable:
            work.close()
            raise RendezvousError(self._unusable)
        return self._loop or self._start()

    def _start(self) -> asyncio.AbstractEventLoop:
        with self._starting:
            if self._loop is None:
                # Never uvloop, whatever the program's policy: torch exports its own copy of libuv,
                # and where those symbols are global, uvloop runs on a mix of the two.
                loop = asyncio.SelectorEventLoop()
                executor = ThreadPoolExecutor(thread_name_prefix="asyncrdzv")
                loop.set_default_executor(executor)
                self._thread = threading.Thread(
                    target=self._run, args=[loop], name="asyncrdzv", daemon=True
                )
                self._logs = LogRelay(self._thread)
                self._thread.start()
                self._loop = loop
            return self._loop

    def _run(self, loop: asyncio.AbstractEventLoop) -> None:
        self._caller.is_the_loop = True
        with contextlib.closing(loop):
            loop.run_until_complete(self._serve())

    async def _serve(self) -> None:
        self.tasks.start(anyio.sleep_forever())  # Keeps the group open between calls.
        await self._exiting.wait()
        for closers in (self.users, self.connections):
            closing = Tasks(self.tasks, on_failure=lambda error: None)
            for close in list(closers):
                closing.start(close())
            await closing.wait(Deadline(_EXIT_SECONDS))
            self.tasks.abort()
            for call in self._calls:
                call.cancel()
            if self._calls:
                await asyncio.wait(self._calls.values(), timeout=_EXIT_SECONDS)
            await self.tasks.wait(Deadline(_EXIT_SECONDS))
        # gRPC's own tasks outlive their calls a little, and Python reports each that is left.
        if others := asyncio.all_tasks() - {asyncio.current_task()}:
            for task in others:
                task.cancel()
            await asyncio.wait(others, timeout=_EXIT_SECONDS)

    def _begin(self, task: Task) -> None:
        self._calls[task] = asyncio.create_task(self._run_call(task), name="asyncrdzv")

    def _begin_submitted(self, work: Work[T], outcome: concurrent.futures.Future[T]) -> None:
        task = Task(work, outcome)
        self._begin(task)
        outcome.add_done_callback(functools.partial(self._pass_on_cancel, task))

    async def _run_call(self, task: Task) -> None:
        await task.run(log_failure)
        del self._calls[task]

    def _pass_on_cancel(self, task: Task, outcome: concurrent.futures.Future[Any]) -> None:
        if outcome.cancelled():
            self._cancel(task)

    def _cancel(self, task: Task) -> None:
        if self._loop:
            with contextlib.suppress(RuntimeError):  # The loop has closed, at exit.
                self._loop.call_soon_threadsafe(task.cancel)


def interruptible(future: asyncio.Future[T]) -> asyncio.Future[T]:
    """A notebook's kernel acts on an interrupt only when its loop wakes for some other reason."""
    if "ipykernel" in sys.modules and not future.done():
        future.get_loop().call_later(0.2, interruptible, future)
    return future


def blocking(method: Callable[Concatenate[Any, P], Work[T]]) -> Callable[Concatenate[Any, P], T]:
    """The twin of a facade's coroutine method, for a class with the same kind of handle."""

    @functools.wraps(method)
    def twin(self: Any, /, *args: P.args, **kwargs: P.kwargs) -> T:
        return bridge.drive(method(self, *args, **kwargs))

    return twin


bridge = Bridge()
# Exit handlers run last in, first out, so those of whoever imported us can still use the bridge.
atexit.register(bridge.stop)
os.register_at_fork(after_in_child=bridge.note_fork)
