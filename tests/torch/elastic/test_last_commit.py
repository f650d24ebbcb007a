"""The last complete commit outlasts signals, refused commits, stuck ranks and deadly steps."""

import signal

import numpy
import pytest
import torch
import torch.distributed as dist
from torch.distributed import init_device_mesh
from torch.distributed.fsdp import fully_shard

from asyncrdzv import ConfigError, StateLostError
from asyncrdzv.torch import ElasticState, run_elastic
from tests.torch import failpoints
from tests.torch.elastic.realistic import whole
from tests.torch.nodes import LONG, die, job, until_status, warnings_logged
from tests.torch.state.test_checkpoint_folder import listed

MODES = "copy", "no copy", "sharded"


def build(world_size=None):
    model = torch.nn.Linear(1, 12, bias=False)
    torch.nn.init.zeros_(model.weight)
    if world_size:
        fully_shard(model, mesh=init_device_mesh("cpu", (world_size,)))
    return {"model": model, "optimizer": torch.optim.SGD(model.parameters(), 1)}


def node(pipe, url, name, sizes, mode, scene, steps=6, settings=None, **options):
    """Each step takes 1 from every weight. `scene` is called before each step and its commit."""
    warnings, began = warnings_logged(), []

    def train(membership, state):
        began.append((state.commits, membership.world_size))
        if mode == "sharded":
            state.attach(**build(membership.world_size))
        while state.commits < steps:
            scene(pipe, name, membership, state, "step")
            state.optimizer.zero_grad()
            state.model(torch.ones(1)).sum().backward()
            state.optimizer.step()
            scene(pipe, name, membership, state, "commit")
            state.commit()
        return set(whole(state.model.parameters()))

    def on_stop():
        dist.barrier()
        pipe.send(f"on_stop at {state.commits}")

    state = ElasticState(**{} if mode == "sharded" else build())
    rendezvous = job(url, *sizes, node_id=name, host=name, **settings or {})
    options = {"timeout": LONG, "copy_weights": mode != "no copy", "linger": 0} | options
    try:
        stop = on_stop if options.pop("on_stop", False) else None
        outcome = run_elastic(rendezvous, train, state, on_stop=stop, **options)
    except (Exception, SystemExit) as error:
        outcome = error
    return outcome, began, warnings


def calm(*_):
    pass


def preempt():
    signal.raise_signal(signal.SIGTERM)


def one_signal_after_another(pipe, name, membership, state, place):
    """a hears before the third vote, b just after it, and c while the next round starts."""
    if (state.commits, place) == (2, "commit"):
        if name == "a":
            preempt()
        else:
            failpoints.before("publish" if name == "b" else "connect", preempt)


@pytest.mark.slow_except("copy")
@pytest.mark.parametrize("mode", ["copy", "sharded"])
def test_signals_that_are_spread_out_lose_no_commit(start, url, tmp_path, mode):
    options = {"checkpoint_dir": tmp_path, "on_stop": mode == "copy"}
    a, b, c = (
        start(node, url, n, (1, 3), mode, one_signal_after_another, **options) for n in "abc"
    )
    if mode == "copy":
        assert [b.recv(), c.recv()] == ["on_stop at 4"] * 2
    assert [each.recv()[0].code for each in (a, b, c)] == [143] * 3
    again = start(node, f"{url}-2", "d", (1, 1), mode, calm, checkpoint_dir=tmp_path)
    assert again.recv()[:2] == ({-6}, [(4, 1)])


def die_and_wait(pipe, name, membership, state, place):
    if (state.commits, place) == (2, "step"):
        dist.barrier()
        die() if name == "a" else (membership.changed(), pipe.send("broken"))


def test_a_commit_that_on_stop_cannot_have_is_named(start, url):
    _, b = (start(node, url, n, (2, 2), "copy", die_and_wait, on_stop=True) for n in "ab")
    assert b.recv() == "broken"
    until_status(url, lambda status: len(status.gone) == 1)
    b.signal(signal.SIGTERM)
    outcome, _, warnings = b.recv()
    assert outcome.code == 143
    assert "commit 2, for which on_stop was not called" in warnings[-1]


def spoil_the_fourth_commit(pipe, name, membership, state, place):
    if (state.commits, place) == (3, "commit"):
        state.best = numpy.zeros(2)


@pytest.mark.parametrize("mode", MODES)
def test_the_commit_before_a_refused_one_is_saved_or_a_warning_says_not(start, url, tmp_path, mode):
    options = {"checkpoint_dir": tmp_path}
    for each in [
        start(node, url, n, (2, 2), mode, spoil_the_fourth_commit, **options) for n in "ab"
    ]:
        error, _, warnings = each.recv()
        assert isinstance(error, ConfigError)
    if mode == "no copy":
        assert listed(tmp_path) == []
        assert any("since commit 3" in text and "cannot save" in text for text in warnings)
    else:
        again = start(node, f"{url}-2", "c", (1, 1), mode, calm, **options)
        assert again.recv()[:2] == ({-6}, [(3, 1)])


