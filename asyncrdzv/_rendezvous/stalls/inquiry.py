"""One rank's question to the others, where they are, and what it does with the answers."""

import contextlib
import time
from collections.abc import Awaitable, Callable, Iterable, Sequence

from attrs import evolve

from asyncrdzv._etcd import KeyValue, Span, Watch, ops
from asyncrdzv._protocol.history import MOST_DETAIL, ExitReason
from asyncrdzv._protocol.hosts import can_form_a_round
from asyncrdzv._protocol.records import Member, Ousted, Settings, decode, encode
from asyncrdzv._protocol.stalls import (
    MOST_NAMED,
    WAITS_FROM_NOW_ON,
    Diagnosis,
    Finding,
    Patience,
    RankReport,
    diagnose,
    only_idle_ranks,
)
from asyncrdzv._rendezvous.job_handle import put
from asyncrdzv._rendezvous.lifeline.challenge import RECONNECT_SECONDS
from asyncrdzv._rendezvous.reports import some
from asyncrdzv._rendezvous.round_state import RoundState
from asyncrdzv._runtime import log
from asyncrdzv._runtime.time import NEVER, Deadline, Signal
from asyncrdzv.errors import RendezvousError

#: The pause between two counts of the members, while too few would remain.
_RECOUNT_SECONDS = 5.0


def reports_root(round: RoundState) -> bytes:
    return round.root + b"stall/"


def open_question(round: RoundState) -> int:
    """The revision of the question that this round's ranks are to answer, or 0."""
    key = round.control.get(round.job.keys.stall_question)
    return key.mod_revision if key and key.value == _question(round) else 0


def _question(round: RoundState) -> bytes:
    return encode({"token": round.token})


def _innermost(stack: str) -> str:
    """As many whole lines as the history keeps."""
    if len(stack) <= MOST_DETAIL:
        return stack
    return stack[-MOST_DETAIL:].split("\n", 1)[-1]


