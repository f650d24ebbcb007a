"""Becoming the coordinator when there is none."""

import asyncio
import contextlib
import itertools

from asyncrdzv._etcd import ops
from asyncrdzv._protocol import ranks
from asyncrdzv._protocol.records import DamagedError, Member, Round, decode
from asyncrdzv._rendezvous.config import Config
from asyncrdzv._rendezvous.coordinator.coordinator import Coordinator
from asyncrdzv._rendezvous.job_handle import JobHandle, Listed, put
from asyncrdzv._rendezvous.lifeline import Lifeline
from asyncrdzv._runtime import Task, Tasks, log
from asyncrdzv._runtime.time import NEVER
from asyncrdzv.errors import RendezvousError

#: The first few candidates try at once, and twice as many follow after each such pause.
_PAUSE = 0.1


class Election:
    """One node's part in keeping `control/coordinator` filled.

    It has at most one task: a candidacy while that key is missing, or the `Coordinator` while the
    key is this node's. Who coordinates also decides whose lifelines the node watches.
    """

    def __init__(self, job: JobHandle, config: Config, lifeline: Lifeline, tasks: Tasks) -> None:
        self._job = job
        self._config = config
        self._lifeline = lifeline
        self._tasks = tasks
        #: The create revision of the coordinator's key when last seen, or 0 if it was missing.
        self._term: int | None = None
        #: The run's settings when last seen. After a resize the coordinator starts over.
        self._settings = b""
        self._coordinator: Member | None = None
        self._task: Task | None = None
        #: Whether this node coordinates.
        self.won = False

    def update(self, me: Member, control: Listed, round: Round | None) -> None:
        """Act on the latest `control/` keys."""
        key = control.get(self._job.keys.coordinator)
        place = ranks.place_in_line(me, round, self._config.settings)
        term = key.create_revision if key else 0
        run = control[self._job.keys.run]
        resized, self._settings = run.value != self._settings, run.value
        if term != self._term or (resized and self.won):
            self._term, self.won = term, key is not None and key.lease == me.registration
            if self._task:
                self._task.cancel()
            self._task = None
            if key is None:
                self._task = self._tasks.start(self._be_a_candidate(me, place))
                return
            if self.won:
                known = [self._coordinator] if self._coordinator else []
                coordinator = Coordinator(self._job, self._config, key, run, self._lifeline, known)
                self._task = self._tasks.start(coordinator.lead(self._tasks))
            with contextlib.suppress(DamagedError):  # It only serves to describe that node.
                self._coordinator = decode(Member.load, key.key, key.value)
        watched = ranks.whom_to_watch(me, round, self._coordinator, self._config.settings)
        has_rank = round is not None and me.registration in round.ranks
        self._lifeline.watch("as a node", watched, insist=has_rank or self.won)

    async def _be_a_candidate(self, me: Member, place: int) -> None:
        """Until it is cancelled, since a winner may come and go before this node has seen it."""
        job = self._job
        missing = ops.absent(job.keys.coordinator)
        registered = ops.held_by(job.keys.member(me.node_id), me.registration)
        await asyncio.sleep(_PAUSE * (place // ranks.FIRST_IN_LINE).bit_length())
        for tries in itertools.count(1):
            taking = put(job.keys.coordinator, me, me.registration)
            try:
                await job.connection.txn([missing, registered], [taking], deadline=NEVER)
            except RendezvousError as error:
                log.error("%s has no coordinator: %s", job, error)
            await asyncio.sleep(min(tries, 5))
