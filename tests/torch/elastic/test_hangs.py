"""Ranks that keep the others waiting. No test here outlasts a collective's `LONG` timeout."""

import asyncio
import contextlib
import ctypes
import io
import logging
import signal
import threading
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.distributed import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from asyncrdzv import ConfigError, Job, StaleRoundError
from asyncrdzv._rendezvous.stalls import watchdog
from asyncrdzv._runtime import bridge
from asyncrdzv.torch import ElasticState, process_group, run_elastic
from asyncrdzv.torch._c10d.abort import abort_collectives
from tests.cli.command import run
from tests.support import counting, ids, status_when
from tests.torch.nodes import LONG, PATIENCE, job, let_messages_wait, starter, total
from tests.torch.zygote import eventually


@pytest.fixture
def start():
    with starter() as start:
        yield start


def suspect_soon():
    watchdog._SOONEST = watchdog._LATEST = 1


def stall_when(url, names):
    def named(status):
        return status.stall and ids(status.stall.nodes) == list(names)

    return asyncio.run(asyncio.wait_for(status_when(url, named), PATIENCE)).stall


def endings(url):
    history = bridge.block(Job(url, "job").history())
    return [[(each.reason, each.node_id) for each in past.endings] for past in history.rounds]


def the_slow_function(pipe):
    pipe.recv()


def in_a_group(pipe, url, name, scene, size):
    suspect_soon()
    let_messages_wait()
    log = io.StringIO()
    logging.getLogger("asyncrdzv").addHandler(logging.StreamHandler(log))
    with job(url, size, node_id=name, host=f"host-{name}") as rendezvous:
        membership = rendezvous.join()
        with process_group(membership, timeout=LONG):
            scene(pipe, name)
            total(1)
        membership.barrier("done")
    return log.getvalue()


def most_hang(pipe, name):
    if name != "a":
        the_slow_function(pipe)


def one_hangs_in_a_sub_group(pipe, name):
    group = dist.new_group([0, 1])
    if name == "b":
        the_slow_function(pipe)
    pipe.recv() if name == "c" else total(1, group)


def one_hangs_in_backward(pipe, name):
    model = DistributedDataParallel(torch.nn.Linear(1, 1))
    loss = model(torch.ones(1)).sum()
    if name == "c":
        loss.register_hook(lambda _: the_slow_function(pipe))
    loss.backward()


def one_does_not_send(pipe, name):
    if name == "b":
        the_slow_function(pipe)
        dist.send(torch.ones(1), 0)
    elif name == "a":
        dist.recv(torch.ones(1), 1)


def one_hangs_after_sending_much(pipe, name):
    if name == "b":
        for rank in (0, 2):
            dist.send(torch.ones(1), rank)
        the_slow_function(pipe)
    else:
        dist.recv(torch.ones(1), 1)


@pytest.mark.parametrize(
    ("scene", "hung"),
    [
        (most_hang, "bc"),
        (one_hangs_in_a_sub_group, "b"),
        (one_hangs_in_backward, "c"),
        (one_does_not_send, "b"),
        (one_hangs_after_sending_much, "b"),
    ],
)
def test_the_hung_ranks_are_named_and_nobody_else(start, url, scene, hung):
    nodes = [start(in_a_group, url, name, scene, 3) for name in "abc"]
    stall = stall_when(url, hung)
    assert (stall.reason, [node.host for node in stall.nodes]) == (
        "hung",
        [f"host-{n}" for n in hung],
    )
    assert stall.seconds >= 1
    for name in hung:
        assert "in the_slow_function: pipe.recv()" in stall.stacks[name]
    for node in nodes:
        node.send()
    logs = [node.recv() for node in nodes]
    assert "kept the others waiting" in logs[0]
    assert "the_slow_function" in logs[0]
    assert "'a' (rank 0)" not in logs[0]


def freeze_then_wait(pipe, name):
    if name == "b":
        signal.raise_signal(signal.SIGSTOP)
    total(1)
    pipe.recv()


def test_a_rank_that_cannot_answer_is_named_as_such_until_it_comes(start, url):
    a, b = [start(in_a_group, url, name, freeze_then_wait, 2) for name in "ab"]
    stall = stall_when(url, "b")
    assert (stall.stacks, str(stall).splitlines()[1]) == (
        {},
        "'b' (rank 1) on host-b does not answer",
    )
    b.signal(signal.SIGCONT)
    asyncio.run(status_when(url, lambda status: status.stall is None and status.state == "current"))
    a.send()
    b.send()
    a.recv()


def wait_in_different_groups(pipe, name):
    groups = dist.new_group(), dist.new_group()
    if name == "a":
        dist.barrier(groups[0])
    else:
        total(1, groups[1])


