"""Reports and requests on their way through etcd, with plain nodes in place of training."""

import asyncio

import pytest

from asyncrdzv import Job, JobFinishedError, RendezvousError, Report
from asyncrdzv._protocol.steering import Answer, ReportBatch
from asyncrdzv._rendezvous.steering import ReportWriter, RequestInbox
from asyncrdzv._runtime import handle_of
from tests.support import Raw, form, node, start


async def test_an_outage_keeps_the_newest_reports_and_repeats_none(url, proxy_to):
    proxy = await proxy_to(url)
    (a,), (membership,) = await form(proxy.url, "a")
    round, reports = handle_of(membership), Job(url, "job").reports()
    writer = ReportWriter(round.job)
    with round.accompanied_by(lambda: writer.write_during(round)):
        writer.add(Report(0, {"loss": 1.5}))
        assert await anext(reports) == Report(0, {"loss": 1.5})
        proxy.lose_reply_to(b"data/reports")
        writer.add(Report(1, {"loss": 1}))
        assert (await anext(reports)).commit == 1
        await proxy.holds_a_reply()
        proxy.disarm()
        proxy.cut()
        writer.add(Report(2, {"loss": 1}))
        assert (await anext(reports)).commit == 2

        proxy.hold_from(b"data/reports")
        writer.add(Report(3, {"loss": 1}))
        await proxy.holds(b"data/reports")
        for commit in range(4, 10_000):
            writer.add(Report(commit, {"loss": 1}))
        proxy.disarm()
        proxy.release()
        await asyncio.to_thread(writer.flush, 60)
    await a.finish()
    assert [report.commit async for report in reports] == [3, *range(9000, 10_000)]
    assert [report.commit async for report in Job(url, "job").reports()] == [9999]


def test_a_batch_has_the_newest_reports_that_fit_in_one_write():
    reports = [Report(commit, {"x" * 4000: 1}) for commit in range(100)]
    assert ReportBatch.of("w", 100, reports).reports == tuple(reports[-16:])


async def test_reports_end_with_a_run_that_never_finishes(url):
    (a,), _ = await form(url, "a")
    await Raw(url).put("jobs/job/data/reports", b'{"writer":"w","count":1,"reports":[[1,{}]]}')
    reports = Job(url, "job").reports()
    await anext(reports)
    await Raw(url).put("jobs/job/data/reports", b"damaged")
    assert (await Job(url, "job").status()).report is None
    await a.leave()
    assert [report async for report in reports] == []


async def test_a_request_is_made_once_and_withdrawn_if_its_caller_gives_up(url, proxy_to):
    with pytest.raises(RendezvousError, match="has no nodes"):
        await Job(url, "job").checkpoint()
    a = node(url, "a")
    handle_of(a).exit_intent.takes_requests = True
    round = handle_of(await a.join())
    inbox, proxy = RequestInbox(round.job), await proxy_to(url)

    async def until(holds):
        while not holds():
            await asyncio.sleep(0.01)

    with round.accompanied_by(inbox.follow):
        proxy.lose_reply_to(b'"kind":"assign"')
        asking = await start(Job(proxy.url, "job", timeout=60).assign(lr=[0.1, {"a": None}]))
        await until(lambda: inbox.unanswered)
        [(id, request)] = inbox.unanswered.items()
        assert request.values == {"lr": [0.1, {"a": None}]}
        inbox.answer(id, Answer("done", commit=5))
        await until(lambda: not inbox.unanswered)
        proxy.disarm()
        proxy.cut()  # The request is sent again, after its answer.
        assert await asking == 5
        assert [kv.version for kv in (await Raw(url).list("jobs/job/training/")).values()] == [2]

        asking = await start(Job(url, "job").checkpoint())
        await until(lambda: inbox.unanswered)
        asking.cancel()
        await until(lambda: not inbox.unanswered)
    await a.finish()
    with pytest.raises(JobFinishedError):
        await Job(url, "job").checkpoint()
