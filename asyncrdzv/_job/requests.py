"""Asks a job's training to do something at a commit, and waits for the answer."""

import contextlib
import secrets

from asyncrdzv._etcd import KeyValue, LeaseGoneError, Span, UnansweredError, Watch, ops
from asyncrdzv._job.operations import list_overview, live_run, members_of, until_live
from asyncrdzv._protocol.records import decode, decode_round
from asyncrdzv._protocol.steering import Answer, Request
from asyncrdzv._rendezvous.job_handle import JobHandle, Listed, put
from asyncrdzv._rendezvous.reports import some
from asyncrdzv._rendezvous.steering import write_answer
from asyncrdzv._runtime.text import printable
from asyncrdzv._runtime.time import NEVER, Deadline, Signal
from asyncrdzv.errors import ConfigError, JobFinishedError, OutcomeUnknownError, RendezvousError

_ERRORS = {"invalid": ConfigError, "finished": JobFinishedError}


async def ask(job: JobHandle, request: Request, patience: float, *, across_runs: bool) -> Answer:
    """`patience` is for etcd, until it has the request. Cancelling this withdraws the request.

    With `across_runs` it waits for a run, and asks again if that run's nodes all die. The id stays
    the same, so a state that comes back from a checkpoint knows whether it has had the request.
    """
    key, asked_run = job.keys.requests + secrets.token_hex(8).encode(), 0
    answer = None
    try:
        while answer is None:
            if across_runs:
                await until_live(job, patience)
            elif asked_run and _run_of(job, await list_overview(job, NEVER)) != asked_run:
                raise OutcomeUnknownError(
                    f"the run of {job} has ended with no answer to {request.kind}; ask again once "
                    "it runs, unless its checkpoint shows that this was done"
                )
            listed = await live_run(job, Deadline(patience))
            _check_listens(job, listed, request)
            asked_run = _run_of(job, listed)
            answer = await _send(job, listed[job.keys.run], key, request, Deadline(patience))
    finally:
        if asked_run and answer is None:
            job.connection.tasks.start(_withdraw(job, key, Deadline(patience)))
    if answer.outcome != "done":
        error = _ERRORS.get(answer.outcome, RendezvousError)
        raise error(f"{job} cannot {request.kind}: {printable(answer.text)}")
    return answer


def _run_of(job: JobHandle, listed: Listed) -> int:
    return listed[job.keys.run].create_revision if job.keys.run in listed else 0


def _check_listens(job: JobHandle, listed: Listed, request: Request) -> None:
    if job.keys.finished in listed:
        raise job.finished_error()
    members = members_of(job, listed)
    if round := listed.get(job.keys.round):
        ranks = decode_round(round.key, round.value).ranks
        members = [each for each in members if each.registration in ranks] or members
    if deaf := [each.node_id for each in members if not each.takes_requests]:
        raise RendezvousError(
            f"{job} cannot {request.kind}, since only run_elastic and the trainers with "
            f"rendezvous= listen for that, from this release on, and {some(deaf, 4)} "
            f"{'do' if len(deaf) > 1 else 'does'} not"
        )


async def _send(
    job: JobHandle, run: KeyValue, key: bytes, request: Request, deadline: Deadline
) -> Answer | None:
    """The answer, or `None` if the request has gone without one."""
    # An answer stays until the run ends, so a repeat of this write cannot ask a second time.
    is_new = [ops.created_at(run.key, run.create_revision), ops.absent(key)]
    news = Signal()
    with Watch(job.connection, Span(key), news.notify, replay=True) as watch:
        await news.until(lambda: watch.news, deadline)
        watch.take()
        try:
            parts = [ops.when(is_new, [put(key, request, run.lease)]), ops.get(key)]
            reply = await job.connection.txn((), parts, deadline=deadline)
        except LeaseGoneError:
            return None
        except UnansweredError as error:
            raise OutcomeUnknownError(
                f"{job} may have been asked to {request.kind}: {error}"
            ) from None
        kvs = list(reply.found[0].kvs)
        watch.listed(reply.revision, kvs)
        while kvs and kvs[0].version == 1:
            await news.until(lambda: watch.news)
            if (updates := watch.take()) is None:
                reply = await job.connection.read(ops.get(key), deadline=NEVER)
                kvs = list(reply.found[0].kvs)
                watch.listed(reply.revision, kvs)
            elif updates:
                kvs = [each.kv for each in updates if not each.deleted]
        return decode(Answer.load, key, kvs[0].value) if kvs else None


async def _withdraw(job: JobHandle, key: bytes, deadline: Deadline) -> None:
    with contextlib.suppress(RendezvousError):
        await write_answer(job, key, Answer("withdrawn", "the request was withdrawn"), deadline)
