"""What etcd knows of a job's training: that there is a state, and which nodes hold it."""

import asyncio
import contextlib
import secrets
import time
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent import futures
from typing import Any, Self

from attrs import asdict, frozen

from asyncrdzv._etcd import KeyValue, Span, Watch, ops
from asyncrdzv._protocol.history import Ending, ExitReason, Training
from asyncrdzv._protocol.records import REFUSAL_FORMAT, Member, Ousted, decode, encode
from asyncrdzv._protocol.steering import LastCheckpoint
from asyncrdzv._rendezvous.handles import NodeHandle, RoundHandle
from asyncrdzv._rendezvous.job_handle import JobHandle
from asyncrdzv._runtime import bridge, log
from asyncrdzv._runtime.time import NEVER, Deadline, Signal
from asyncrdzv.errors import (
    RendezvousError,
)

#: How long a node that starts waits to hear from a holder, before it joins all the same.
_ANSWER_SECONDS = 1.0
#: How long the other holders get to come back after the first, before a spare asks for a place.
_GATHER_SECONDS = 2.0
_RETRY_SECONDS = 1.0


@frozen
class TrainingRecord:
    """`training/record`: the round with `token` began at commit `began`, and reached `commits`."""

    token: int
    began: int
    commits: int
    #: The CRC-32 of each rank's `node_id`.
    nodes: frozenset[int]
    #: How many large blocks of host memory the state has, by their size.
    blocks: Mapping[int, int]
    checkpoint: LastCheckpoint

    def dump(self) -> dict[str, Any]:
        numbers = {"token": self.token, "began": self.began, "commits": self.commits}
        numbers |= self.checkpoint.dump()
        return numbers | {"nodes": sorted(self.nodes), "blocks": [*map(list, self.blocks.items())]}

    @classmethod
    def load(cls, fields: Any) -> Self:
        token, began, commits = (int(fields[name]) for name in ("token", "began", "commits"))
        blocks = {int(size): int(count) for size, count in fields.get("blocks", ())}
        nodes = frozenset(map(int, fields["nodes"]))
        return cls(token, began, commits, nodes, blocks, LastCheckpoint.load(fields))


