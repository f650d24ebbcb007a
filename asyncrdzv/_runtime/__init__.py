"""The one background event loop, which owns every channel, lease and watch of the process.

Callers hand coroutines to it. No user code runs there, so a user's blocked loop costs no lease.
"""

import asyncio
import atexit
import collections
import concurrent.futures
import contextlib
import contextvars
import functools
import logging
import os
import sys
import threading
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, Concatenate, ParamSpec, TypeVar

from asyncrdzv.errors import RendezvousError

P = ParamSpec("P")
T = TypeVar("T")
Work = Coroutine[Any, Any, T]

log = logging.getLogger("asyncrdzv")

#: What to close when the interpreter exits, in two phases: etcd's users, then its connections.
users: set[Callable[[], Awaitable[None]]] = set()
connections: set[Callable[[], Awaitable[None]]] = set()

#: What to end last of all, with or without a loop: the etcd servers of this process.
servers: set[Callable[[], None]] = set()

_EXIT_SECONDS = 2.0

_lock = threading.RLock()
_loop: asyncio.AbstractEventLoop | None = None
_thread: threading.Thread | None = None
_unusable: str | None = None
_tasks: set[asyncio.Task[Any]] = set()


class _Inbox:
    """`call_soon_threadsafe` for blocking callers, which trades the GIL with them less often."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._calls: collections.deque[Callable[[], object]] = collections.deque()
        self._reader, self._writer = os.pipe()
        contextvars.Context().run(loop.add_reader, self._reader, self._run)

    def post(self, call: Callable[[], object]) -> None:
        self._calls.append(call)
        os.write(self._writer, b".")

    def _run(self) -> None:
        os.read(self._reader, 4096)
        while self._calls:
            self._calls.popleft()()


_inbox: _Inbox


def submit(work: Work[T]) -> concurrent.futures.Future[T]:
    """Start `work` on the background loop, from any thread."""
    return asyncio.run_coroutine_threadsafe(work, _loop_for(work))


def _loop_for(work: Work[Any]) -> asyncio.AbstractEventLoop:
    if _unusable:
        work.close()
        raise RendezvousError(_unusable)
    return _loop or _start()


async def call(work: Work[T]) -> T:
    """Await `work` from any loop. Cancelling the caller cancels it."""
    if asyncio.get_running_loop() is _loop:
        return await work
    return await _interruptible(asyncio.wrap_future(submit(work)))


def _interruptible(future: asyncio.Future[T]) -> asyncio.Future[T]:
    """A notebook's kernel acts on an interrupt only when its loop wakes for some other reason."""
    if "ipykernel" in sys.modules and not future.done():
        future.get_loop().call_later(0.2, _interruptible, future)
    return future


def block(work: Work[T]) -> T:
    """Block this thread until `work` ends. An interrupt cancels it."""
    # This is the store's hot path. A bare lock costs far less than a concurrent future, and the
    # task releases it itself, a turn of the loop sooner than a callback would.
    loop, context, done = _loop_for(work), contextvars.copy_context(), threading.Lock()
    tasks: list[asyncio.Task[None]] = []
    results: list[T] = []
    errors: list[BaseException] = []

    async def run() -> None:
        try:
            results.append(await work)
        except asyncio.CancelledError:
            errors.append(SystemExit())  # A caller that still waits is a daemon thread, at exit.
        except BaseException as error:
            errors.append(error)
        _tasks.discard(tasks.pop())
        done.release()

    def start() -> None:
        tasks.append(task := loop.create_task(run(), context=context))
        _tasks.add(task)

    done.acquire()
    try:
        _inbox.post(start)
        done.acquire()
    except BaseException:
        # A turn later, so that the task has begun.
        _inbox.post(lambda: [loop.call_soon(task.cancel) for task in tasks])
        raise
    if errors:
        # An error's traceback holds this frame. Holding the error too would keep its node alive.
        raise errors.pop()
    return results.pop()


def on_loop(method: Callable[P, Work[T]]) -> Callable[P, Work[T]]:
    """Make a coroutine function run on the background loop, whoever awaits it."""

    @functools.wraps(method)
    async def handed_over(*args: P.args, **kwargs: P.kwargs) -> T:
        return await call(_bind(method, args, kwargs))

    return handed_over


def blocking(
    method: Callable[Concatenate[Any, P], Work[T]],
) -> Callable[Concatenate[Any, P], T]:
    """The twin of an `on_loop` method, for a class that keeps the async object in `_async`."""
    inner = method.__wrapped__  # type: ignore[attr-defined]

    @functools.wraps(method)
    def twin(self: Any, /, *args: P.args, **kwargs: P.kwargs) -> T:
        result: T = block(_bind(inner, (self._async, *args), kwargs))
        return result

    return twin


def _bind(method: Callable[..., Work[T]], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Work[T]:
    """A generator among the arguments is the user's code, so it runs here and not on the loop."""
    if kwargs:
        kwargs = {name: _drained(each) for name, each in kwargs.items()}
    return method(*map(_drained, args), **kwargs)


def _drained(value: Any) -> object:
    return list(value) if hasattr(value, "__next__") else value


def spawn(work: Work[T]) -> asyncio.Task[T]:
    """On the background loop: start a task that outlives its caller."""
    task = asyncio.create_task(work)
    _tasks.add(task)
    task.add_done_callback(_tasks.discard)
    return task


def soon(cleanup: Callable[[], Work[None]]) -> None:
    """Start `cleanup` without waiting. Safe in a finalizer; does nothing after a fork or exit."""
    if _loop and not _unusable:
        _loop.call_soon_threadsafe(lambda: spawn(cleanup()))


def _start() -> asyncio.AbstractEventLoop:
    global _loop, _inbox, _thread
    with _lock:
        if _loop is None:
            loop = asyncio.SelectorEventLoop()
            _inbox = _Inbox(loop)
            _thread = threading.Thread(target=loop.run_forever, name="asyncrdzv", daemon=True)
            _thread.start()
            _loop = loop
        return _loop


async def _wind_down() -> None:
    for closers in (users, connections):
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_EXIT_SECONDS):
                await asyncio.gather(*(close() for close in closers), return_exceptions=True)
        if others := asyncio.all_tasks() - {asyncio.current_task()}:
            for task in others:
                task.cancel()
            await asyncio.wait(others, timeout=_EXIT_SECONDS)


# Exit handlers run last in, first out: whoever imported us, then `_stop`, then this.
@atexit.register
def _stop_servers() -> None:
    for stop in list(servers):
        stop()


@atexit.register
def _stop() -> None:
    global _unusable
    if _loop is None or _thread is None or _unusable:
        return
    done = submit(_wind_down())
    _unusable = "asyncrdzv has shut down, because the interpreter is exiting"
    with contextlib.suppress(KeyboardInterrupt):
        done.result()
        _loop.call_soon_threadsafe(_loop.stop)
        _thread.join()
        _loop.close()


def _after_fork() -> None:
    global _unusable
    if _loop is not None:
        _unusable = (
            "this process was forked from one that uses asyncrdzv, and gRPC does not survive a "
            "fork; start it with multiprocessing's 'spawn' method"
        )


os.register_at_fork(after_in_child=_after_fork)
