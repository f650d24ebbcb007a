"""`launch`, and the `Launch` that it gives."""

import asyncio
import copy
import pickle
import threading
import weakref
from collections.abc import Coroutine, Generator
from typing import Any

import anyio

from asyncrdzv._job.job import Job, LaunchedJob
from asyncrdzv._launch import call
from asyncrdzv._launch.plan import LaunchPlan, Target
from asyncrdzv._launch.thread import LauncherThread, until_any


class Launch:
    """The workers that `launch` has started.

    They run until they end or are stopped, and at most as long as this process. A private etcd
    stays until `wait` or `stop` returns, or in `async with` until the end of the block.

    Attributes:
        job: Their `Job`. Its `reports`, `assign`, `checkpoint` and `resize` wait for them to join.
        url: Where their etcd is.
    """

    def __init__(self, plan: LaunchPlan, thread: LauncherThread, *, in_block: bool) -> None:
        self._plan, self._thread, self._in_block = plan, thread, in_block
        self._result: list[Any] = []
        ended = threading.Event()
        thread.ended.add_done_callback(lambda _: ended.set())
        self.url = thread.url
        self.job: Job = LaunchedJob(thread.url, plan.run_id, ended)
        weakref.finalize(self.job, thread.release).atexit = False

    def __repr__(self) -> str:
        return f"<Launch of {len(self.pids)} running workers in {self.job!r}>"

    def _ipython_display_(self) -> None:
        self.job._ipython_display_()

    @property
    def pids(self) -> list[int]:
        """The process ids of the workers that run now, in order of `LOCAL_RANK`."""
        return self._thread.pids

    async def resize(self, nodes: int) -> None:
        """Start or end workers until there are `nodes`. It returns once their processes have.

        New workers begin as standbys that are ready. Surplus ones are drained, and so leave at a
        commit; those that do not run `run_elastic` get SIGTERM.

        Raises:
            ConfigError: `nodes` is outside the range that `launch` was given.
            JobFinishedError: The workers have ended.
        """
        await self._thread.resize(self._plan.checked_size(nodes))

    async def wait(self) -> Any:
        """Wait until all workers have ended. Cancelling this leaves them running.

        Returns:
            What the function returned on the last rank 0, or on `LOCAL_RANK` 0 if the workers never
            joined. `None` for a script, and if rank 0 was no worker of this launch.

        Raises:
            WorkerFailedError: No restart is left. It has the first failure's traceback.
            RendezvousError: The workers were stopped before their end.
        """
        thread = self._thread
        await until_any(thread.ended)
        if not self._in_block:
            await _close(thread)
        if thread.error:
            raise copy.copy(thread.error) from thread.error.__cause__
        if pickled := thread.result:
            self._result.append(await asyncio.to_thread(pickle.loads, pickled))
            thread.result = None
        return self._result[0] if self._result else None

    async def stop(self) -> None:
        """Send the workers SIGTERM, and wait for their end. After 30 s they are killed.

        Cancelling this kills them at once.
        """
        await _stop(self._thread, and_etcd=not self._in_block)


class _Starting(Coroutine[Any, Any, Launch]):
    """What `launch` returns: a coroutine, and an async context manager."""

    def __init__(self, plan: LaunchPlan) -> None:
        self._plan = plan
        self._in_block = False
        self._steps = self._start()

    def send(self, value: Any) -> Any:
        return self._steps.send(value)

    def throw(self, *error: Any) -> Any:
        return self._steps.throw(*error)

    def close(self) -> None:
        self._steps.close()

    def __await__(self) -> Generator[Any, None, Launch]:
        return self._steps.__await__()

    async def __aenter__(self) -> Launch:
        self._in_block = True
        return await self._steps

    async def __aexit__(self, *exc_info: object) -> None:
        await _stop(self._thread, and_etcd=True)

    async def _start(self) -> Launch:
        plan = self._plan
        function = await asyncio.to_thread(call.pack, plan.function) if plan.function else None
        thread = self._thread = LauncherThread(plan, function)
        try:
            await until_any(thread.started)
            if thread.error and not thread.has_started:
                raise thread.error
        except BaseException:
            thread.stop(at_once=True)
            await _close(thread)
            raise
        return Launch(plan, thread, in_block=self._in_block)


def launch(
    target: Target,
    *,
    nodes: int = 1,
    min_nodes: int = 1,
    max_nodes: int | None = None,
    url: str | None = None,
    run_id: str | None = None,
    max_restarts: int = 3,
    **options: Any,
) -> _Starting:
    """Start workers on this machine, and replace those that fail. It gives a `Launch`.

    Await it, or use it in `async with`, whose end stops the workers. Each worker has a
    `LOCAL_RANK`, and gets its node from `Rendezvous.from_env()` or `BlockingRendezvous.from_env()`.

    Args:
        target: A function without arguments, which may be `async`; or a list of a Python script and
            its arguments. A function goes by cloudpickle, so it may come from a notebook's cell.
        nodes: How many workers. The first round waits for them all.
        min_nodes: The smallest world.
        max_nodes: The largest world. Without it, that follows `nodes` and `Launch.resize`.
        url: Where etcd is. Without it, the workers get a private one.
        run_id: The job's name, unique if not given.
        max_restarts: How many workers may be replaced, in all.
        **options: Further arguments of `Rendezvous`. A `node_id` gets `-<LOCAL_RANK>` added, and a
            `lifeline` port is the first of a range.

    Raises:
        ConfigError: An argument is wrong, or the function cannot be pickled.
        EtcdConnectionError: The etcd at `url` does not answer.
    """
    plan = LaunchPlan(target, nodes, min_nodes, max_nodes, url, run_id, max_restarts, options)
    return _Starting(plan)


async def _stop(thread: LauncherThread, *, and_etcd: bool) -> None:
    """However this is cancelled, it leaves no worker behind."""
    thread.stop(at_once=False)
    with anyio.CancelScope(shield=True):
        try:
            await until_any(thread.ended)
        except asyncio.CancelledError:
            thread.stop(at_once=True)
            await until_any(thread.ended)
            raise
        finally:
            if and_etcd:
                await _close(thread)


async def _close(thread: LauncherThread) -> None:
    thread.release()
    with anyio.CancelScope(shield=True):
        await until_any(thread.closed)