class JobProgress:
    """One node's view of the record, which a task on the background loop keeps up to date.

    Rank 0 of each round writes the record: once there is a commit, and again whenever a node
    that starts asks it to. A lease shows only that a holder was alive a while ago. A write that
    comes after this node has started shows that the two ran at the same time.
    """

    def __init__(self, job: JobHandle, *, train_can_resume: bool) -> None:
        self._job = job
        #: The last round that this node has trained in, its last commit there, and when that was.
        self._token = self._commits = self._held = 0
        self._committed_at = 0.0
        self._blocks: Mapping[int, int] = {}
        #: Gives what this node knows of the last checkpoint, on any thread.
        self.checkpoint: Callable[[], LastCheckpoint] = LastCheckpoint
        self._told = LastCheckpoint()
        #: The user has checkpoints of their own, so a fresh start loses no more than one would.
        self._train_can_resume = train_can_resume
        self._key = job.keys.training_record
        self._question = job.keys.training_question
        #: The last record that was seen, even if it has gone with its run since.
        self.last: TrainingRecord | None = None
        #: How many times a holder has written it since this node started.
        self.answers = 0
        self._holders: set[int] = set()
        #: Registrations that have turned out to hold nothing, though their `node_id` once did.
        self._empty: set[int] = set()
        self._news = Signal()
        self._revision = 0
        self._wanted = False
        self._follower: futures.Future[None] = futures.Future()

    @contextlib.contextmanager
    def following(self) -> Iterator[None]:
        settled: futures.Future[None] = futures.Future()
        task = self._follower = bridge.submit(self._follow(settled))
        try:
            either: list[futures.Future[None]] = [settled, task]
            futures.wait(either, _ANSWER_SECONDS, futures.FIRST_COMPLETED)
            yield
        finally:
            task.cancel()

    @contextlib.contextmanager
    def training(self, round: RoundHandle, commits: int) -> Iterator[None]:
        """The block in which the node trains from `commits`. Rank 0 writes the job's records."""
        if round.rank == 0:
            lost = time.monotonic() - self._committed_at, max(0, self._commits - commits)
            round.note_training(Training(commits, self._token, *lost if self._token else ()))
        self._token, self._commits = round.token, commits
        keeping = round.accompanied_by(lambda: self._keep(round, commits))
        with contextlib.nullcontext() if round.rank else keeping:
            yield

    def note_commit(
        self, commits: int, held: int, blocks: Mapping[int, int], *, record: bool
    ) -> None:
        """Remember a commit. With `record`, have it written to etcd, without waiting for that.

        `held` is the one that this node could go back to, which is earlier while replicas lag.
        """

        async def wake() -> None:
            self._wanted = True
            self._news.notify()

        self._commits, self._committed_at = commits, time.monotonic()
        self._held, self._blocks = held, blocks
        told, self._told = self._told, self.checkpoint()
        if record or told != self._told:
            bridge.soon(wake)

    def saw_training(self) -> bool:
        """Whether this node has stood by while others trained."""
        if self._follower.done():  # Only a bug ends it, and then this node cannot tell.
            self._follower.result()
        if self.last is None or not self.answers or self._train_can_resume:
            return False
        # The first commit may have succeeded for one rank of this node's round, and not for all.
        return not (
            self._commits == 0 and self.last.token == self._token and self.last.commits <= 1
        )

    async def trained_after(self, token: int) -> None:
        await self._news.until(lambda: self.last and self.last.token > token)

    def note_empty(self, round: RoundHandle) -> None:
        self._empty.update(entry.registration for entry in round.roster)

    def wait_for_a_holder(self, deadline: Deadline, otherwise: Callable[[], bool]) -> bool:
        """Until a node with the state is in the job, or `otherwise` holds. False at `deadline`."""
        task = bridge.submit(self._wait_for_a_holder())
        try:
            while not futures.wait([task], min(_RETRY_SECONDS, deadline.remaining)).done:
                if otherwise():
                    return True
                if deadline.passed:
                    return False
            task.result()
            return True
        finally:
            task.cancel()

    def has_a_holder(self) -> bool:
        with contextlib.suppress(RendezvousError):
            return bool(bridge.block(self._holders_there(Deadline(_ANSWER_SECONDS)))[0])
        return False

    async def _follow(self, settled: futures.Future[None]) -> None:
        job, first = self._job, True
        while True:
            try:
                with Watch(job.connection, Span(self._key), self._news.notify) as watch:
                    while True:
                        await self._news.until(lambda: watch.news)
                        if (updates := watch.take()) is not None:
                            records = [update.kv for update in updates if not update.deleted]
                        else:
                            reply = await job.connection.read(ops.get(self._key), deadline=NEVER)
                            watch.listed(reply.revision)
                            records = list(reply.found[0].kvs)
                        for record in records:
                            self._take(record, is_answer=not first)
                        asked = first and records and await self._ask(records[0])
                        first = False
                        if not (asked or settled.done()):
                            settled.set_result(None)
            except RendezvousError as error:  # If it lasts, join() raises it.
                log.debug("%s: cannot follow the record of training: %s", job, error)
                if not settled.done():
                    settled.set_result(None)
                await asyncio.sleep(_RETRY_SECONDS)

    def _take(self, kv: KeyValue, *, is_answer: bool) -> None:
        record, earlier = decode(TrainingRecord.load, kv.key, kv.value), self.last
        if earlier and kv.mod_revision == self._revision:
            return
        self.last, self._revision = record, kv.mod_revision
        self.answers += is_answer
        self._holders |= record.nodes
        self._news.notify()
        new_round = not earlier or earlier.token != record.token
        if new_round and 0 < self._token < record.token and record.began < self._held - 1:
            log.warning(
                "%s has gone back to commit %d without this node, which holds commit %d",
                self._job,
                record.began,
                self._held,
            )

    async def _ask(self, record: KeyValue) -> bool:
        job = self._job
        still = [ops.held_by(self._key, record.lease), ops.absent(job.keys.finished)]
        question = ops.put(self._question, b"{}", record.lease)
        return (await job.connection.txn(still, [question], deadline=NEVER)).succeeded

    async def _keep(self, round: RoundHandle, began: int) -> None:
        job = self._job
        nodes = frozenset(_short(entry.node_id) for entry in round.roster)
        while True:
            try:
                with Watch(job.connection, Span(self._question), self._news.notify) as watch:
                    while True:
                        await self._news.until(lambda: watch.news or self._wanted)
                        self._wanted = False
                        watch.take()
                        if self._commits > 0:
                            counts = round.token, began, self._commits
                            facts = nodes, self._blocks, self._last_checkpoint()
                            await self._write(TrainingRecord(*counts, *facts))
            except RendezvousError as error:
                log.debug("%s: cannot write the record of training: %s", job, error)
                await asyncio.sleep(_RETRY_SECONDS)

    def _last_checkpoint(self) -> LastCheckpoint:
        """A new rank 0 may know of none, while its predecessor did."""
        own, earlier = self.checkpoint(), self.last.checkpoint.time if self.last else None
        return LastCheckpoint(own.time or earlier, own.overdue)

    async def _write(self, record: TrainingRecord) -> None:
        connection, keys = self._job.connection, self._job.keys
        reply = await connection.read(ops.get(keys.run), deadline=NEVER)
        for run in reply.found[0].kvs:
            fence = [ops.written_at(keys.round, record.token), ops.held_by(keys.run, run.lease)]
            put = ops.put(self._key, encode(record.dump()), run.lease)
            await connection.txn(fence, [put], deadline=NEVER)

    async def _wait_for_a_holder(self) -> None:
        answers = self.answers
        with Watch(self._job.connection, self._job.members, self._news.notify) as watch:
            while True:
                await self._news.until(lambda: watch.news or self.answers > answers)
                if self.answers > answers:
                    return
                watch.take()
                there, revision = await self._holders_there(NEVER)
                watch.listed(revision)
                if there:
                    break
        # At different times, so that no two spares take the places from under a holder.
        pause = _GATHER_SECONDS * (1 + secrets.randbelow(1000) / 1000)
        await self._news.until(lambda: self.answers > answers, Deadline(pause))

    async def _holders_there(self, deadline: Deadline) -> tuple[list[Member], int]:
        members, revision = await list_members(self._job, deadline)
        untried = [each for each in members if each.registration not in self._empty]
        return [each for each in untried if _short(each.node_id) in self._holders], revision


