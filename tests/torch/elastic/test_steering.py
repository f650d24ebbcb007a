"""Reports, `assign`, `checkpoint`, `resize` and a drain, under `run_elastic`."""

import asyncio
import json
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard

from asyncrdzv import ConfigError, Job, JobFinishedError, OutcomeUnknownError, RendezvousError
from asyncrdzv._cli.metrics import JobsCollector
from asyncrdzv._rendezvous.steering import RequestInbox
from asyncrdzv._runtime import handle_of
from asyncrdzv.torch import ElasticState, run_elastic
from asyncrdzv.torch._loop.steering import Steering
from asyncrdzv.torch._snapshot.store import SnapshotStore
from tests.cli.command import run
from tests.support import Raw, ids, start, status_when
from tests.torch.nodes import die, job, starter


@pytest.fixture
def start_node():
    with starter() as start_one:
        yield start_one


def die_in(kind, method, state, fault):
    """Die instead of calling that method, once `state.fault` says so."""
    usual = getattr(kind, method)
    setattr(kind, method, lambda *a, **k: die() if state.fault == fault else usual(*a, **k))


def banker(pipe, url, name, most, in_thread=False, **options):
    """Adds up the bonuses that it is assigned, and notes the commit that has brought each."""
    state = ElasticState(bonus=0, seen=[], fault=None, done=False, weight=torch.zeros(1))
    die_in(SnapshotStore, "prepare", state, f"{name} before the vote")
    die_in(Steering, "exchange", state, f"{name} after the vote")
    die_in(RequestInbox, "answer", state, f"{name} before the answer")

    def train(membership, state):
        while not state.done:
            if state.bonus:
                state.seen.append((state.commits, state.bonus))
                state.bonus = 0
            state.report(
                step=state.commits, size=membership.world_size, nan=torch.tensor(torch.nan)
            )
            time.sleep(0.01)
            state.commit()
        state.report(last=1)
        return state.seen

    def main():
        return run_elastic(job(url, 1, most, node_id=name), train, state, linger=0, **options)

    return ThreadPoolExecutor().submit(main).result() if in_thread else main()


async def training(url, size):
    """Wait until so many ranks take steps."""
    async for report in Job(url, "job").reports():
        if report.values["size"] == size:
            return report
    raise AssertionError("the job has ended")


async def results(nodes):
    return [await asyncio.to_thread(each.recv) for each in nodes]


async def test_an_assignment_applies_once_whoever_dies(url, start_node):
    nodes = [start_node(banker, url, name, 6) for name in "abcdef"]
    await training(url, 6)
    operator, expected = Job(url, "job"), []
    faults = [(0, "before the vote"), (0, "after the vote"), (1, "after the vote")]
    for bonus, (rank, when) in enumerate([*faults, (0, "before the answer")], 1):
        victim = (await operator.status()).nodes[rank].node_id
        expected.append((await operator.assign(bonus=bonus, fault=f"{victim} {when}"), bonus))
        await training(url, 6 - bonus)
    commits = await asyncio.gather(*(operator.assign(bonus=7) for _ in range(3)))
    expected += [(commit, 7) for commit in sorted(commits)]

    for values, message in [
        ({"lr": 1}, "no plain value 'lr'; it has bonus, done, fault, seen"),
        ({"bonus": 1, "weight": 1}, "no plain value 'weight'"),
        ({"bonus": torch.ones(1)}, "JSON values"),
        ({"bonus": (1, 2)}, "JSON values"),
        ({"bonus": {1: 2}}, "JSON values"),
        ({"bonus": [float("nan")]}, "JSON values"),
        ({"bonus": "x" * 70_000}, "65,536 bytes"),
        ({}, "at least one value"),
    ]:
        with pytest.raises(ConfigError, match=message):
            await operator.assign(**values)
    with pytest.raises(ConfigError, match="nowhere to save"):
        await operator.checkpoint()

    left = ids((await operator.status()).nodes)
    await operator.assign(done=True)
    assert await results(nodes["abcdef".index(name)] for name in left) == [expected] * 2


async def test_reports_reach_observers_in_order_for_two_writes_a_second(
    url, start_node, monkeypatch
):
    monkeypatch.setenv("ASYNCRDZV_URL", url)
    operator, began = Job(url, "job"), time.monotonic()
    reports = operator.reports()
    first = await start(anext(reports))  # There is no job yet.
    nodes = [start_node(banker, url, name, 2) for name in "ab"]
    seen = [await first] + [await anext(reports) for _ in range(80)]
    writes = (await Raw(url).list("jobs/job/data/"))["jobs/job/data/reports"].version
    assert writes <= 1 + 2 * (time.monotonic() - began)
    assert (await anext(operator.reports())).commit >= seen[-1].commit

    assert "size 2, nan nan at commit" in (await run("status", "job")).out
    report = json.loads((await run("status", "job", "--json")).out)["report"]
    assert report["values"] == {"step": report["commit"], "size": 2, "nan": "NaN"}
    families = await asyncio.to_thread(list, JobsCollector(url, 60).collect())
    [samples] = (each.samples for each in families if each.name == "asyncrdzv_report")
    assert ({"run_id": "job", "name": "size"}, 2) in [(each.labels, each.value) for each in samples]

    last = await operator.assign(done=True)
    seen += [report async for report in reports]
    assert [report.commit for report in seen] == list(range(last + 1))
    assert seen[-1].values == {"last": 1}
    await results(nodes)


