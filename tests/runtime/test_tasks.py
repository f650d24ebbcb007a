import asyncio

import pytest

from asyncrdzv._runtime import Tasks


async def fail(error):
    raise error


@pytest.mark.parametrize("error", [ValueError(), asyncio.CancelledError()], ids=repr)
async def test_a_failure_goes_to_the_owner_and_ends_no_other_task(error):
    failures, go = [], asyncio.Event()
    tasks = Tasks(Tasks(None), lambda error: (failures.append(error), go.set()))
    other = tasks.shielded(go.wait())
    tasks.start(fail(error))
    assert await other is True
    assert failures == [error]


async def test_a_cancelled_task_takes_no_step_and_the_owner_can_start_more():
    failures = []
    tasks = Tasks(None, failures.append)
    tasks.start(asyncio.Event().wait())
    await tasks.shielded(asyncio.sleep(0))
    unstarted = tasks.start(fail(ValueError()))
    tasks.cancel()
    await tasks.wait()
    assert (unstarted.done, failures) == (True, [])
    assert await tasks.shielded(asyncio.sleep(0, "again")) == "again"


async def test_shielded_work_outlasts_its_caller():
    tasks, go, done = Tasks(None), asyncio.Event(), []

    async def work():
        done.append(await go.wait())

    tasks.shielded(work()).cancel()
    go.set()
    await tasks.wait()
    assert done == [True]


async def test_a_task_that_closes_its_owner_and_returns_leaves_nothing_running():
    failures = []
    tasks = Tasks(Tasks(None), failures.append)

    async def close():
        tasks.close()
        tasks.start(fail(ValueError()))

    tasks.start(asyncio.Event().wait())
    tasks.start(close())
    await tasks.wait()
    assert failures == []


@pytest.mark.parametrize("turns", range(8))
async def test_a_task_that_starts_as_the_group_closes_stops_no_later_one(turns):
    tasks, go = Tasks(Tasks(None)), asyncio.Event()
    tasks.start(asyncio.sleep(0))
    for _ in range(turns):
        await asyncio.sleep(0)
    late = tasks.shielded(go.wait())
    for _ in range(8):
        await asyncio.sleep(0)
    assert await asyncio.wait_for(tasks.shielded(asyncio.sleep(0, "ran")), 30) == "ran"
    go.set()
    await late