def test_a_mismatch_is_reported_with_both_places(start, url):
    for name in "ab":
        start(in_a_group, url, name, wait_in_different_groups, 2)
    stall = stall_when(url, "ab")
    assert stall.reason == "mismatch"
    assert "dist.barrier(groups[0])" in stall.stacks["a"]
    assert "total(1, groups[1])" in stall.stacks["b"]


def give_up_when_told(pipe, name):
    if name == "b":
        exec(compile("pipe.recv()", "<b>[red]\x1b[2J.py", "exec"))
    work = dist.all_reduce(torch.ones(1), async_op=True)
    threading.Thread(target=lambda: (pipe.recv(), abort_collectives())).start()
    work.wait()


def time_out_on_a_hung_rank(pipe, url, name):
    suspect_soon()
    with job(url, 2, node_id=name) as rendezvous:
        membership = rendezvous.join()
        with pytest.raises(StaleRoundError), process_group(membership, timeout=LONG):
            give_up_when_told(pipe, name)
        rendezvous.join()


def test_status_names_the_hung_rank_also_after_the_others_have_given_up(start, url, monkeypatch):
    a, _ = [start(time_out_on_a_hung_rank, url, name) for name in "ab"]
    stall_when(url, "b")
    a.send()
    status = asyncio.run(status_when(url, lambda status: status.state == "broken"))
    monkeypatch.setenv("ASYNCRDZV_URL", url)
    shown = asyncio.run(run("status", "job"))
    assert shown.rows[1].startswith("state broken: 'b' (rank 1) on ")
    assert "has kept the others waiting for" in shown.rows[1]
    assert r"<b>[red]\x1b[2J.py:1 in <module>" in shown.out
    assert "\x1b" not in shown.out
    assert "&lt;b&gt;[red]" in status._repr_html_()


def test_the_history_keeps_the_stack_of_a_hung_rank_that_is_killed(start, url):
    def deaths():
        [past] = asyncio.run(Job(url, "job").history()).rounds
        return [each for each in past.endings if each.reason == "died"]

    _, b = [start(time_out_on_a_hung_rank, url, name) for name in "ab"]
    stall_when(url, "b")
    b.signal(signal.SIGKILL)
    [death] = eventually(deaths)
    assert death.node_id == "b"
    assert "in give_up_when_told" in death.detail


def train_with(pipe, url, name, scene, size=3, **options):
    def train(membership, state):
        model = DistributedDataParallel(state.model, init_sync=False)
        while state.commits < 4:
            scene(pipe, name, membership, state)
            model(torch.ones(1)).backward()
            state.commit()
        return membership.round, membership.world_size

    let_messages_wait()
    rendezvous = job(url, 1, size, node_id=name, straggler_timeout=None, lease_ttl=LONG, **options)
    state = ElasticState(model=torch.nn.Linear(1, 1))
    return run_elastic(rendezvous, train, state, timeout=LONG, hang_timeout=1)


def hang(pipe, name, membership, state):
    if (membership.round, state.commits) == (1, 2) and name in "bc":
        the_slow_function(pipe)


def freeze(pipe, name, membership, state):
    if (membership.round, state.commits, name) == (1, 2, "c"):
        signal.raise_signal(signal.SIGSTOP)


def send_much_then_hang(pipe, name, membership, state):
    if (membership.round, state.commits) == (1, 0):
        for rank in (0, 1, 0, 1):
            if name == "c":
                dist.send(torch.ones(1), rank)
            elif rank == membership.rank:
                dist.recv(torch.ones(1), 2)
    if (membership.round, state.commits, name) == (1, 2, "c"):
        the_slow_function(pipe)


@pytest.mark.parametrize(
    ("scene", "hung"), [(hang, "bc"), (freeze, "c"), (send_much_then_hang, "c")]
)
def test_the_others_go_on_without_waiting_for_stragglers(start, url, scene, hung):
    a, *_ = [start(train_with, url, name, scene) for name in "abc"]
    assert a.recv()[1] == 3 - len(hung)
    found = [each for past in endings(url) for each in past if each[0] != "finished"]
    assert sorted(found) == [("hung", name) for name in hung]
    assert "_loop/round.py" not in str(asyncio.run(Job(url, "job").history()))


def hang_and_come_back(pipe, name, membership, state):
    if (membership.round, state.commits, name) == (1, 2, "b"):
        the_slow_function(pipe)
    if membership.round == 2:
        pipe.send("alone")
        membership.changed()


