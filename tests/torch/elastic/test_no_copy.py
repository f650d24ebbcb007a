"""`copy_weights=False`: a fault costs a step, and a loop that breaks the rule gets an error."""

import os
import signal
import threading

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from asyncrdzv import ConfigError, StaleRoundError, StateLostError
from asyncrdzv.torch import ElasticState, run_elastic
from asyncrdzv.torch._checkpoint import format as checkpoint_format
from tests.torch import failpoints
from tests.torch.nodes import LONG, die, job, total
from tests.torch.state.stores import kept, store_of


def make(width=3):
    """Each step takes 1 from every weight."""
    model = nn.Linear(width, 1, bias=False)
    nn.init.zeros_(model.weight)
    return ElasticState(model=model, optimizer=torch.optim.SGD(model.parameters(), 1), step=0)


def step(state, model=None):
    state.optimizer.zero_grad()
    (model or state.model)(torch.ones(state.model.in_features)).backward()
    state.optimizer.step()
    state.step += 1


def test_parameters_and_optimizer_state_are_not_copied_but_all_else_is():
    model = nn.Sequential(nn.Embedding(4, 2, max_norm=0.1), nn.BatchNorm1d(2))
    state = ElasticState(model=model, optimizer=torch.optim.Adam(model.parameters()))
    model(torch.arange(2)).sum().backward()
    state.optimizer.step()
    live, saved = state.state_dict(), kept(store_of(state, copy_weights=False))
    shared = {k for k, v in live["model"].items() if v.data_ptr() == saved["model"][k].data_ptr()}
    assert shared == {"1.weight", "1.bias"}
    first, second = (tree["optimizer"]["state"][1]["exp_avg"] for tree in (live, saved))
    assert first.data_ptr() == second.data_ptr()


def a_collective_before_the_commit(state):
    step(state)
    total(1)


def two_steps(state):
    step(state)
    step(state)


def a_write_before_the_step(state):
    with torch.no_grad():
        state.model.weight[0, 1] = 5
    step(state)


def a_write_through_data(state):
    state.model.weight.data.mul_(0.9)
    step(state)


def one_element_through_data(state):
    state.model.weight.data[0, 7] = 5
    step(state)


def an_optimizer_outside_the_state(state):
    state.model(torch.ones(10_000)).backward()
    torch.optim.SGD(state.model.parameters()).step()


def break_the_rule(pipe, url, mistake, at):
    def train(membership, state):
        while state.step < at:
            step(state)
            state.commit()
        (mistake or step)(state)
        if mistake:
            state.commit()

    run_elastic(job(url, 1), train, make(10_000), copy_weights=False)


@pytest.mark.parametrize(
    ("mistake", "at", "message"),
    [
        (a_collective_before_the_commit, 0, "a collective between"),
        (two_steps, 0, "stepped again"),
        (a_write_before_the_step, 5, "state.model.weight has changed"),
        (a_write_through_data, 5, "state.model.weight has changed"),
        (one_element_through_data, 0, "state.model.weight has changed"),
        (an_optimizer_outside_the_state, 5, "state.model.weight has changed"),
        (None, 0, "had not committed"),
    ],
)
def test_a_loop_that_breaks_the_rule_is_told(start, url, mistake, at, message):
    error = start(break_the_rule, url, mistake, at).next()
    assert isinstance(error, ConfigError)
    assert message in str(error)


def lose_a_peer(pipe, url, name, copy_weights, after_the_step):
    taken = []

    def train(membership, state):
        model = DistributedDataParallel(state.model)  # Its first broadcast breaks no rule.
        while state.step < 6:
            if (name, state.step, after_the_step) == ("c", 3, False):
                die()
            step(state, model)
            taken.append(state.step)
            if (name, state.step, after_the_step) == ("c", 3, True):
                die()
            state.commit()
        return state.model.weight.tolist(), taken

    rendezvous = job(url, 2, 3, node_id=name)
    return run_elastic(rendezvous, train, make(), timeout=LONG, copy_weights=copy_weights)


