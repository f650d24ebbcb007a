"""Follows one worker of `--in-process` by its node's heartbeat, and kills it if it hangs."""

import asyncio
import contextlib
import math
import socket
from collections import deque
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Self

import anyio

from asyncrdzv._etcd import ops
from asyncrdzv._job import Job
from asyncrdzv._launcher.waiting import first_of
from asyncrdzv._launcher.worker import Worker
from asyncrdzv._rendezvous.node.heartbeat import HEARTBEAT_SECONDS, Heartbeat
from asyncrdzv._runtime import bridge, handle_of
from asyncrdzv._runtime.time import Deadline
from asyncrdzv.errors import RendezvousError

#: After so many looks that find no new heartbeat, etcd is asked whether the node is in the job.
_MOST_MISSED = 2
#: A healthy node that was left out, as behind a bad network, is back in `join` within this time.
_RETURN_SECONDS = 2.0
#: How long a worker may take to exit after an uncaught error.
_EXIT_SECONDS = 30.0
_ASK_SECONDS = 5.0
_MOST_BYTES = 1 << 16
_MOST_ROUNDS = 16


class Monitor:
    """Never kills a worker whose round works, and is slow to kill the last of a job."""

    def __init__(self, path: Path, on_drain: Callable[[], Awaitable[None]]) -> None:
        self.path = path
        self._on_drain = on_drain
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self._socket.bind(str(path))
        self._socket.setblocking(False)
        #: There is none before the script has called `from_env` and `join`.
        self.latest: Heartbeat | None = None
        #: A heartbeat from each of the last few rounds in which it has had a rank, oldest first.
        self.rounds: deque[Heartbeat] = deque(maxlen=_MOST_ROUNDS)
        self._heard = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._socket.close()
        self.path.unlink(missing_ok=True)

    async def watch(self, worker: Worker) -> str | None:
        """Wait until the worker has ended. If it had to be killed, say why."""
        loop = asyncio.get_running_loop()
        loop.add_reader(self._socket, self._listen)
        try:
            why = await first_of(
                worker.child.ended.wait,
                self._wait_until_left_out,
                lambda: self._wait_until_silent_and_out(worker),
                self._pass_on_drain,
                lambda: _wait_until_stuck_in_exit(worker),
            )
        finally:
            loop.remove_reader(self._socket)
        await worker.child.kill()
        self._listen()
        worker.rank = self.latest.rank if self.latest else None
        return why if isinstance(why, str) else None

    def _listen(self) -> None:
        with contextlib.suppress(BlockingIOError):
            while True:
                self.latest = Heartbeat.load(self._socket.recv(_MOST_BYTES))
                if self.latest.token != (self.rounds[-1].token if self.rounds else 0):
                    self.rounds.append(self.latest)
                self._heard += 1

    async def _pass_on_drain(self) -> None:
        while not (self.latest and self.latest.drained):
            await anyio.sleep(HEARTBEAT_SECONDS)
        await self._on_drain()
        await anyio.sleep_forever()

    async def _wait_until_left_out(self) -> str:
        """Its node knows that it is out or stuck, and its training thread does not come back."""
        since = anyio.current_time()
        while True:
            await anyio.sleep(HEARTBEAT_SECONDS)
            if not (self.latest and (self.latest.left_out or self.latest.stuck)):
                since = anyio.current_time()
            elif anyio.current_time() - since > _RETURN_SECONDS + self.latest.grace:
                why = "stuck in a broken round" if self.latest.stuck else "left out as hung"
                return f"was {why}, and killed"

    async def _wait_until_silent_and_out(self, worker: Worker) -> str:
        """It is stopped or holds the GIL, and the job has gone on without it, or never will."""
        # Counted in sleeps and not by the clock, since this process may have been stopped too.
        missed = held_gil = 0
        while True:
            heard = self._heard
            await anyio.sleep(2 * HEARTBEAT_SECONDS)
            missed = missed + 1 if self._heard == heard else 0
            held_gil = held_gil + 1 if missed and not worker.child.is_stopped else 0
            if missed >= _MOST_MISSED and (beat := self.latest) and beat.registered:
                overdue = held_gil * 2 * HEARTBEAT_SECONDS > (beat.most_silence or math.inf)
                with contextlib.suppress(RendezvousError):
                    if await _is_replaceable(beat, overdue=overdue) and self._heard == heard:
                        return "stopped answering, was left out, and was killed"


async def _is_replaceable(heartbeat: Heartbeat, *, overdue: bool) -> bool:
    """Whether the node is out of the job, and it is `overdue` or some rank is still in it."""
    job = Job(heartbeat.url, heartbeat.run_id, timeout=_ASK_SECONDS)
    handle = handle_of(job)
    own_key = ops.get(handle.keys.member(heartbeat.node_id), keys_only=True)
    reply = await bridge.call(handle.connection.read(own_key, deadline=Deadline(_ASK_SECONDS)))
    if reply.by_key():
        return False
    return overdue or heartbeat.rank is None or bool((await job.status()).nodes)


async def _wait_until_stuck_in_exit(worker: Worker) -> str:
    """A thread that waits for a dead peer can keep a crashed process alive for ever."""
    while not worker.logs.error_file.exists():
        await anyio.sleep(1)
    await anyio.sleep(_EXIT_SECONDS)
    return "raised an error, did not exit, and was killed"