def test_a_rank_that_wakes_up_comes_back_as_a_newcomer(start, url):
    a, b = [start(train_with, url, name, hang_and_come_back, 2) for name in "ab"]
    assert a.recv() == "alone"
    b.send()
    assert [a.recv(), b.recv()] == [(3, 2)] * 2
    first = bridge.block(Job(url, "job").history()).rounds[0]
    assert "the_slow_function" in first.endings[0].detail
    assert first.seconds_lost >= 1


def evaluate(pipe, name, membership, state):
    if state.commits == 2:
        with state.busy():
            if name == "a":
                time.sleep(7)  # With the next line, ten times hang_timeout.
                ctypes.PyDLL(None).sleep(3)  # This holds the GIL, so that the rank cannot answer.


def compile_first(pipe, name, membership, state):
    if (state.commits, name) == (0, "b"):
        time.sleep(3)


def all_are_slow(pipe, name, membership, state):
    if state.commits == 2:
        time.sleep(3)


@pytest.mark.slow_except("compile_first", "all_are_slow")
@pytest.mark.parametrize("scene", [evaluate, compile_first, all_are_slow])
def test_nobody_is_left_out_for_work_that_is_exempt(start, url, scene):
    nodes = [start(train_with, url, name, scene, 2) for name in "ab"]
    assert [node.recv() for node in nodes] == [(1, 2)] * 2


def return_early(pipe, url, name):
    def train(membership, state):
        state.commit()
        if name == "a":
            time.sleep(3)  # It saves the model, say.
        return membership.round

    return run_elastic(job(url, 1, 2, node_id=name), train, ElasticState(), hang_timeout=1)


def test_ranks_that_have_returned_wait_for_the_last(start, url):
    assert [node.recv() for node in [start(return_early, url, name) for name in "ab"]] == [1, 1]


def wait_for_one_that_has_returned(pipe, url, name):
    def train(membership, state):
        state.commit()
        if name == "a":
            total(1)

    run_elastic(job(url, 1, 2, node_id=name), train, ElasticState(), timeout=LONG, hang_timeout=1)


def test_a_rank_that_has_returned_is_named_but_not_left_out(start, url):
    for name in "ab":
        start(wait_for_one_that_has_returned, url, name)
    stall_when(url, "b")
    time.sleep(1)  # It would have been left out with the finding.
    status = bridge.block(Job(url, "job").status())
    assert (status.state, ids(status.nodes)) == ("current", ["a", "b"])


def keep_stepping(pipe, url):
    def train(membership, state):
        state.commit()
        pipe.send(None)
        while True:
            time.sleep(0.01)
            state.commit()

    run_elastic(job(url, 2), train, ElasticState(), hang_timeout=LONG)


def test_watching_costs_no_request_while_all_is_well(start, etcd):
    nodes = [start(keep_stepping, etcd.url) for _ in range(2)]
    for node in nodes:
        node.recv()
    time.sleep(1)  # The round's own notes are written beside its first steps.
    with counting(etcd) as cost:
        time.sleep(2)
    assert cost["requests"] == 0


def test_a_value_called_busy_hides_the_method_and_a_short_timeout_is_refused(url):
    assert ElasticState(busy=3).busy == 3
    with ElasticState().busy():
        pass
    for bad in (0.1, timedelta(0), "2"):
        with pytest.raises(ConfigError, match="hang_timeout must be"):
            run_elastic(job(url, 1), print, ElasticState(), hang_timeout=bad)


def hang_with_shards(pipe, url, name, hung, busy=""):
    def train(membership, state):
        torch.manual_seed(0)
        model = torch.nn.Linear(6, 6)
        fully_shard(model, mesh=init_device_mesh("cpu", (membership.world_size,)))
        state.attach(model=model)
        state.commit()
        if membership.round == 1 and name in hung:
            with state.busy() if name in busy else contextlib.nullcontext():
                the_slow_function(pipe)
        state.commit()
        return membership.round, membership.world_size

    rendezvous = job(url, 1, 3, node_id=name, host=name, lease_ttl=LONG)
    return run_elastic(rendezvous, train, ElasticState(), timeout=LONG, hang_timeout=1)


def test_a_hung_rank_is_left_out_if_its_shard_has_a_copy(start, url):
    a, *_ = [start(hang_with_shards, url, name, "c") for name in "abc"]
    assert a.recv() == (2, 2)


@pytest.mark.parametrize(("busy", "named"), [("", "bc"), ("c", "b")])
def test_the_last_holders_of_a_shard_are_named_but_not_left_out(start, url, busy, named):
    for name in "abc":
        start(hang_with_shards, url, name, "bc", busy)
    stall_when(url, named)
    time.sleep(1)  # They would have been left out with the finding.
    assert endings(url) == [[]]
