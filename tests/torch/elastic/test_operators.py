"""What an operator learns of a job under `run_elastic`, and how they drain it."""

import asyncio
import signal
import time

import pytest

from asyncrdzv import Job
from asyncrdzv._runtime import bridge
from asyncrdzv.torch import ElasticState, run_elastic
from tests.cli.command import run
from tests.support import status_when
from tests.torch.nodes import LONG, job, starter
from tests.torch.zygote import eventually


@pytest.fixture
def start():
    with starter() as start:
        yield start


def trainer(pipe, url, name, size):
    """Reports each round. It takes each step once or says so, and raises what it is sent."""
    steps = []

    def train(membership, state):
        first = state.commits
        while True:
            if pipe.poll():
                raise pipe.recv()
            steps.append(state.commits)
            time.sleep(0.01)
            state.commit()
            if state.commits == first + 1:
                pipe.send((membership.round, len(steps) - len(set(steps))))

    rendezvous = job(url, 1, size, node_id=name, host=f"host-{name[0]}")
    run_elastic(rendezvous, train, ElasticState(), timeout=LONG)


@pytest.mark.slow
def test_the_history_has_each_cause_with_its_commits_and_its_cost(start, url):
    observer = Job(url, "job")
    a, b, c, d, _ = [start(trainer, url, name, 5) for name in "abcde"]
    assert a.recv() == (1, 0)
    bridge.block(observer.drain("e"))
    assert a.recv() == (2, 0)
    d.signal(signal.SIGTERM)
    assert a.recv() == (3, 0)
    c.send(ValueError("no luck at etcd://me:secret@host"))
    assert a.recv()[0] == 4
    b.signal(signal.SIGKILL)
    assert a.recv()[0] == 5
    for name in "fghi":
        start(trainer, url, name, 5)
    assert a.recv()[0] == 6

    eventually(lambda: bridge.block(observer.history()).rounds[-1].commit)
    history = bridge.block(observer.history())
    *past, present = history.rounds
    assert [(each.endings[0].reason, each.endings[0].host) for each in past[:4]] == [
        ("drained", "host-e"),
        ("preempted", "host-d"),
        ("error", "host-c"),
        ("died", "host-b"),
    ]
    assert past[2].endings[0].detail == "ValueError: no luck at etcd://me:***@host"
    assert {each.reason for each in past[4].endings} == {"arrived"}
    assert [each.world_size for each in history.rounds] == [5, 4, 3, 2, 1, 5]
    commits = [each.commit for each in history.rounds]
    assert commits == sorted(set(commits))
    assert all(each.seconds_lost > 0 and each.commits_lost == 0 for each in past)
    assert (present.running, present.seconds_lost) == (True, None)
    assert history.failing_hosts == {"host-c": 1, "host-b": 1}
    assert 0 < history.training_share < 1

    status = bridge.block(observer.status())
    assert (status.last_change.reason, status.round_began) == ("arrived", present.began)
    eventually(lambda: bridge.block(observer.status()).commits > status.commits + 5)


@pytest.mark.slow
def test_a_host_is_drained_with_its_spare_and_no_step_is_lost(start, url, monkeypatch):
    monkeypatch.setenv("ASYNCRDZV_URL", url)
    stays, *leave = [start(trainer, url, name, 3) for name in ("a", "b1", "b2")]
    for node in (stays, *leave):
        assert node.recv() == (1, 0)
    leave.append(start(trainer, url, "b3", 3))
    asyncio.run(status_when(url, lambda status: status.spares))
    result = asyncio.run(run("drain", "job", "--host", " HOST-B"))
    assert (result.code, result.out) == (0, "asked 'b3', 'b1', 'b2' to leave job 'job'\n")
    for node in leave:
        while not isinstance(outcome := node.next(), SystemExit):
            pass
        assert outcome.code == 143
    assert stays.recv()[1] == 0
