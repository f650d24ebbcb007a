"""One node across its registrations: what `join`, `leave` and `finish` do on the loop."""

import asyncio
import copy
import sys

from asyncrdzv import _runtime
from asyncrdzv._rendezvous.admission import Past, finished_error
from asyncrdzv._rendezvous.config import Config
from asyncrdzv._rendezvous.observer import holdup, read_status
from asyncrdzv._rendezvous.registration import Offer, Registration
from asyncrdzv._rendezvous.site import Site
from asyncrdzv._rendezvous.tenure import Tenure
from asyncrdzv._runtime import log
from asyncrdzv._runtime.time import Deadline, earliest
from asyncrdzv.errors import (
    EtcdConnectionError,
    EvictedError,
    JobFinishedError,
    JoinTimeoutError,
    RendezvousError,
    StaleRoundError,
)

#: How long a leave keeps trying. One in good order should outlast an election in etcd.
PATIENT, HASTY = 5.0, 0.0
#: A wait is logged after this long, and then ever more rarely.
FIRST_REPORT = 15.0
#: In a larger job, a report would cost etcd too much if every node listed the members for it.
_MOST_REPORTERS = 64


class Participant:
    def __init__(self, site: Site, config: Config) -> None:
        self.site = site
        self.config = config
        self._registration: Registration | None = None
        self._joining: asyncio.Task[Tenure] | None = None
        self._leaving: asyncio.Task[None] | None = None
        #: What `join` raises from now on: an eviction for good, a finish until the next `leave`.
        self._verdict: RendezvousError | None = None

    async def join(self, offer: Offer | None = None) -> Tenure:
        if self._joining:
            raise RendezvousError(
                "this node is in join() already; use one Rendezvous for each node"
            )
        if self._verdict:
            raise copy.copy(self._verdict)
        self._joining = asyncio.create_task(self._join(offer))
        try:
            return await self._joining
        except asyncio.CancelledError:
            if (task := asyncio.current_task()) and task.cancelling():
                raise
            raise RendezvousError("leave() was called while this node was in join()") from None
        except RendezvousError as error:
            await self._give_up_joining(error)
            raise
        finally:
            self._joining = None

    async def leave(self, clean: bool = True, patience: float = PATIENT) -> None:
        if self._joining:
            self._joining.cancel()
        if isinstance(self._verdict, JobFinishedError):
            self._verdict = None
        await self._withdraw(clean, patience)

    async def finish(self, linger: float) -> None:
        registration = self._registration
        if registration and await registration.finish(linger, Deadline(self.config.store_timeout)):
            return
        if (registration and registration.finished) or isinstance(self._verdict, JobFinishedError):
            return
        raise StaleRoundError(
            f"node {self.config.node_id!r} is not in {self.site}, so it cannot finish it; call "
            "finish() after join() and before leave(), or use Job.finish()"
        )

    async def _give_up_joining(self, error: RendezvousError) -> None:
        registration = self._registration
        was_there = isinstance(error, JobFinishedError) and registration and registration.finished
        if was_there or isinstance(error, EvictedError):
            self._verdict = copy.copy(error)
        tenure = registration and registration.tenure
        keeps_store = was_there and tenure and not tenure.over
        if not keeps_store:
            await self._withdraw(True, HASTY)

    async def _withdraw(self, clean: bool, patience: float) -> None:
        if registration := self._registration:
            self._registration = None
            if isinstance(registration.error, EvictedError):
                self._verdict = copy.copy(registration.error)
            self._leaving = _runtime.spawn(registration.close(clean, Deadline(patience)))
        if self._leaving:
            await asyncio.shield(self._leaving)
        if self._registration is None:
            _runtime.users.discard(self._leave_at_exit)

    async def _leave_at_exit(self) -> None:
        await self.leave(clean=not hasattr(sys, "last_value"), patience=HASTY)

    async def _join(self, offer: Offer | None) -> Tenure:
        clock = Deadline(self.config.join_timeout)
        if self._leaving:
            await asyncio.shield(self._leaving)
        registration = self._registration
        if registration and not (registration.ended or registration.finished):
            if tenure := registration.running:
                await registration.give_up(tenure, offer, clock)
        elif registration and registration.finished and not registration.error:
            raise finished_error(self.site)
        past: Past | None = None
        while True:
            if registration is None or registration.ended:
                if registration and registration.error:
                    raise copy.copy(registration.error)
                past = (registration and registration.past) or past
                registration = self._registration = Registration(self.site, self.config)
                _runtime.users.add(self._leave_at_exit)
                await registration.open(past, offer, clock)
            clock = await self._wait(registration, clock)
            if (tenure := registration.running) and not registration.ended:
                return tenure
            if registration.finished and not registration.error:
                raise finished_error(self.site)

    async def _wait(self, registration: Registration, clock: Deadline) -> Deadline:
        """Wait for a round, or for an end. Returns the clock, which a spare starts anew."""

        def settled() -> bool:
            return bool(registration.running or registration.ended or registration.finished)

        report = Deadline(FIRST_REPORT)
        while not settled():
            spare = registration.spare
            soonest = report if spare else earliest(report, clock)
            moved = await registration.changed.until(
                lambda was=spare: settled() or registration.spare != was,  # type: ignore[misc]
                soonest,
            )
            if spare:
                clock = Deadline(self.config.join_timeout)
            if moved:
                continue
            if clock.passed and not spare:
                status = await read_status(self.site, clock)
                if not settled():
                    raise JoinTimeoutError(holdup(status, clock.seconds))
            else:
                await self._report(registration)
                report = Deadline(4 * report.seconds)
        return clock

    async def _report(self, registration: Registration) -> None:
        site, node = self.site, self.config.node_id
        if registration.spare:
            log.warning("%s runs without %r, which waits as a spare", site, node)
        elif self.config.settings.max_nodes > _MOST_REPORTERS and not registration.coordinates:
            log.warning("%s: %r waits for a round; `asyncrdzv status` shows why", site, node)
        else:
            try:
                log.warning("still waiting: %s", holdup(await read_status(site, Deadline(0)), None))
            except EtcdConnectionError as error:
                log.warning("%s: %r waits for etcd: %s", site, node, error)
