"""`run_elastic` when nodes come and go as planned, and how it ends."""

import asyncio
import io
import logging
import multiprocessing
import signal
import threading
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, TensorDataset

from asyncrdzv import ConfigError, Job, Rendezvous, StaleRoundError
from asyncrdzv.torch import ElasticSampler, ElasticState, run_elastic
from tests.torch.nodes import LONG, die, job, total

SAMPLES, EPOCHS, STEPS = 101, 3, 21


def regression(pipe, url, name, nodes):
    """Of five nodes, a dies in step 4, a newcomer comes in step 9, and b is preempted in 15."""
    torch.manual_seed(0)
    inputs = torch.randn(SAMPLES, 3, dtype=torch.float64)
    data = TensorDataset(inputs, inputs.prod(1, keepdim=True), torch.arange(SAMPLES))
    torch.manual_seed(1 if name == "newcomer" else 0)
    model = torch.nn.Sequential(torch.nn.Linear(3, 8), torch.nn.Tanh(), torch.nn.Linear(8, 1))
    optimizer = torch.optim.Adam(model.double().parameters(), lr=0.05)
    state = ElasticState(
        model=model,
        optimizer=optimizer,
        schedule=torch.optim.lr_scheduler.StepLR(optimizer, 6, 0.5),
        sampler=ElasticSampler(data, 13),
        seen=torch.zeros(EPOCHS, SAMPLES),
        step=0,
    )
    steps = []

    def train(membership, state):
        ddp = DistributedDataParallel(state.model, init_sync=False)
        loader = DataLoader(
            data, batch_sampler=state.sampler, num_workers=1, multiprocessing_context="fork"
        )
        for epoch in range(state.sampler.epoch, EPOCHS):
            state.sampler.set_epoch(epoch)
            for x, y, indices in state.sampler.track(loader):
                loss = torch.nn.functional.mse_loss(ddp(x), y) * state.sampler.weight
                loss.backward()
                state.optimizer.step()
                state.optimizer.zero_grad()
                state.schedule.step()
                if (name, state.step) == ("a", 4):
                    die()
                if state.step == 9 and nodes > 1:
                    pipe.send("wants a newcomer")
                    membership.changed()
                if (name, state.step) == ("b", 15):
                    signal.raise_signal(signal.SIGTERM)
                seen = torch.bincount(indices, minlength=SAMPLES)
                dist.all_reduce(seen)
                state.seen[epoch] += seen
                steps.append((state.step, membership.world_size))
                state.step += 1
                state.commit()
        weights = torch.nn.utils.parameters_to_vector(state.model.parameters())
        return weights.tolist(), state.seen.tolist(), steps

    return run_elastic(job(url, min(4, nodes), nodes, node_id=name), train, state, timeout=LONG)


def test_a_crash_an_arrival_and_a_preemption_change_no_weight(start, url):
    undisturbed = start(regression, f"{url}-alone", "alone", 1)
    _, b, *others = [start(regression, url, name, 5) for name in "abcde"]
    assert {node.recv() for node in [b, *others]} == {"wants a newcomer"}
    newcomer = start(regression, url, "newcomer", 5)
    assert b.next().code == 143
    expected, _, _ = undisturbed.recv()
    for node in [*others, newcomer]:
        weights, seen, steps = node.recv()
        assert weights == pytest.approx(expected, abs=1e-9)
        assert seen == [[1] * SAMPLES] * EPOCHS
        # From the arrival on, each step is taken once: planned changes lose none.
        assert steps[-11:] == [(step, 5 if step <= 15 else 4) for step in range(10, STEPS)]
        assert node is newcomer or steps[0] == (0, 5)


def bring_a_checkpoint(pipe, url, name, commits):
    state = ElasticState(owner=name)
    if name == "b":
        state.tensors = {
            "large": torch.arange(400_000).view(800, 500).t(),
            "bfloat16": torch.full([200_000], 3, dtype=torch.bfloat16),
            "flags": torch.ones(300_000, dtype=torch.bool),
            "small": (torch.tensor(2.5), torch.empty(0)),
            "sparse": torch.eye(3).to_sparse(),
        }
    for _ in range(commits):
        state.commit()

    def train(membership, state):
        file = io.BytesIO()
        torch.save(state.tensors, file)
        return membership.rank, state.owner, state.commits, file.getvalue()

    return run_elastic(job(url, 3, node_id=name), train, state)


def test_all_take_the_highest_commit(start, url):
    nodes = [start(bring_a_checkpoint, url, *node) for node in [("a", 1), ("b", 5), ("c", 0)]]
    results = [node.recv() for node in nodes]
    assert [result[:3] for result in results] == [(0, "b", 5), (1, "b", 5), (2, "b", 5)]
    first, own, last = (torch.load(io.BytesIO(result[3])) for result in results)
    torch.testing.assert_close(first, own)
    torch.testing.assert_close(last, own)


def train_until_told(pipe, url):
    def train(membership, state):
        pipe.send("training")
        pipe.recv()
        state.commit()
        return "trained"

    log = io.StringIO()
    logging.getLogger("asyncrdzv").addHandler(logging.StreamHandler(log))
    return run_elastic(job(url, 1), train, ElasticState()), log.getvalue()


async def a_spare_waits(url):
    async for _ in Job(url, "job").events():
        if (await Job(url, "job").status()).spares:
            return


