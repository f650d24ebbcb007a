"""A node's copy of `control/`, kept by its one watch, and whether the node's own key is there."""

import asyncio
from typing import NamedTuple

from asyncrdzv._etcd import FullError, KeyValue, Reply, Watch, ops
from asyncrdzv._protocol.records import Changes, Member, Ousted, Round, decode, decode_round
from asyncrdzv._rendezvous.job_handle import JobHandle, Listed
from asyncrdzv._rendezvous.node.admission import check_not_evicted, evicted_error
from asyncrdzv._runtime import log
from asyncrdzv._runtime.time import NEVER, Deadline, Signal


class RolledBackError(Exception):
    """etcd has lost writes that this node has seen: it was restored from a snapshot, or wiped."""


class LatestRound(NamedTuple):
    """`control/round`, decoded, and what `control/change` says of that round."""

    key: KeyValue
    record: Round
    changes: Changes


class ControlMirror:
    """Holds the job's `control/` keys as of some moment, and never goes back to an earlier one.

    `advance` and `start_over` raise `EvictedError` once the node has been evicted, and
    `RolledBackError` if etcd itself has gone back.
    """

    def __init__(self, job: JobHandle, me: Member, pause: float) -> None:
        """`pause` is the time between reads that a full etcd refuses."""
        self._job = job
        self._me = me
        self._pause = pause
        self._member = job.keys.member(me.node_id)
        self._in_doubt = False
        self._news = Signal()
        self._watch = Watch(job.connection, job.control, self._news.notify)
        self.keys: dict[bytes, KeyValue] = {}
        #: Whether the node had its key at the last list.
        self.registered = False
        #: The notice that the node was removed as hung, or as a straggler.
        self.straggled: Ousted | None = None
        self._latest: LatestRound | None = None
        #: The connection's count of rollbacks at the first list, and when the node's key was
        #: last written.
        self._rollbacks: int | None = None
        self._own_revision = 0

    @property
    def run(self) -> KeyValue | None:
        return self.keys.get(self._job.keys.run)

    @property
    def has_seen_a_round(self) -> bool:
        return self._latest is not None

    def latest_round(self) -> LatestRound | None:
        if not (key := self.keys.get(self._job.keys.round)):
            return None
        if self._latest and self._latest.changes.token == key.mod_revision:
            record = self._latest.record
        else:
            record = decode_round(key.key, key.value)
        changes = Changes(key.mod_revision)
        if change := self.keys.get(self._job.keys.change):
            written = decode(Changes.load, change.key, change.value)
            changes = written if written.token == changes.token else changes
        self._latest = LatestRound(key, record, changes)
        return self._latest

    def close(self) -> None:
        self._watch.close()

    async def watching(self, deadline: Deadline) -> None:
        """Wait for the watch to stand, so that the next reply can serve as the first list."""
        await self._news.until(lambda: self._watch.news, deadline)
        if not self._watch.failed:  # etcd gives a request a more exact reason than a watch.
            self._watch.take()

    def doubt(self) -> None:
        """Something suggests that the node's key has gone. A list will decide."""
        self._in_doubt = True
        self._news.notify()

    def note_own_write(self, revision: int) -> None:
        self._own_revision = revision

    async def advance(self) -> None:
        """Wait for news, and take it in."""
        await self._news.until(lambda: self._watch.news or self._in_doubt)
        updates = self._watch.take()
        for kv, deleted in updates or ():
            if deleted:
                self.keys.pop(kv.key, None)
            elif kv.key == self._job.keys.ousted:
                self._hear(decode(Ousted.load, kv.key, kv.value))
            else:
                self.keys[kv.key] = kv
        if updates is None or self._in_doubt:
            self._in_doubt = False
            written = self._own_revision  # Before the list, which must then show it.
            self.start_over(await self._list(), written)

    def start_over(self, reply: Reply, own_revision: int = 0) -> None:
        """Take a list of `control/` and the node's key."""
        self._watch.listed(reply.revision)
        before, listed = self.keys, reply.by_key()
        self.keys = listed
        check_not_evicted(self._job, listed, self._me.node_id, self._me.registration)
        holder = listed.get(self._member)
        self.registered = holder is not None and holder.lease == self._me.registration
        if self._rollbacks is None:
            self._rollbacks = self._job.connection.rollbacks
        # Other writers, or a restore with --bump-revision, can hide it from the connection.
        if self._rollbacks != self._job.connection.rollbacks or (
            holder and self.registered and self._is_older(holder, own_revision, before)
        ):
            raise RolledBackError

    def _is_older(self, own_key: KeyValue, own_revision: int, before: Listed) -> bool:
        """Whether the node's key or the round is older now than it has been."""
        key = self._job.keys.round
        was, now = (each[key].mod_revision if key in each else 0 for each in (before, self.keys))
        return own_key.mod_revision < own_revision or (self.run is not None and now < was)

    async def _list(self) -> Reply:
        job = self._job
        eviction = job.keys.evicted(self._me.registration)
        reads = [ops.get(each) for each in (job.control, self._member, eviction)]
        while True:
            try:
                return await job.connection.read(*reads, deadline=NEVER)
            except FullError as error:  # Older etcds refuse even reads. That must end no round.
                log.error("%s: %s", job, error)
                await asyncio.sleep(self._pause)

    def _hear(self, notice: Ousted) -> None:
        if notice.how == "reset" or self._me.registration in notice.registrations:
            if notice.how != "straggled":
                raise evicted_error(self._job, self._me.node_id, notice.how)
            self._in_doubt, self.straggled = True, notice
