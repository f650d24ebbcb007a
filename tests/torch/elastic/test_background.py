"""Replicas that travel beside training, and the commits that are passed over meanwhile."""

import asyncio
import os
import signal
import sys
import threading
from concurrent import futures

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import init_device_mesh

from asyncrdzv import Job
from asyncrdzv._runtime import handle_of
from asyncrdzv._training import commit as plans
from asyncrdzv.torch import ElasticState, run_elastic
from asyncrdzv.torch._c10d.collectives import Collectives
from asyncrdzv.torch._snapshot.background import BackgroundGroup, BackgroundPeers
from asyncrdzv.torch._snapshot.shards import ShardStore
from tests.torch import failpoints
from tests.torch.elastic.realistic import Training, assert_same
from tests.torch.elastic.test_property import fail
from tests.torch.nodes import LONG, die, job, warnings_logged


class Link:
    """In a node: all shards count as large, and arrive only if training waits, or when told."""

    def __init__(self):
        plans.LARGE_SHARDS = 1
        self._open, self._jobs = threading.Event(), []
        submit, wait_for = BackgroundGroup.submit, Collectives.wait_for

        def held_back(group, work):
            gate = self._open = threading.Event()
            self._jobs = [submit(group, lambda peers: gate.wait() and work(peers))]
            return self._jobs[0]

        def waited_for(group, done):
            if done in self._jobs:
                self._open.set()
            return wait_for(group, done)

        BackgroundGroup.submit, Collectives.wait_for = held_back, waited_for
        failpoints.after("connect in the background", lambda group: group._connected.result())
        failpoints.before("close the background", lambda: self._open.set())

    def catch_up(self):
        self._open.set()
        futures.wait(self._jobs)


def node(pipe, url, name, script, **options):
    """After the commit of a step in the first round, it does what `script` has for that step."""
    link, training, began = Link(), Training(0, sharded="fsdp", workers=0), []
    commit = ElasticState.commit
    acts = {
        "arrive": link.catch_up,
        "a dies": lambda: name == "a" and die(),
        "b dies": lambda: name == "b" and die(),
        "a is preempted": lambda: name == "a" and signal.raise_signal(signal.SIGTERM),
        "a's barrier fails": lambda: (
            name == "a"
            and failpoints.after("agree in the background", lambda *_: began[1:] or fail())
        ),
    }

    def commit_and_act(state):
        commit(state)
        for act in script.pop(state.step, ()) if len(began) == 1 else ():
            dist.barrier()
            acts[act]()

    def train(membership, state):
        began.append(state.step)
        return training.train(membership, state)

    ElasticState.commit = commit_and_act
    rendezvous = job(url, 1, 3, node_id=name, host=name)
    return run_elastic(rendezvous, train, training.state, timeout=LONG, **options), began


# Commit 1 is waited for, and commit 2 goes in the background. Every third step has two commits.
@pytest.mark.slow_except("script1-2-8")
@pytest.mark.parametrize(
    ("script", "resumes_at", "commits_lost"),
    [
        pytest.param({5: ["a dies"]}, 1, 5, marks=pytest.mark.slow),
        ({4: ["arrive"], 8: ["a dies"]}, 2, 8),
        pytest.param({4: ["arrive"], 7: ["arrive", "a dies"]}, 5, 3, marks=pytest.mark.slow),
        pytest.param({5: ["a's barrier fails", "arrive", "b dies"]}, 2, 4, marks=pytest.mark.slow),
        ({5: ["a is preempted"]}, 6, 0),
    ],
)
def test_all_of_the_state_goes_back_to_the_last_commit_that_has_arrived(
    start, url, undisturbed, script, resumes_at, commits_lost
):
    *_, last = (start(node, url, name, script) for name in "abc")
    outcome, began = last.recv()
    assert_same(outcome, undisturbed)
    assert began == [0, resumes_at]
    assert asyncio.run(Job(url, "job").history()).rounds[0].commits_lost == commits_lost


def sharded_ones(membership, *, frozen=0):
    model = nn.ParameterList([torch.ones(6), nn.Parameter(torch.ones(2, frozen + 1), False)])
    holder = nn.Sequential(model)
    return fully_shard(holder, mesh=init_device_mesh("cpu", (membership.world_size,)))[0]


def count(pipe, url, folder, *, overshoots):
    """Two runs with one state. The weights count the steps, as `state.step` does."""
    Link()
    warnings, began = warnings_logged(), []

    def train(membership, state):
        state.attach(model=(model := sharded_ones(membership)))
        began.append((state.step, model[0].to_local()[0].item()))
        for step in range(4 * (len(began) == 1) + overshoots * (len(began) == 1)):
            with torch.no_grad():
                model[0].add_(1)
            state.step += 1
            if step < 4:
                state.commit()
        dist.destroy_process_group()

    state = ElasticState(step=1)
    run_elastic(job(url, 2), train, state, checkpoint_dir=folder, linger=0)
    run_elastic(job(f"{url}-2", 2), train, state)
    return began[1], [text for text in warnings if "passed over" in text]


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("overshoots", [False, True])
def test_the_last_commit_is_kept_unless_the_weights_have_moved_on(start, url, tmp_path, overshoots):
    nodes = [start(count, url, tmp_path / "saved", overshoots=overshoots) for _ in "ab"]
    kept = 3 if overshoots else 5
    for began, warnings in (each.recv() for each in nodes):
        assert began == (kept, kept)
        assert len(warnings) == overshoots
    dcp_to_torch_save(max((tmp_path / "saved").glob("commit-*")), tmp_path / "all.pt")
    saved = torch.load(tmp_path / "all.pt")
    assert (saved["step"], saved["model"]["0"].tolist()) == (kept, [kept] * 6)


