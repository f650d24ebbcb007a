"""`Status.left_out`. The tests of separate hosts and of the launcher have its other reasons."""

import asyncio

from asyncrdzv import Job
from tests.support import form, node, start


async def test_a_straggler_shows_until_it_is_back_and_not_in_the_next_run(url):
    job = Job(url, "job")

    async def left_out():
        return [(each.node_id, each.reason) for each in (await job.status()).left_out]

    (a, b), _ = await form(url, "ab", 1, straggler_timeout=0.1)
    assert await left_out() == []
    alone = await a.join()
    assert await left_out() == [("b", "hung")]
    assert "left out: hung" in (await job.status())._repr_html_()

    back = await start(b.join())
    await alone.changed()
    await asyncio.gather(a.join(), back)
    assert await left_out() == []

    await a.join()
    assert await left_out() == [("b", "hung")]
    await a.leave()
    await node(url, "c", host="another").join()
    assert await left_out() == []
