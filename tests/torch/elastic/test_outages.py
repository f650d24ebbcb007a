"""A fault of etcd costs `run_elastic` time, and never the job."""

import asyncio
import functools
import logging
import signal

import pytest

from asyncrdzv._etcd import FullError
from tests.faults.test_rollback_and_full import fill, make_room, small_etcd  # noqa: F401
from tests.support import Raw, counting
from tests.torch import failpoints
from tests.torch.elastic.counter import all_say, counter, step, tell


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["kill", "pause"])
def test_the_result_is_returned_though_etcd_is_down_at_the_end(start, etcd, fault):
    all_say(nodes := [start(counter, etcd.url, name, 2) for name in "ab"])
    getattr(etcd.members[0], fault)()
    step(nodes, 2)
    tell(nodes, "end")
    for node in nodes:
        result, warnings = node.recv()
        assert result == 2
        assert any("training is done, but spares" in warning for warning in warnings)


@pytest.mark.slow
def test_a_rank_that_is_preempted_without_etcd_exits_and_the_others_go_on_later(start, etcd):
    leaver, *others = nodes = [start(counter, etcd.url, name, 2, 3) for name in "abc"]
    all_say(nodes)
    etcd.members[0].kill()
    leaver.signal(signal.SIGTERM)
    tell(nodes, "step")
    assert leaver.recv()[0].code == 143
    etcd.members[0].restart()
    assert all_say(others) == (1, 2)


def with_etcd_full_in_five_rounds(pipe, *args):
    refusals = iter(range(6))

    def refuse():
        if next(refusals, 0):
            raise FullError("etcd has reached its quota")

    failpoints.before("connect", refuse)
    return counter(pipe, *args)


def test_a_full_etcd_during_a_regroup_uses_up_no_attempts(start, url):
    a, b = start(with_etcd_full_in_five_rounds, url, "a", 1, 2), start(counter, url, "b", 1, 2)
    all_say([a, b])
    step([a, b], 2)
    b.close()
    assert step([a]) == (2, 1)


def saying_when_it_waits(pipe, *args):
    handler = logging.Handler()
    handler.emit = lambda record: "is full" in record.getMessage() and once()
    once = functools.cache(lambda: pipe.send("waits"))
    logging.getLogger("asyncrdzv").addHandler(handler)
    return counter(pipe, *args)


async def test_a_survivor_keeps_its_state_until_a_full_etcd_has_room(start, small_etcd):  # noqa: F811
    a = start(saying_when_it_waits, small_etcd.url, "a", 1, 2)
    b = start(counter, small_etcd.url, "b", 1, 2, {"lease_ttl": 5})
    await asyncio.to_thread(lambda: (all_say([a, b]), step([a, b], 2)))
    await fill(raw := Raw(small_etcd.url))
    b.close()
    assert await asyncio.to_thread(step, [a]) == "waits"
    await make_room(raw)
    assert await asyncio.to_thread(a.recv) == (2, 1)


def test_a_commit_costs_no_request(start, etcd):
    all_say(nodes := [start(counter, etcd.url, name, 2) for name in "ab"])
    step(nodes, 50)
    with counting(etcd) as used:
        step(nodes, 50)
    assert used["requests"] == 0