async def list_members(job: JobHandle, deadline: Deadline) -> tuple[list[Member], int]:
    reply = await job.connection.read(ops.get(job.members), deadline=deadline)
    return members_in(reply.found[0].kvs), reply.revision


def members_in(kvs: Sequence[KeyValue]) -> list[Member]:
    return [decode(Member.load, kv.key, kv.value) for kv in kvs]


def turn_away(round: RoundHandle, ranks: Sequence[int]) -> None:
    """Remove ranks that do not know of training protocols, and so would not leave."""
    job, lease = round.job, round.run_lease
    nodes = tuple(round.roster[rank].registration for rank in ranks)
    notice = encode(Ousted("evicted", nodes).dump() | {"format": REFUSAL_FORMAT})
    why = ExitReason("error", "it has another training protocol")
    parts = [part for node in nodes for part in job.exit_reason(node, why, lease)]
    parts.append(ops.put(job.keys.ousted, notice, lease))
    fence, deadline = [ops.written_at(job.keys.round, round.token)], round.store.deadline()
    bridge.block(job.connection.txn(fence, parts if nodes else [], deadline=deadline))


def note_divergence(node: NodeHandle, round: RoundHandle, detail: str) -> None:
    """Tell the history and `status` that this node's state is wrong, without waiting for that."""
    job, config, reason = node.job, node.config, ExitReason.of("diverged", detail)
    node.exit_intent.say(reason.reason, reason.detail)
    fields = asdict(Ending(reason.reason, config.node_id, config.host, reason.detail))
    note = ops.put(job.keys.diverged, encode(fields), round.run_lease)

    async def write() -> None:
        with contextlib.suppress(RendezvousError):
            await job.connection.txn((), [note], deadline=Deadline(config.lease_ttl))

    bridge.soon(write)


def _short(node_id: str) -> int:
    return zlib.crc32(node_id.encode())