def two_freeze_and_return(pipe, name, membership, state, place):
    if place == "step" and (membership.round, state.commits) == (1, 5):
        dist.barrier()
        if name in "cd":
            signal.raise_signal(signal.SIGSTOP)
    elif place == "step" and membership.world_size == 2 and state.commits == 3:
        pipe.send("at 3")
        membership.changed()


@pytest.mark.slow
def test_ranks_that_return_with_part_of_a_later_commit_cost_no_progress(start, url, tmp_path):
    options = {"checkpoint_dir": tmp_path, "checkpoint_interval": None}
    start(node, f"{url}-0", "first", (1, 1), "sharded", calm, 1, **options).recv()

    def run(name):
        settings = {"lease_ttl": 3 if name in "cd" else LONG}
        return start(
            node, url, name, (2, 4), "sharded", two_freeze_and_return, 6, settings, **options
        )

    a, b, c, d = map(run, "abcd")
    assert [a.recv(), b.recv()] == ["at 3"] * 2
    for each in c, d:
        each.signal(signal.SIGCONT)
    weights, began, _ = a.recv()
    assert (weights, began[0], began[-2:]) == ({-6}, (1, 4), [(1, 2), (4, 4)])


def one_dies_and_one_is_stuck(pipe, name, membership, state, place):
    """a has its own shard and c's. Only b and c have b's."""
    if (membership.round, state.commits, place) == (1, 2, "step"):
        dist.barrier()
        if name == "c":
            die()
        if name == "b":
            pipe.recv()


@pytest.mark.slow
@pytest.mark.parametrize("comes", [True, False])
def test_a_straggler_with_the_missing_shard_is_waited_for(start, url, comes):
    settings = {"straggler_timeout": 1, "join_timeout": LONG if comes else 4}
    a, b, _ = (
        start(node, url, n, (1, 3), "sharded", one_dies_and_one_is_stuck, 6, settings)
        for n in "abc"
    )
    if comes:
        until_status(url, lambda status: (status.round, status.world_size) == (2, 1))
        b.send()
        # It fills the job, so that b need not wait for the last call.
        start(node, url, "d", (1, 3), "sharded", calm, 6, settings)
        assert b.recv()[0] == {-6}
    outcome, began, warnings = a.recv()
    if comes:
        assert (outcome, began) == ({-6}, [(0, 3), (2, 3)])
    else:
        assert isinstance(outcome, StateLostError)
        assert any("lacks shards of commit 2" in text for text in warnings)


def a_deadly_step(pipe, name, membership, state, place):
    if (state.commits, place) == (3, "step"):
        dist.barrier()
        if membership.rank == membership.world_size - 1:
            die()
        dist.barrier()


@pytest.mark.slow_except("copy")
@pytest.mark.parametrize("mode", MODES)
def test_a_commit_at_which_two_have_died_is_saved_before_the_next_try(start, url, tmp_path, mode):
    nodes = [
        start(node, url, n, (1, 3), mode, a_deadly_step, checkpoint_dir=tmp_path) for n in "abc"
    ]
    assert [each.exit_code() for each in nodes] == [-signal.SIGKILL] * 3
    again = start(node, f"{url}-2", "d", (1, 1), mode, calm, checkpoint_dir=tmp_path)
    assert again.recv()[:2] == ({-6}, [(3, 1)])


def two_die_together(pipe, name, membership, state, place):
    if (membership.round, state.commits, place) == (1, 3, "step"):
        dist.barrier()
        if name != "a":
            die()
        dist.barrier()


@pytest.mark.slow
def test_the_log_names_the_commit_at_which_two_have_died(start, url):
    a, *_ = (start(node, url, n, (1, 3), "copy", two_die_together) for n in "abc")
    assert any("2 nodes have died or hung at commit 3" in text for text in a.recv()[2])


def a_kill_and_an_arrival(pipe, name, membership, state, place):
    if (state.commits, place) == (2, "step") and membership.round == 1:
        dist.barrier()
        die() if name == "b" else dist.barrier()
    if (state.commits, place) == (3, "step") and name == "a":
        pipe.send("wants a newcomer")
        membership.changed()


@pytest.mark.parametrize("mode", MODES)
def test_a_kill_an_arrival_and_a_checkpoint(start, url, tmp_path, mode):
    """`make test-torch-versions` runs this one on the oldest and the newest torch."""

    def run(name, scene=a_kill_and_an_arrival):
        return start(node, url, name, (1, 2), mode, scene, checkpoint_dir=tmp_path)

    a, _ = map(run, "ab")
    assert a.recv() == "wants a newcomer"
    c = run("c", calm)
    assert [a.recv()[0], c.recv()[0]] == [{-6}] * 2
    again = start(node, f"{url}-2", "d", (1, 1), mode, calm, 8, checkpoint_dir=tmp_path)
    assert again.recv()[:2] == ({-8}, [(6, 1)])
