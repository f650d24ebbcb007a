"""`launch`, with workers that train."""

import os
import signal
import time

import pytest

from asyncrdzv import BlockingRendezvous, launch
from tests.support import status_when

# Each worker imports torch. The example notebook's test is the quick one.
pytestmark = pytest.mark.slow


def counting(**options):
    def main():
        from asyncrdzv.torch import ElasticState, run_elastic

        def train(membership, state):
            while not state.done:
                if state.crash and os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
                    os.kill(os.getpid(), signal.SIGKILL)
                state.total, state.bonus = state.total + state.bonus, 0
                state.report(size=membership.world_size)
                time.sleep(0.01)
                state.commit()
            return state.total

        state = ElasticState(total=0, bonus=0, crash=False, done=False)
        return run_elastic(BlockingRendezvous.from_env(), train, state, **options)

    return main


async def test_shrinking_loses_no_step():
    async with launch(counting(), nodes=2) as run:
        reports = run.job.reports()
        seen = [await anext(reports)]
        first, _ = run.pids
        await run.resize(1)
        assert run.pids == [first]
        await run.job.assign(bonus=5, done=False)
        last = await run.job.assign(done=True)
        seen += [report async for report in reports]
        assert await run.wait() == 5
        before, after = (await run.job.history()).rounds
    assert [report.commit for report in seen] == list(range(seen[0].commit, last))
    assert (before.world_size, after.world_size, before.commits_lost) == (2, 1, 0)
    assert [ending.reason for ending in before.endings] == ["drained"]


async def test_an_assignment_and_the_reports_outlast_the_death_of_the_only_worker(tmp_path):
    run = await launch(counting(checkpoint_dir=tmp_path))
    reports = run.job.reports()
    await run.job.assign(bonus=1)
    await anext(reports)
    await run.job.assign(bonus=10, crash=True)
    last = await run.job.assign(done=True)
    assert [report async for report in reports][-1].commit == last - 1
    assert await run.wait() == 11


async def test_shrinking_just_after_a_replacement_keeps_the_state():
    async with launch(counting(), nodes=2) as run:
        await run.job.assign(bonus=5)
        os.kill(run.pids[0], signal.SIGKILL)
        await status_when(run.url, lambda s: s.round > 1 and len(s.nodes) == 2, run.job.run_id)
        replacement, _ = run.pids
        await run.resize(1)
        assert run.pids == [replacement]
        await run.job.assign(done=True)
        assert await run.wait() == 5


@pytest.mark.parametrize("nodes", [1, 2])
async def test_a_resize_does_not_count_a_worker_that_is_being_drained(nodes):
    async with launch(counting(), nodes=2, node_id="w") as run:
        await run.job.assign(bonus=5)
        drained, other = run.pids
        await run.job.drain("w-0")
        await run.resize(nodes)
        assert (len(run.pids), run.pids[-1], drained in run.pids) == (nodes, other, False)
        await run.job.assign(done=True)
        assert await run.wait() == 5
