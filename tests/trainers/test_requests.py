"""An operator's requests to a trainer with `rendezvous=`."""

import asyncio
from pathlib import Path

import pytest

from asyncrdzv import ConfigError, Job
from tests.support import Raw, start


@pytest.mark.slow
@pytest.mark.parametrize(
    ("script", "value"), [("hugging_face", "step"), ("with_lightning", "snapshot")]
)
async def test_it_saves_when_asked_and_refuses_to_assign(new_job, script, value):
    job = new_job(script)
    job.order("hold-0", "hold-9")
    for name in "ab":
        job.in_process(name, 2, 2)
    await asyncio.to_thread(job.wait_for_step, 0, world_size=2)
    operator = Job(job.url, "job")
    saving, assigning = (
        await start(operator.checkpoint()),
        await start(operator.assign(**{value: 0})),
    )
    while len(await Raw(job.url).list("jobs/job/training/requests/")) < 2:
        await asyncio.sleep(0.01)
    job.release(0)
    path = Path(await saving)
    assert path.exists()
    assert path.name in ("checkpoint-1", "checkpoint-2", "step-1.ckpt", "step-2.ckpt")
    with pytest.raises(ConfigError, match="no plain value that may be assigned"):
        await assigning
    job.release(9)
    await asyncio.to_thread(job.results, "a", "b")
