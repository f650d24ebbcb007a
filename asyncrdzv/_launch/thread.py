"""The thread on which a `launch` runs, so that nothing that the caller does can hold it up."""

import asyncio
import contextlib
import contextvars
import signal
import threading
from concurrent.futures import Future
from typing import Any, TypeVar

import anyio

from asyncrdzv._agent.conf import read_conf
from asyncrdzv._etcd import ops, parse_url
from asyncrdzv._launch import call
from asyncrdzv._launch.plan import LaunchPlan
from asyncrdzv._launch.workers import LaunchedWorkers
from asyncrdzv._launcher.context import LauncherContext, StopRequest, run_in_context
from asyncrdzv._launcher.failure import HostFailedError
from asyncrdzv._launcher.waiting import first_of
from asyncrdzv._local import LocalEtcd
from asyncrdzv._rendezvous import JobHandle
from asyncrdzv._runtime import Work, bridge
from asyncrdzv._runtime.time import Deadline
from asyncrdzv.errors import RendezvousError, WorkerFailedError

T = TypeVar("T")

_ETCD_SECONDS = 10.0
#: A notebook's kernel acts on an interrupt only when its loop wakes.
_WAKE_SECONDS = 0.2


class LauncherThread:
    """Starts the etcd and the workers, and ends them. Linux kills the workers if it ends first.

    Its three futures are resolved in order, and never fail. Its public methods are for callers.
    """

    def __init__(self, plan: LaunchPlan, function: bytes | None) -> None:
        self._plan, self._function = plan, function
        self._loop = asyncio.SelectorEventLoop()
        self._stop = StopRequest()
        self._released = asyncio.Event()
        self._workers: LaunchedWorkers | None = None
        self.url = ""
        #: The workers run, or could not be started.
        self.started: Future[None] = Future()
        #: No worker is left, and `error` or `result` is set.
        self.ended: Future[None] = Future()
        #: The private etcd has gone too.
        self.closed: Future[None] = Future()
        self.has_started = False
        self.error: Exception | None = None
        #: What the function returned, pickled.
        self.result: bytes | None = None
        threading.Thread(target=self._main, name="asyncrdzv-launch", daemon=True).start()

    @property
    def pids(self) -> list[int]:
        return self._workers.pids if self._workers else []

    async def resize(self, nodes: int) -> None:
        """A caller that is cancelled stops waiting, and the resize goes on."""
        assert self._workers
        resized = self._submit(self._workers.resize(nodes))
        await until_any(resized, self.ended)
        if not resized.done() or resized.cancelled():
            raise self._workers.ended_error()
        resized.result()

    def stop(self, *, at_once: bool) -> None:
        """Have the workers ended with SIGTERM, or `at_once` with SIGKILL."""

        async def request() -> None:
            self._stop.make(signal.SIGTERM)
            if at_once:
                self._stop.insisted.set()

        self._submit(request())

    def release(self) -> None:
        """Let the private etcd go once the workers have. Safe in a finalizer."""
        with contextlib.suppress(RuntimeError):  # The loop has closed.
            self._loop.call_soon_threadsafe(self._released.set)

    def _submit(self, work: Work[T]) -> Future[T]:
        try:
            # With the caller's context, a new worker's output would go to a cell that has ended.
            return contextvars.Context().run(asyncio.run_coroutine_threadsafe, work, self._loop)
        except RuntimeError:  # The loop has closed.
            work.close()
            return Future()

    def _main(self) -> None:
        try:
            with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
                runner.run(self._run())
        finally:
            for future in self.started, self.ended, self.closed:
                _resolve(future)

    async def _run(self) -> None:
        async with contextlib.AsyncExitStack() as stack:
            try:
                if job := await first_of(lambda: self._reach_etcd(stack), self._stop.wait):
                    await run_in_context(
                        self._run_workers,
                        options=self._plan.launcher_options,
                        embedded=True,
                        conf=read_conf("", {}),
                        url=self.url,
                        job=job,
                        size=self._plan.nodes,
                        stop=self._stop,
                    )
            except Exception as error:
                self.error = _for_the_caller(error)
            _resolve(self.started)
            _resolve(self.ended)
            await self._released.wait()

    async def _reach_etcd(self, stack: contextlib.AsyncExitStack) -> JobHandle:
        """A wrong URL or password is refused here, where the workers would wait for long."""
        self.url = self._plan.url or (await stack.enter_async_context(LocalEtcd())).url
        job = JobHandle(parse_url(self.url), self._plan.run_id)
        get, deadline = ops.get(job.keys.run), Deadline(_ETCD_SECONDS)
        await bridge.call(job.connection.read(get, deadline=deadline))
        return job

    async def _run_workers(self, context: LauncherContext) -> None:
        if self._function:
            (context.scratch / call.FUNCTION_FILE).write_bytes(self._function)
            self._function = None
        workers = self._workers = LaunchedWorkers(context, self._plan, self._note_start)
        await workers.run()
        self.result = await anyio.to_thread.run_sync(call.read_result, context.scratch)
        if self.result is None and (self._stop.signal or not workers.has_returned):
            raise RendezvousError(
                f"the workers of {context.job} were stopped, drained or evicted before their end"
            )

    def _note_start(self) -> None:
        self.has_started = True
        _resolve(self.started)


async def until_any(*futures: Future[Any]) -> None:
    """Wait, on any event loop, until one of them is done. Cancelling this leaves them alone."""
    loop, woken = asyncio.get_running_loop(), asyncio.Event()

    def wake(_: object) -> None:
        with contextlib.suppress(RuntimeError):  # That loop has closed.
            loop.call_soon_threadsafe(woken.set)

    for future in futures:
        future.add_done_callback(wake)
    while not any(future.done() for future in futures):
        with anyio.move_on_after(_WAKE_SECONDS):
            await woken.wait()


def _resolve(future: Future[None]) -> None:
    if not future.done():
        future.set_result(None)


def _for_the_caller(error: Exception) -> Exception:
    while isinstance(error, ExceptionGroup):
        error = error.exceptions[0]
    return WorkerFailedError(str(error)) if isinstance(error, HostFailedError) else error