class Inquiry:
    """Lasts for as long as its rank waits. A round has at most one at a time."""

    def __init__(self, round: RoundState, news: Signal) -> None:
        self._round, self._job = round, round.job
        self._news = news
        self._question = 0
        self._asked = 0.0
        #: Each rank's latest, with when it came.
        self._reports: dict[int, tuple[RankReport, float]] = {}
        self._named: Sequence[int] = ()
        self._recount = Deadline(0)
        self._has_left_out = False

    async def ask(self) -> bool:
        """False if another rank has been quicker."""
        round, key = self._round, self._job.keys.stall_question
        stale = round.control.get(key)
        free = ops.written_at(key, stale.mod_revision if stale else 0)
        asking = ops.put(key, _question(round), round.me.registration)
        reply = await round.connection.txn(
            round.fence, [ops.when([free], [asking]), ops.get(key)], deadline=NEVER
        )
        for each in reply.by_key().values():  # By the lease, since a reply may have been lost.
            self._question = each.mod_revision if each.lease == round.me.registration else 0
        self._asked = time.monotonic()
        return bool(self._question)

    async def follow(
        self,
        goes_on: Callable[[], bool],
        act: Callable[[], Awaitable[None]],
        tick: float,
    ) -> None:
        """Take in the answers, and `act` on them at least once in each `tick`."""
        span = Span.under(reports_root(self._round))
        with Watch(self._round.connection, span, self._news.notify) as watch:
            await self._news.until(lambda: watch.news or not goes_on())
            while goes_on():
                if (updates := watch.take()) is None:
                    reply = await self._round.connection.read(ops.get(span), deadline=NEVER)
                    watch.listed(reply.revision)
                    self._take(reply.found[0].kvs)
                else:
                    self._take(each.kv for each in updates if not each.deleted)
                if goes_on():
                    await act()
                await self._news.until(lambda: watch.news or not goes_on(), Deadline(tick))

    def diagnosis(self, own: RankReport, patience: float) -> Diagnosis | None:
        """`None` while some ranks have yet to answer, and have had less than `patience` seconds."""
        now, round = time.monotonic(), self._round
        answers = {
            rank: evolve(
                each, still_for=each.still_for + now - at, free_for=each.free_for + now - at
            )
            for rank, (each, at) in self._reports.items()
            if each.question == self._question
        }
        if round.rank not in answers:  # Its own answer brings its stack.
            return None
        answers[round.rank] = own
        missing = set(range(len(round.record.roster))) - answers.keys()
        since = max(self._asked, round.connection.last_failure + RECONNECT_SECONDS)
        if missing and now - since < patience:
            return None
        # A rank says so when it gets busy, since it may then be too busy to answer.
        if any(self.phase_of(rank) == "busy" for rank in missing):
            found = diagnose(answers, set())
            return found._replace(mismatched={}, absent=found.absent | missing)
        return diagnose(answers, missing)

    def phase_of(self, rank: int) -> str | None:
        return self._reports[rank][0].phase if rank in self._reports else None

    async def name(self, reason: str, ranks: dict[int, float]) -> None:
        """Tell the ranks and the observers, unless these are the ones that they know of."""
        round, job, named = self._round, self._job, sorted(ranks)[:MOST_NAMED]
        if named == list(self._named):
            return
        stacks = {
            rank: report.stack
            for rank, (report, _) in self._reports.items()
            if report.question == self._question
        }
        parts = [ops.delete(job.keys.stall_finding)]
        if named:
            nodes = await round.nodes(NEVER)
            lines = tuple((rank, nodes[rank].host, stacks.get(rank, "")) for rank in named)
            finding = Finding(round.token, reason, time.time() - max(ranks.values()), lines)
            parts = [put(job.keys.stall_finding, finding, round.lease)]
            for rank, _, stack in lines if reason == "hung" else ():
                exit_reason = ExitReason.of("hung", _innermost(stack) or "it did not answer")
                parts += job.exit_reason(
                    round.record.roster[rank].registration, exit_reason, round.lease
                )
        await round.connection.txn(round.fence, parts, deadline=NEVER)
        self._named = named

    async def leave_out_idle(self, found: Diagnosis, commits: int, grace: float) -> None:
        """Remove the hung ranks if they are idle, and the job can spare them."""
        round, key = self._round, self._job.keys.patience
        ranks = only_idle_ranks({rank: each for rank, (each, _) in self._reports.items()}, found)
        written = round.control.get(key)
        past = decode(Patience.load, key, written.value) if written else None
        if not ranks or (past and past.full) or self._has_left_out:
            return
        repeat = bool(past and past.is_repeat(commits))
        # Rank 0 is where programs evaluate and save, which can look like anything.
        if not repeat and (0 in ranks or not await self._enough_remain(ranks)):
            return
        note = put(key, Patience(commits, full=repeat), round.lease)
        unchanged = ops.written_at(key, written.mod_revision if written else 0)
        reply = await round.connection.txn([*round.fence, unchanged], [note], deadline=NEVER)
        if reply.succeeded and repeat:
            log.warning("%s stalls again at commit %d, %s", self._job, commits, WAITS_FROM_NOW_ON)
        elif reply.succeeded:
            self._has_left_out = True
            await self.leave_out(ranks, "and showed no sign of work", grace)

    async def _enough_remain(self, ranks: Sequence[int]) -> bool:
        """Whether a round can form without these ranks. Spares count."""
        round, job = self._round, self._job
        if not (self._recount.passed and (run := round.control.get(job.keys.run))):
            return False
        self._recount = Deadline(_RECOUNT_SECONDS)
        reply = await round.connection.read(ops.get(job.members), deadline=NEVER)
        out = {round.record.roster[rank].registration for rank in ranks}
        rest = (kv for kv in reply.found[0].kvs if kv.lease not in out)
        members = [decode(Member.load, kv.key, kv.value) for kv in rest]
        return can_form_a_round(members, decode(Settings.load, run.key, run.value))

    async def leave_out(self, ranks: Sequence[int], why: str, grace: float = 0) -> None:
        """Remove these ranks as the coordinator would remove stragglers."""
        round, job = self._round, self._job
        for first in range(0, len(ranks), MOST_NAMED):
            entries = [round.record.roster[rank] for rank in ranks[first : first + MOST_NAMED]]
            parts = [
                ops.when(
                    [ops.held_by(job.keys.member(node_id), registration)],
                    job.leaving_out(node_id, registration, round.lease),
                )
                for node_id, registration, *_ in entries
            ]
            notice = Ousted("straggled", tuple(entry.registration for entry in entries), grace)
            parts.append(put(job.keys.ousted, notice, round.lease))
            if not (await round.connection.txn(round.fence, parts, deadline=NEVER)).succeeded:
                return
            log.warning(
                "%s goes on without %s, which kept the others waiting %s",
                job,
                some([entry.node_id for entry in entries]),
                why,
            )
            for entry in entries:
                job.revoke_soon(entry.registration, RECONNECT_SECONDS)

    async def close(self, *, resolved: bool) -> None:
        """Unless the wait was `resolved`, what was found stays until the next round."""
        keys = self._job.keys
        parts = [ops.delete(Span.under(keys.stall) if resolved else keys.stall_question)]
        mine = ops.held_by(keys.stall_question, self._round.me.registration)
        with contextlib.suppress(RendezvousError):
            await self._round.connection.txn([mine], parts, deadline=Deadline(RECONNECT_SECONDS))

    def _take(self, kvs: Iterable[KeyValue]) -> None:
        for kv in kvs:
            rank = int(kv.key.rpartition(b"/")[2])
            self._reports[rank] = decode(RankReport.load, kv.key, kv.value), time.monotonic()
