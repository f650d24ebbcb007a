"""This host's workers, and the standbys that will be the next ones."""

import signal
from collections import Counter
from collections.abc import Callable, Mapping

import anyio
from anyio.abc import TaskGroup

from asyncrdzv._launcher.children import Children, how_it_ended
from asyncrdzv._launcher.devices import local_rank_variables
from asyncrdzv._launcher.logs import Logs
from asyncrdzv._launcher.options import Options
from asyncrdzv._launcher.waiting import back_off, first_of, wait_for_own_signal
from asyncrdzv._launcher.worker import Standby, Worker, WorkerSpec, obstacle_to_standbys
from asyncrdzv._runtime import log
from asyncrdzv.errors import ConfigError

#: How long a new worker runs its script before its successor begins to import.
_HEAD_START = 0.5
#: A standby that has lived for so long is no part of a series of deaths.
_SETTLED = 60.0
#: How long a launcher may take from its signal to closing the pools.
_STOPPING_SECONDS = 2.0


class StandbyPool:
    """Keeps one standby for one local rank."""

    def __init__(self, spec: WorkerSpec, tasks: TaskGroup) -> None:
        self._spec = spec
        self._tasks = tasks
        self._standby: Standby | None = None
        self._keeping = anyio.CancelScope()

    @property
    def readiness(self) -> int:
        """0 without a standby, 1 while that makes its imports, and 2 once it has."""
        standby = self._standby
        return 1 + standby.ready.is_set() if standby and standby.child.poll() is None else 0

    async def warm_up(self) -> None:
        """Start the first, and wait for its imports."""
        standby = self._waiting()
        await standby.ready.wait()
        if standby.problem:
            raise ConfigError(f"a standby {standby.problem}; check --preload, or give --no-standby")
        self._keep_filled(None)

    def take(self) -> Standby:
        """The one that waits, however far it has come, or else a new one."""
        standby, self._standby = self._waiting(), None
        self._keep_filled(standby)
        return standby

    def put(self, standby: Standby) -> None:
        """Begin with a standby of another pool."""
        self._standby = standby

    def rest(self) -> None:
        """Start no more."""
        self._keeping.cancel()

    def close(self) -> None:
        self.rest()
        if self._standby:
            self._standby.child.signal(signal.SIGKILL)

    def _keep_filled(self, predecessor: Standby | None) -> None:
        self.rest()
        self._keeping = anyio.CancelScope()
        self._tasks.start_soon(self._keep, self._keeping, predecessor)

    async def _keep(self, scope: anyio.CancelScope, predecessor: Standby | None) -> None:
        deaths = 0
        with scope:
            if predecessor:  # The whole job waits for that one, which may still be importing.
                await predecessor.ready.wait()
                await anyio.sleep(_HEAD_START)
            while not scope.cancel_called:  # A sleep that has just ended does not notice that.
                began, child = anyio.current_time(), self._waiting().child
                await child.ended.wait()
                await wait_for_own_signal(child.poll(), _STOPPING_SECONDS)
                deaths = 1 if anyio.current_time() - began > _SETTLED else deaths + 1
                log.warning("a standby %s, and is replaced", how_it_ended(child.poll() or 0))
                await anyio.sleep(back_off(deaths))

    def _waiting(self) -> Standby:
        if self._standby is None or self._standby.child.poll() is not None:
            self._standby = self._spec.start_standby()
            self._tasks.start_soon(self._standby.follow)
        return self._standby


class WorkerGroup:
    """Has at most one worker for each local rank. Its tasks end once `dismiss` has returned."""

    def __init__(
        self,
        options: Options,
        size: int,
        env: Callable[[int], Mapping[str, str]],
        children: Children,
        logs: Logs,
        tasks: TaskGroup,
        impatient: anyio.Event,
    ) -> None:
        """`env` gives the variables that are the same for all workers of a local rank.

        Once `impatient` is set, workers that are stopped get no more time.
        """
        self._options = options
        self._impatient = impatient
        self._logs = logs
        self._tasks = tasks
        self._spec_of: Callable[[int], WorkerSpec] = lambda local_rank: WorkerSpec(
            options, children, local_rank, env(local_rank)
        )
        self._specs = {local_rank: self._spec_of(local_rank) for local_rank in range(size)}
        self._attempts: Counter[int] = Counter()
        self._workers: dict[int, Worker] = {}
        obstacle = obstacle_to_standbys(options)
        if obstacle and options.preload:
            raise ConfigError(f"--preload needs standbys, and there are none because {obstacle}")
        if obstacle and options.standby and not options.no_python:
            log.warning("there are no standbys, because %s", obstacle)
        self._has_standbys = options.standby and not obstacle
        self._pools = {
            n: StandbyPool(spec, tasks) for n, spec in self._specs.items() if self._has_standbys
        }

    def __getitem__(self, local_rank: int) -> Worker:
        """The latest worker of that local rank."""
        return self._workers[local_rank]

    @property
    def pids(self) -> list[int]:
        """Those of the workers that run, by local rank."""
        workers = sorted(self._workers.items())
        return [each.child.pid for _, each in workers if not each.child.ended.is_set()]

    def add(self, local_rank: int) -> None:
        """Make room for another local rank. Its first worker is another's standby, if there is one.

        So the command and what is preloaded must not depend on the local rank.
        """
        spec = self._specs[local_rank] = self._spec_of(local_rank)
        if self._has_standbys:
            lender = max(self._pools.values(), key=lambda pool: pool.readiness, default=None)
            pool = self._pools[local_rank] = StandbyPool(spec, self._tasks)
            if lender and lender.readiness:
                pool.put(lender.take())

    def remove(self, local_rank: int) -> None:
        """End the standby of a local rank that needs no more workers."""
        if pool := self._pools.pop(local_rank, None):
            pool.close()

    async def warm_up(self) -> None:
        async with anyio.create_task_group() as tasks:
            for pool in self._pools.values():
                tasks.start_soon(pool.warm_up)

    def start(self, local_rank: int, env: Mapping[str, str]) -> Worker:
        logs = self._logs.of_worker(self._attempts[local_rank], local_rank, env.get("RANK", ""))
        self._attempts[local_rank] += 1
        env = {
            **env,
            **local_rank_variables(self._options, local_rank),
            "TORCHELASTIC_ERROR_FILE": str(logs.error_file),
        }
        if self._has_standbys:
            standby = self._pools[local_rank].take()
            standby.release(env, logs)
            child = standby.child
        else:
            child = self._specs[local_rank].start_cold(env, logs)
        self._tasks.start_soon(logs.tee, child.ended)
        worker = self._workers[local_rank] = Worker(child, local_rank, logs)
        return worker

    async def stop(self, number: int = signal.SIGTERM) -> None:
        """Signal the workers, and kill those that outlast `--shutdown-timeout`."""
        children = [worker.child for worker in self._workers.values()]

        async def all_ended() -> None:
            for child in children:
                await child.ended.wait()

        for child in children:
            child.signal(number)
        with anyio.move_on_after(self._options.shutdown_timeout):
            await first_of(all_ended, self._impatient.wait)
        async with anyio.create_task_group() as tasks:
            for child in (each for each in children if each.poll() is None):
                log.warning("killing the worker with pid %d, which has not ended", child.pid)
                tasks.start_soon(child.kill)

    async def close(self, number: int = signal.SIGTERM) -> None:
        """End the standbys and the workers, for good."""
        for pool in self._pools.values():
            pool.close()
        await self.stop(number)
