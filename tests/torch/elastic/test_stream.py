"""`ElasticStream` in an `ElasticState`, against an undisturbed process."""

import itertools
import multiprocessing
import time
from functools import partial

import pytest
import torch
import torch.distributed as dist

from asyncrdzv.torch import ElasticState, ElasticStream, run_elastic
from tests.torch import failpoints
from tests.torch.data.sources import Packed, plain, undisturbed
from tests.torch.nodes import LONG, die, job, total, warnings_logged

#: The world size of each step, and who dies in a step that has too many ranks, by their number.
SIZES = [4] * 8 + [3] * 8 + [5] * 8 + [1] * 8
DYING = {(8, 4): "a", (24, 5): "b", (24, 4): "c", (24, 3): "d", (24, 2): "e"}
BATCH, OPTIONS = 302, {"lanes": 4, "shuffle_buffer": 16}


def global_batch(share):
    dist.all_gather_object(shares := [None] * dist.get_world_size(), share)
    return [sample for each in shares for sample in each]


def through_sizes(pipe, url, name, folder, source, workers, attach):
    multiprocessing.set_start_method("fork", force=True)
    warnings = warnings_logged()

    def train(membership, state):
        if attach:
            state.attach(stream=make(num_replicas=membership.world_size, rank=membership.rank))
        while (step := state.stream.step) < len(SIZES):
            if membership.world_size < SIZES[step]:
                time.sleep(0.02)
            else:
                Packed.made = 0
                share = next(iter(state.stream))
                assert Packed.made < 4 * 700  # It may never have read these lanes before.
                dist.barrier()  # Every rank has the last commit.
                if name == DYING.get((step, membership.world_size)):
                    die()
                state.steps.append("\n".join(global_batch(share)))
                assert total(state.stream.weight) == pytest.approx(membership.world_size)
                assert membership.world_size == SIZES[step]
                if step == 15 and name == "b":
                    pipe.send("grow")
            state.commit()
        return state.steps, warnings

    make = partial(ElasticStream, source, BATCH, collate_fn=list, num_workers=workers, **OPTIONS)
    state = ElasticState(steps=[], **{} if attach else {"stream": make()})
    rendezvous = job(url, 1, 5, last_call=0)
    return run_elastic(rendezvous, train, state, timeout=LONG, checkpoint_dir=folder, linger=0)


@pytest.mark.parametrize(
    ("source", "workers", "attach"),
    [(Packed, 2, False), pytest.param(plain, 0, True, marks=pytest.mark.slow)],
)
def test_each_step_has_the_same_samples_through_kills_and_arrivals(
    start, url, tmp_path, source, workers, attach
):
    settings = tmp_path, source, workers, attach
    nodes = {name: start(through_sizes, url, name, *settings) for name in "abcd"}
    assert nodes["b"].recv() == "grow"
    _, last = (start(through_sizes, url, name, *settings) for name in "ef")
    steps, warnings = last.recv()
    expected = undisturbed(source, BATCH, len(SIZES) + 1, **OPTIONS)
    assert [step.split("\n") for step in steps] == expected[:-1]
    assert not [each for each in warnings if "state.stream" in each]

    share, made = start(from_the_checkpoint, f"{url}/later", tmp_path, source, attach).recv()
    assert share == expected[-1]
    assert made < 4 * 700


def from_the_checkpoint(pipe, url, folder, source, attach):
    def train(membership, state):
        if attach:
            state.attach(**objects)
        return next(iter(state.stream)), Packed.made

    objects = {"stream": ElasticStream(source, BATCH, collate_fn=list, **OPTIONS)}
    state = ElasticState(steps=[], **{} if attach else objects)
    return run_elastic(job(url, 1), train, state, checkpoint_dir=folder, linger=0)


def die_in_the_commit(pipe, url, name):
    def train(membership, state):
        ddp = torch.nn.parallel.DistributedDataParallel(state.model)
        for batch in itertools.islice(state.stream, 6 - state.stream.step):
            state.optimizer.zero_grad()
            (ddp(batch.float()[:, None]).mean() * state.stream.weight).backward()
            state.optimizer.step()
            state.commit()
        return state.model.weight.item(), state.stream.state_dict()["places"]

    if name == "a":
        failpoints.before("gather", die, when=lambda _, sent: "'step': 3" in str(sent))
    model = torch.nn.Linear(1, 1)
    torch.nn.init.zeros_(model.weight)
    stream = ElasticStream(lambda lane, *_: range(lane, 99, 3), 3, lanes=3)
    state = ElasticState(
        model=model, optimizer=torch.optim.SGD(model.parameters(), 1), stream=stream
    )
    return run_elastic(job(url, 1, 2), train, state, timeout=LONG, copy_weights=False, linger=0)


def test_a_death_while_places_are_sent_loses_no_weights_that_have_no_copy(start, url):
    _, survivor = (start(die_in_the_commit, url, name) for name in "ab")
    weight, places = survivor.recv()
    assert weight == pytest.approx(-sum(range(18)) / 3)
    assert [row[3] for row in places] == [6, 6, 6]


def replay_slowly(pipe, url):
    warnings = warnings_logged()

    def source(lane, lanes, epoch):
        if lane == 1:
            time.sleep(2.5)
        return plain(lane, lanes, epoch)

    def train(membership, state):
        state.commit()  # Until a round's first commit, no rank counts as hung anyway.
        return global_batch(next(iter(state.stream))), membership.round, warnings

    stream = ElasticStream(source, 2, lanes=2, collate_fn=list)
    stream.step = 3
    state = ElasticState(stream=stream)
    return run_elastic(job(url, 1, 2), train, state, timeout=LONG, hang_timeout=0.5, linger=0)


def test_a_replay_is_no_hang(start, url):
    for node in [start(replay_slowly, url) for _ in range(2)]:
        batch, round, warnings = node.recv()
        assert (batch, round) == (["0/0/3", "1/0/3"], 1), warnings