async def test_a_checkpoint_is_saved_on_request_and_with_each_assignment(url, start_node, tmp_path):
    folder, operator = tmp_path / "saved", Job(url, "job")
    first = start_node(banker, url, "a", 1, checkpoint_dir=folder)
    before = (await training(url, 1)).commit
    path = Path((await run("--url", url, "checkpoint", "job")).out.strip())
    assert (path.parent, [path]) == (folder, list(folder.iterdir()))
    assert int(path.name.removeprefix("commit-")) > before

    folder.rename(tmp_path / "away")
    folder.touch()
    with pytest.raises(RendezvousError, match="saving failed"):
        await operator.checkpoint()
    folder.unlink()

    commit = await operator.assign(bonus=1)
    unanswered = await start(operator.assign(bonus=2, fault="a before the vote"))
    await asyncio.to_thread(first.exit_code)
    await Raw(url).lapse("jobs/job/members/a")
    await operator.reset()
    with pytest.raises(OutcomeUnknownError):
        await unanswered
    second = start_node(banker, url, "b", 1, checkpoint_dir=folder)
    await training(url, 1)
    await operator.assign(done=True)
    assert await results([second]) == [[(commit, 1)]]


async def test_run_elastic_in_a_thread_is_drained_as_a_rank_and_as_a_spare(url, start_node):
    a, b = (start_node(banker, url, name, 2, in_thread=True) for name in "ab")
    operator = Job(url, "job")
    await training(url, 2)
    spare = start_node(banker, url, "c", 2, in_thread=True)
    await status_when(url, lambda status: status.spares)
    for name, node in ("c", spare), ("a", a):
        await operator.drain(name)
        assert (await asyncio.to_thread(node.next)).code == 143
    await training(url, 1)
    past = (await operator.history()).rounds[0]
    assert ([each.reason for each in past.endings], past.commits_lost) == (["drained"], 0)
    await operator.assign(done=True)
    await results([b])


async def test_a_request_that_training_never_gets_to_is_refused_at_its_end(url, start_node):
    node = start_node(ending, url)
    await training(url, 1)
    with pytest.raises(JobFinishedError, match="training has ended"):
        await Job(url, "job").assign(lr=1)
    assert await results([node]) == [0]


def ending(pipe, url):
    def train(membership, state):
        state.attach(report=torch.nn.Identity())  # As a program may have before there was a method.
        assert isinstance(state.report, torch.nn.Identity)
        ElasticState.report(state, size=1)
        while not handle_of(state).round._context.steering._inbox.unanswered:
            time.sleep(0.01)
        return state.lr

    return run_elastic(job(url, 1), train, ElasticState(lr=0), linger=0)


def sharded(pipe, url, name, folder):
    """Each step adds 1 to every weight."""

    def train(membership, state):
        model = torch.nn.Linear(2, 8, bias=False)
        torch.nn.init.zeros_(model.weight)
        state.attach(model=fully_shard(model))
        while not state.done:
            with torch.no_grad():
                model.weight += 1
            steps.append(state.commits)
            state.report(size=dist.get_world_size())
            time.sleep(0.01)
            state.commit()
        return model.weight.full_tensor().unique().tolist(), state.commits, steps

    steps, node = [], job(url, 1, 4, node_id=name)
    return run_elastic(node, train, ElasticState(done=False), linger=0, checkpoint_dir=folder)


@pytest.mark.slow
async def test_surplus_ranks_hand_on_their_shards_and_wait_as_spares(url, start_node, tmp_path):
    nodes = [start_node(sharded, url, name, tmp_path) for name in "abcd"]
    operator = Job(url, "job")
    await training(url, 4)
    await operator.resize(max_nodes=1)
    await training(url, 1)
    assert ids((await operator.status()).spares) == ["b", "c", "d"]
    await operator.resize(min_nodes=4, max_nodes=4)
    await training(url, 4)

    # Between rounds, the one that is to stay lacks shards that the other two hold.
    nodes.pop(1).signal(signal.SIGKILL)
    await status_when(url, lambda status: status.gone and not status.waiting_for)
    await operator.resize(min_nodes=1, max_nodes=1)
    await training(url, 1)
    await operator.resize(max_nodes=2)
    await training(url, 2)
    assert Path(await operator.checkpoint()).is_dir()
    last = await operator.assign(done=True)
    first, *others = await results(nodes)
    assert first[:2] == ([last], last)
    assert (sorted(set(first[2])), len(first[2]) <= last + 1) == (list(range(last)), True)
    assert others.count(None) == 1


def test_report_refuses_what_is_no_number_and_leaves_its_name_to_the_user():
    state = ElasticState()
    state.report(loss=torch.ones(1), step=1)
    for values, message in [
        ({"text": "1"}, "'text' is a str"),
        ({"losses": torch.ones(2)}, "'losses' is a Tensor"),
        ({"x" * 5000: 1}, "4,096 bytes"),
    ]:
        with pytest.raises(ConfigError, match=message):
            state.report(**values)
    assert ElasticState(report="mine").report == "mine"