def test_spares_and_latecomers_do_not_train_again(start, url):
    member = start(train_until_told, url)
    assert member.recv() == "training"
    spare = start(train_until_told, url)
    asyncio.run(a_spare_waits(url))
    member.send()
    assert member.recv() == ("trained", "")
    outcomes = [spare.recv(), start(train_until_told, url).recv()]
    for result, log in outcomes:
        assert result is None
        assert "finished the run" in log


def test_sigterm_ends_a_spare_at_once(start, url):
    member = start(train_until_told, url)
    assert member.recv() == "training"
    spare = start(train_until_told, url)
    asyncio.run(a_spare_waits(url))
    spare.signal(signal.SIGTERM)
    assert spare.next().code == 143
    member.send()
    assert member.recv() == ("trained", "")


def preempt_with_a_handler(pipe, url):
    def train(membership, state):
        signal.raise_signal(signal.SIGTERM)
        state.step += 1
        state.commit()

    state = ElasticState(step=0)
    signal.signal(signal.SIGTERM, lambda number, frame: pipe.send(state.step))
    run_elastic(job(url, 1), train, state)


def test_an_earlier_sigterm_handler_runs_after_the_commit(start, url):
    node = start(preempt_with_a_handler, url)
    assert node.recv() == 1
    assert node.next().code == 143


def terminate_a_fork(membership, state):
    context = multiprocessing.get_context("fork")
    child = context.Process(target=signal.raise_signal, args=[signal.SIGTERM])
    child.start()
    child.join()
    return child.exitcode


def test_a_forked_child_does_not_put_off_sigterm(start, url):
    assert start(run_alone, url, terminate_a_fork).recv() == -signal.SIGTERM


def have_a_bug(pipe, url, least, buggy):
    def train(membership, state):
        while state.commits < 5:
            if state.commits == 2 and buggy:
                torch.ones(2) @ torch.ones(3)
            state.commit()
        return membership.world_size

    return run_elastic(job(url, least, 3), train, ElasticState(), timeout=LONG)


def test_a_bug_is_raised_on_every_rank_that_has_it(start, url):
    for node in [start(have_a_bug, url, 3, True) for _ in range(3)]:
        error = node.next()
        assert type(error) is RuntimeError
        assert "inconsistent tensor size" in str(error)


def test_the_others_go_on_without_a_rank_that_raised(start, url):
    buggy, *others = [start(have_a_bug, url, 2, buggy) for buggy in (True, False, False)]
    assert type(buggy.next()) is RuntimeError
    assert [node.recv() for node in others] == [2, 2]


def skip_a_collective(pipe, url):
    def train(membership, state):
        dist.barrier()
        dist.group.WORLD.set_timeout(timedelta(seconds=0.2))
        if membership.rank == 0:
            total(1)

    run_elastic(job(url, 2), train, ElasticState())


def test_collectives_that_never_match_are_not_retried_for_ever(start, url):
    for node in [start(skip_a_collective, url) for _ in range(2)]:
        error = node.next()
        assert isinstance(error, StaleRoundError)
        assert "failed 3 times at commit 0" in error.__notes__[0]


def commit_alone(pipe, url):
    def train(membership, state):
        if membership.rank == 1:
            pipe.send("hangs")
            pipe.recv()
        threading.Timer(0.3, pipe.send, ["waits"]).start()
        state.commit()

    run_elastic(job(url, 2), train, ElasticState(), timeout=LONG)


def test_ctrl_c_ends_a_commit(start, url):
    nodes = [start(commit_alone, url) for _ in range(2)]
    waiting = {node.recv(): node for node in nodes}["waits"]
    waiting.signal(signal.SIGINT)
    assert isinstance(waiting.next(), KeyboardInterrupt)


def keep_ddp(membership, state):
    state.model = DistributedDataParallel(state.model)


def add_an_optimizer(membership, state):
    state.optimizer = torch.optim.SGD(state.model.parameters())


def shard(membership, state):
    state.weights = distribute_tensor(torch.ones(2), init_device_mesh("cpu", (1,)), [Shard(0)])
    state.commit()


def run_alone(pipe, url, train):
    return run_elastic(job(url, 1), train, ElasticState(model=torch.nn.Linear(1, 1)))


@pytest.mark.parametrize(
    ("train", "message"),
    [(keep_ddp, "lasts one round"), (add_an_optimizer, "before run_elastic"), (shard, "sharded")],
)
def test_state_that_would_fail_at_a_regroup_is_refused_at_once(start, url, train, message):
    error = start(run_alone, url, train).next()
    assert isinstance(error, ConfigError)
    assert message in str(error)


def test_bad_arguments_are_refused_before_joining(url):
    good = {"rendezvous": job(url, 2), "train": print, "state": ElasticState()}
    for bad, message in [
        ({"rendezvous": Rendezvous(url, run_id="job", min_nodes=2)}, "BlockingRendezvous"),
        ({"state": {}}, "an ElasticState"),
        ({"state": ElasticState(file=object())}, "state.file holds"),
        ({"backend": "cpu:glue"}, "no backend 'glue'"),
        ({"timeout": -1}, "timeout must be"),
        ({"linger": "long"}, "linger must be"),
    ]:
        with pytest.raises(ConfigError, match=message):
            run_elastic(**good | bad)
