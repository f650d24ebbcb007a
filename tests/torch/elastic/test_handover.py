"""What the ranks hold, compare and send at the start of a round."""

import functools
import random
import threading
import time

import numpy
import pytest
import torch

from asyncrdzv import ConfigError, StaleRoundError
from asyncrdzv._rendezvous import progress
from asyncrdzv.torch import ElasticState, run_elastic
from asyncrdzv.torch._snapshot import pool
from tests.torch import failpoints
from tests.torch.nodes import LONG, die, job, warnings_logged


def until_there_are(count, membership, state):
    while state.most < count:
        state.most = max(state.most, membership.world_size)
        time.sleep(0.01)
        state.commit()


class Forgetful:
    def __init__(self):
        self.total = 0

    def state_dict(self):
        return {"total": self.total}

    def load_state_dict(self, saved):
        pass


def with_a_forgetful_object(pipe, url):
    def train(membership, state):
        assert membership.world_size == 1
        state.meter.total = 5
        state.commit()
        if not warnings:
            pipe.send("training")
            membership.changed()
            state.commit()
        return warnings

    warnings = warnings_logged()
    return run_elastic(job(url, 1, 2, last_call=0), train, ElasticState(meter=Forgetful()))


def test_a_rank_whose_state_differs_after_the_transfer_does_not_train(start, url):
    first = start(with_a_forgetful_object, url)
    assert first.recv() == "training"
    error = start(with_a_forgetful_object, url).next()
    assert isinstance(error, ConfigError)
    assert "state.meter differs from that of rank 0" in str(error)
    assert "has diverged" in first.recv()[0]


def draw():
    return torch.rand(()).item(), random.random(), numpy.random.random()


def seed(number):
    torch.manual_seed(number)
    random.seed(number)
    numpy.random.seed(number)


def with_one_seed(pipe, url, name):
    draws = []

    def train(membership, state):
        if name == "a" and not state.commits:
            pipe.send("training")
        until_there_are(3, membership, state)
        draws.append(draw())
        torch.distributed.barrier()
        if len(draws) == 1:
            raise StaleRoundError("as if a collective had failed")
        return draws

    seed(0)
    return run_elastic(job(url, 1, 3, node_id=name, last_call=0), train, ElasticState(most=0))


def test_random_numbers_roll_back_and_each_newcomer_gets_its_own(start, url):
    first = start(with_one_seed, url, "a")
    assert first.recv() == "training"
    nodes = [first, start(with_one_seed, url, "b"), start(with_one_seed, url, "c")]
    draws = [node.recv() for node in nodes]
    seed(0)
    assert draws[0][0] == draw()
    assert all(before == after for before, after in draws)
    assert len({number for before, _ in draws for number in before}) == 9


def count_what_arrives(pipe, url, name):
    arrived = []
    failpoints.before("broadcast", int, when=lambda g, b, s: arrived.append(len(b) * (g.rank != s)))
    failpoints.before("exchange", int, when=lambda g, _, to: arrived.extend(len(b) for _, b in to))

    def train(membership, state):
        if membership.round == 1:
            arrived.clear()
            state.own.fill_(membership.rank)
            state.commit()
            torch.distributed.barrier()
            if name == "c":
                die()
            state.shared.zero_()
            state.commit()
        return sum(arrived), state.own.unique().tolist(), state.shared.sum().item()

    state = ElasticState(shared=torch.ones(1_000_000), own=torch.zeros(10_000))
    return run_elastic(job(url, 3, node_id=name), train, state, timeout=LONG)


def test_survivors_get_only_what_differs_while_a_newcomer_gets_all(start, url):
    a, b, c = (start(count_what_arrives, url, name) for name in "abc")
    c.exit_code()
    outcomes = [node.recv() for node in (a, b, start(count_what_arrives, url, "d"))]
    assert [outcome[1:] for outcome in outcomes] == [([0], 1_000_000)] * 3
    assert [outcome[0] // 10_000 for outcome in outcomes] == [0, 4, 404]


def note_fresh_memory(pipe, url, copy_weights):
    def train(membership, state):
        if not state.commits:
            model(torch.ones(200)).sum().backward()
            state.optimizer.step()
            state.commit()
        until_there_are(2, membership, state)
        return [size for size in fresh if size > 1000], model.weight.sum().item()

    def new_block(size, real=pool._allocate):
        if threading.current_thread() is threading.main_thread():
            fresh.append(size)
        return real(size)

    async def write_and_tell(*args, real=progress.JobProgress._write):
        await real(*args)
        tell()

    tell = functools.cache(lambda: model.weight.grad is None or pipe.send("training"))
    progress.JobProgress._write = write_and_tell
    fresh, pool._allocate, model = [], new_block, torch.nn.Linear(200, 200)
    state = ElasticState(model=model, optimizer=torch.optim.Adam(model.parameters()), most=0)
    progress._ANSWER_SECONDS = LONG
    failpoints.before("connect", fresh.clear)
    return run_elastic(job(url, 1, 2, last_call=0), train, state, copy_weights=copy_weights)


@pytest.mark.parametrize("copy_weights", [True, False])
def test_a_newcomer_has_its_memory_ready_before_it_joins(start, url, copy_weights):
    first = start(note_fresh_memory, url, copy_weights)
    assert first.recv() == "training"
    assert start(note_fresh_memory, url, copy_weights).recv() == ([], first.recv()[1])


def differ_in_one_value(pipe, url, value):
    def train(membership, state):
        if membership.round == 1:
            state.values[value][-1] = membership.rank + 5
            state.commit()
            torch.distributed.barrier()
            raise StaleRoundError("as if a collective had failed")
        return int(state.values[value][-1])

    state = ElasticState(values={"large": torch.zeros(10**5), "small": torch.zeros(2), "list": [0]})
    return run_elastic(job(url, 2), train, state, timeout=LONG)


@pytest.mark.parametrize("value", ["large", "small", "list"])
def test_survivors_at_one_commit_end_up_alike_whatever_differs(start, url, value):
    assert [node.recv() for node in [start(differ_in_one_value, url, value) for _ in "ab"]] == [
        5,
        5,
    ]
