"""Asking a node that is silent on its lifeline to answer through etcd, and removing it if not.

Silence alone does not say which end is at fault. So the watcher writes `control/challenge/<id>`,
which the silent node deletes as soon as its watch shows it.
"""

import asyncio
import time
from collections.abc import Callable

from asyncrdzv._etcd import Reply, ops
from asyncrdzv._etcd.ops import Compare, Op
from asyncrdzv._protocol.history import ExitReason
from asyncrdzv._protocol.records import RosterEntry
from asyncrdzv._rendezvous.config import Config
from asyncrdzv._rendezvous.job_handle import JobHandle
from asyncrdzv._rendezvous.lifeline.line import SILENCE_SHARE
from asyncrdzv._runtime import log
from asyncrdzv._runtime.time import NEVER
from asyncrdzv.errors import RendezvousError

#: After a failure of etcd, a healthy node may take this much longer than we did to find it again.
RECONNECT_SECONDS = 8.0
#: The pause after an answer grows to this many timeouts, since a cut link may last for days.
_LONGEST_PAUSE = 8


class Challenge:
    """One watcher's case against one silent node. It is cancelled when the silence ends.

    Only time in which etcd answered the watcher promptly counts against the node. So an outage of
    etcd removes nobody, and neither does a watcher that is itself cut off or starved.
    """

    def __init__(
        self, job: JobHandle, config: Config, watcher: int, accused: RosterEntry, timeout: float
    ) -> None:
        self._job = job
        self._config = config
        self._watcher = watcher
        self._accused = accused
        self._timeout = timeout
        self._key = job.keys.challenge(accused.registration)
        self._their_key = job.keys.member(accused.node_id)
        self._both_registered = [
            ops.held_by(job.keys.member(config.node_id), watcher),
            ops.held_by(self._their_key, accused.registration),
        ]

    async def run(self) -> None:
        """Challenge the node again and again, until one of the two is out."""
        pause = self._timeout
        while True:
            try:
                if await self._settled():
                    return
            except RendezvousError as error:
                log.debug("%s: could not challenge a silent node: %s", self._job, error)
            await asyncio.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE * self._timeout)

    async def _settled(self) -> bool:
        """False if the node has answered."""
        writing = ops.when(
            [ops.absent(self._key)], [ops.put(self._key, b"{}", self._accused.registration)]
        )
        asked = time.monotonic()
        reply = await self._txn([], [writing, ops.get(self._key)])
        if not reply.succeeded:
            return True
        unanswered = [ops.written_at(self._key, reply.found[0].kvs[0].mod_revision)]
        tick = self._timeout / 10
        end = time.monotonic() + (1 - SILENCE_SHARE) * self._timeout
        while True:
            now = time.monotonic()
            if now - asked > 4 * tick:
                end = now + self._timeout
            end = max(end, self._job.connection.last_failure + RECONNECT_SECONDS)
            if now >= end:
                return await self._remove(unanswered)
            asked = now
            await asyncio.sleep(min(tick, end - now))
            if not (await self._txn(unanswered, [ops.get(self._key)])).succeeded:
                return False

    async def _remove(self, unanswered: list[Compare]) -> bool:
        job, accused = self._job, self._accused
        coordinates = ops.held_by(job.keys.coordinator, accused.registration)
        exit_reason = ExitReason("unreachable", f"nobody heard from it for {self._timeout:g} s")
        removal = [
            *job.exit_reason(accused.registration, exit_reason, self._watcher),
            ops.delete(self._their_key),
            ops.when([coordinates], [ops.delete(job.keys.coordinator)]),
        ]
        if not (await self._txn(unanswered, removal)).succeeded:
            return False
        log.warning(
            "%s goes on without %r: neither its peers (at %s) nor etcd have heard from it for "
            "unreachable_timeout (%g s)",
            job,
            accused.node_id,
            accused.lifeline,
            self._timeout,
        )
        job.revoke_soon(accused.registration, self._config.lease_ttl)
        return True

    async def _txn(self, compares: list[Compare], parts: list[Op]) -> Reply:
        compares = [*self._both_registered, *compares]
        return await self._job.connection.txn(compares, parts, deadline=NEVER)


async def answer(job: JobHandle, registration: int, then: Callable[[], None]) -> None:
    """The accused node's side."""
    try:
        await job.connection.txn((), [ops.delete(job.keys.challenge(registration))], deadline=NEVER)
    except RendezvousError as error:  # etcd is full, and so refuses to remove this node too.
        log.debug("%s: could not answer a challenge: %s", job, error)
    then()