def with_a_frozen_base(pipe, url, name):
    """Returns the bytes that each commit has sent, and the weights after the other has died."""
    link, sent = Link(), [0]

    def note(_, outgoing, incoming):
        sent[-1] += sum(len(wire) for _, wire in outgoing)

    failpoints.after("exchange", note)
    BackgroundPeers.exchange = lambda *args, real=BackgroundPeers.exchange: (
        note(*args) or real(*args)
    )

    def train(membership, state):
        state.attach(model=(model := sharded_ones(membership, frozen=2**15)))
        while state.commits < 6:
            model[0].to_local().data.add_(1)
            if state.commits >= 4:  # It turns out to be a teacher.
                model[1].to_local().data.add_(1)
            state.commit()
            link.catch_up()
            sent.append(0)
        if membership.round == 1:
            dist.barrier()
            die() if name == "a" else dist.barrier()
        return sent[:6], [each.full_tensor().unique().tolist() for each in model]

    return run_elastic(job(url, 1, 2, node_id=name), train, ElasticState(), timeout=LONG)


def test_a_frozen_shard_is_sent_once_and_again_when_it_changes(start, url):
    _, survivor = (start(with_a_frozen_base, url, name) for name in "ab")
    sent, weights = survivor.recv()
    assert [each > 2**17 for each in sent] == [True, False, False, False, True, True]
    assert weights == [[7], [3]]


def with_two_frozen_layers(pipe, url, *, is_late=False):
    """The newcomer builds the second otherwise. Returns the bytes that `attach` has brought."""
    received = []

    def note(_, outgoing, incoming):
        received.extend(len(wire) for _, wire in incoming)

    def train(membership, state):
        model = nn.Sequential(*(nn.Linear(1024, rows, bias=False) for rows in (512, 256, 128)))
        for layer, value in zip(model, (1, 2 + is_late, 4), strict=True):
            nn.init.constant_(layer.weight, value)
        model[:2].requires_grad_(False)
        mesh = init_device_mesh("cpu", (membership.world_size,))
        state.attach(model=fully_shard(model, mesh=mesh))
        while membership.world_size == 1:
            state.commit()
            if state.commits == 1:
                pipe.send(None)
        values = [each.full_tensor().unique().tolist() for each in model.parameters()]
        return [size for size in received if size >= 2**18], values

    failpoints.after("exchange", note)
    ShardStore.replicate = lambda *_: None  # A replica is of all shards.
    return run_elastic(job(url, 1, 2, last_call=0), train, ElasticState(), timeout=LONG)


def test_a_newcomer_is_not_sent_the_frozen_shards_that_it_has_built_alike(start, url):
    start(with_two_frozen_layers, url).recv()
    received, values = start(with_two_frozen_layers, url, is_late=True).recv()
    assert (received, values) == ([2**19, 2**18], [[1], [2], [4]])


def with_a_tied_teacher(pipe, url):
    """Returns the values of each shard that the last commit has, here and in the replica."""

    def train(membership, state):
        model = nn.Sequential(*(nn.Linear(256, 256, bias=False) for _ in range(3)))
        model.requires_grad_(False)[2].weight = model[1].weight
        state.attach(model=fully_shard(model, mesh=init_device_mesh("cpu", (2,))))
        single, tied = (each.detach().to_local().data for each in model.parameters())
        kept = []
        for step in range(7):
            single.fill_(step * (step > 3))
            tied.fill_(-step * (step > 2))
            state.commit()
            (shards,) = handle_of(state).shard_sets.values()
            parts = shards.held.values()
            kept.append([[p.shard(key).unique().tolist() for key in p.index] for p in parts])
        return kept

    return run_elastic(job(url, 2), train, ElasticState())


def test_tied_shards_that_were_frozen_do_not_give_their_one_block_to_two_others(start, url):
    steps = [(step * (step > 3), -step * (step > 2)) for step in range(7)]
    for each in [start(with_a_tied_teacher, url) for _ in "ab"]:
        assert each.recv() == [[[[single], [tied], [tied]]] * 2 for single, tied in steps]


def priorities(pipe, url):
    """Returns how much nicer training and the background have become."""
    before, seen = os.nice(0), []
    link = Link()
    failpoints.before("agree in the background", lambda: seen.append(os.nice(0)))

    def train(membership, state):
        state.attach(model=sharded_ones(membership))
        for _ in range(2):
            state.commit()
            link.catch_up()
        return os.nice(0) - before, seen[0] > min(before, 18)

    return run_elastic(job(url, 2), train, ElasticState())


@pytest.mark.skipif(sys.platform != "linux", reason="other systems have one priority a process")
def test_only_the_background_gives_way(start, url):
    for each in [start(priorities, url) for _ in "ab"]:
        assert each.recv() == (0, True)


def on_two_hosts(pipe, url, name):
    """HSDP, with the first letter of its name as its host."""
    Link()

    def train(membership, state):
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("copy", "cut"))
        torch.manual_seed(0)
        state.attach(model=fully_shard(nn.Linear(4, 4), mesh=mesh))
        sent = []
        failpoints.after("exchange", lambda _, outgoing, incoming: sent.extend(outgoing))
        failpoints.before("connect in the background", lambda: sent.append("connections"))
        for _ in range(3):
            state.commit()
        return sent

    return run_elastic(job(url, 4, node_id=name, host=name[0]), train, ElasticState())


def test_hsdp_sends_no_shard_that_another_host_has(start, url):
    for each in [start(on_two_hosts, url, name) for name in ("a0", "a1", "b0", "b1")]:
        assert each.recv() == []
