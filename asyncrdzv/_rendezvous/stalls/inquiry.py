"""One rank's question to the others, where they are, and what it does with the answers."""

import contextlib
import time
from collections.abc import Awaitable, Callable, Iterable, Sequence

from attrs import evolve

from asyncrdzv._etcd import KeyValue, Span, Watch, ops
from asyncrdzv._protocol.history import MOST_DETAIL, ExitReason
from asyncrdzv._protocol.records import Ousted, decode, encode
from asyncrdzv._protocol.stalls import MOST_NAMED, Diagnosis, Finding, RankReport, diagnose
from asyncrdzv._rendezvous.job_handle import put
from asyncrdzv._rendezvous.lifeline.challenge import RECONNECT_SECONDS
from asyncrdzv._rendezvous.reports import some
from asyncrdzv._rendezvous.round_state import RoundState
from asyncrdzv._runtime import log
from asyncrdzv._runtime.time import NEVER, Deadline, Signal
from asyncrdzv.errors import RendezvousError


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

    async def leave_out(self, ranks: Sequence[int], hang_timeout: float) -> None:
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
            notice = Ousted("straggled", tuple(entry.registration for entry in entries))
            parts.append(put(job.keys.ousted, notice, round.lease))
            if not (await round.connection.txn(round.fence, parts, deadline=NEVER)).succeeded:
                return
            log.warning(
                "%s goes on without %s, which kept the others waiting for hang_timeout (%g s)",
                job,
                some([entry.node_id for entry in entries]),
                hang_timeout,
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