@pytest.mark.parametrize("after_the_step", [False, True])
@pytest.mark.parametrize("b_copies", [False, True])
def test_a_death_spoils_no_weight_even_beside_a_rank_that_copies(
    start, url, b_copies, after_the_step
):
    a, b, _ = (
        start(lose_a_peer, url, name, name == "b" and b_copies, after_the_step) for name in "abc"
    )
    (weights, taken), (others, _) = a.recv(), b.recv()
    assert weights == others == [pytest.approx([-6] * 3)]
    assert len(taken) <= 7


def fail_after_a_step(pipe, url, name, failing):
    def train(membership, state):
        while state.step < 3:
            step(state)
            if name in failing and (membership.round, state.step) == (1, 2):
                raise StaleRoundError("as if the store had failed")
            state.commit()
        return state.model.weight.tolist()

    return run_elastic(job(url, 2, node_id=name), train, make(), timeout=LONG, copy_weights=False)


def test_a_rank_that_fails_between_its_step_and_its_commit_holds_nothing(start, url):
    nodes = [start(fail_after_a_step, url, name, "a") for name in "ab"]
    assert [node.recv() for node in nodes] == [[[-3] * 3]] * 2
    nodes = [start(fail_after_a_step, f"{url}-all", name, "ab") for name in "ab"]
    assert [type(node.next()) for node in nodes] == [StateLostError] * 2


def with_a_source_that_dies(pipe, url, name, commits):
    state = ElasticState(weights=[nn.Parameter(torch.full([10**5], commits + 0.0)) for _ in "12"])
    for _ in range(commits):
        state.commit()
    if name == "a":
        failpoints.before("broadcast", die, skip=1, when=lambda _, block, __: len(block) > 10**5)

    def train(membership, state):
        return state.commits, torch.cat(state.weights).unique().tolist()

    rendezvous = job(url, 2, node_id=name)
    return run_elastic(rendezvous, train, state, timeout=LONG, copy_weights=False)


def test_a_half_filled_rank_holds_nothing_and_takes_another_source(start, url):
    source, half_filled = (start(with_a_source_that_dies, url, *n) for n in [("a", 9), ("b", 5)])
    assert source.exit_code() == -signal.SIGKILL
    older = start(with_a_source_that_dies, url, "c", 2)
    assert [half_filled.recv(), older.recv()] == [(2, [2])] * 2


def with_a_slow_disk(pipe, url, folder):
    stepping = threading.Event()

    def slowly():
        stepping.wait()
        threading.Event().wait(0.2)  # Time for a step that does not wait to spoil the weights.

    def train(membership, state):
        step(state)
        state.commit()
        stepping.set()
        step(state)
        state.commit()
        dist.barrier()

    failpoints.before("write checkpoint", slowly)
    options = {"checkpoint_dir": folder, "checkpoint_interval": 0, "copy_weights": False}
    run_elastic(job(url, 1), train, make(), **options)


def test_the_next_step_waits_for_a_checkpoint(start, url, tmp_path):
    start(with_a_slow_disk, url, tmp_path).recv()
    trees = [checkpoint_format.read(tmp_path / n)[0].tree() for n in sorted(os.listdir(tmp_path))]
    assert [tree["model"]["weight"].unique().item() for tree in trees] == [-1, -2]


def average_after_a_skipped_step(pipe, url):
    def train(membership, state):
        for factor in 1, torch.inf, 1:
            state.optimizer.zero_grad()
            state.scaler.scale(state.model(torch.ones(3)) * factor).backward()
            state.scaler.step(state.optimizer)
            state.scaler.update()
            state.average.weight.data.lerp_(state.model.weight.data, 0.5)
            state.commit()
        return state.average.weight.unique().item()

    state = make()
    state.scaler, state.average = torch.amp.GradScaler("cpu"), make().model
    return run_elastic(job(url, 1), train, state, copy_weights=False)


def test_a_moving_average_may_follow_a_step_that_the_scaler_skipped(start, url):
    assert start(average_after_a_skipped_step, url).recv() == -1.375
