"""Ranks whose states differ are repaired or warned of, and so are other silent mistakes."""

import asyncio
import os
import random
import signal
import threading

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

from asyncrdzv import Job, StaleRoundError, StateMismatchError
from asyncrdzv.torch import ElasticSampler, ElasticState, run_elastic
from asyncrdzv.torch._checkpoint import format as checkpoint_format
from asyncrdzv.torch._tensors.tree import local_of
from tests.cli.command import run
from tests.torch import failpoints
from tests.torch.elastic.realistic import whole
from tests.torch.nodes import LONG, job, warnings_logged
from tests.torch.state.test_checkpoint_folder import listed

#: So wide that a commit's fingerprint covers only a third of the weights.
WIDE = 700_000


def build(width, mesh=None):
    model = nn.Sequential(nn.Linear(1, width, bias=False))
    nn.init.zeros_(model[0].weight)
    model.register_buffer("own", torch.zeros(1))
    if mesh:
        fully_shard(model, mesh=init_device_mesh("cpu", mesh, mesh_dim_names=("copy", "cut")))
    return {"model": model, "optimizer": torch.optim.SGD(model.parameters(), 1)}


def flip(state):
    local_of(state.model[0].weight).view(torch.int32)[-1, 0] ^= 1


def node(pipe, url, name, size, scene, *, width=4, hsdp=0, steps=6, values=None, **options):
    """Each step takes 1 from every weight, whatever that is. `scene` comes before each commit."""
    warnings = warnings_logged()

    def train(membership, state):
        if hsdp:
            state.attach(**build(width, (membership.world_size // hsdp, hsdp)))
        while state.commits < steps:
            state.model[0].weight.grad = torch.ones_like(state.model[0].weight)
            state.optimizer.step()
            state.model.own += membership.rank  # Buffers may differ.
            scene(pipe, name, membership, state)
            state.commit()
        return set(whole(state.model.parameters())), membership.round

    state = ElasticState(**{} if hsdp else build(width), **values or {})
    rendezvous = job(url, min(size, 2), size, node_id=name, host=f"host-{name}")
    try:
        outcome = run_elastic(rendezvous, train, state, timeout=LONG, linger=0, **options)
    except (Exception, SystemExit) as error:
        outcome = error
    return outcome, warnings


def a_flips(pipe, name, membership, state):
    if (name, membership.round, state.commits) == ("a", 1, 1):
        flip(state)


def saved_weights(folder):
    packed, _ = checkpoint_format.read(max(folder.iterdir()))
    return packed.tree()["model"]["0.weight"].unique().tolist()


@pytest.mark.parametrize(
    "options",
    [{}, {"copy_weights": False}, {"width": WIDE}, {"hsdp": 1}],
    ids=["copy", "no copy", "wide", "hsdp"],
)
def test_a_flipped_bit_on_rank_0_is_named_and_repaired(start, url, options):
    for each in [start(node, url, name, 3, a_flips, **options) for name in "abc"]:
        outcome, (warning,) = each.recv()
        assert outcome == ({-6}, 2)
        assert "'a') on host-a has diverged: state.model.0.weight differs" in warning
    (ending,) = asyncio.run(Job(url, "job").history()).rounds[0].endings
    assert (ending.reason, ending.host) == ("diverged", "host-a")
    assert "state.model.0.weight" in ending.detail


def a_flips_and_all_wait(pipe, name, membership, state):
    a_flips(pipe, name, membership, state)
    if (membership.round, state.commits) == (2, 3):
        pipe.send("repaired")
        pipe.recv()


def test_status_names_the_host_and_the_value(start, url, monkeypatch):
    for each in [start(node, url, name, 3, a_flips_and_all_wait) for name in "abc"]:
        assert each.recv() == "repaired"
    monkeypatch.setenv("ASYNCRDZV_URL", url)
    assert asyncio.run(Job(url, "job").status()).diverged.host == "host-a"
    shown = " ".join(asyncio.run(run("status", "job")).rows)
    assert "'a' on host-a diverged: state.model.0.weight" in shown


def flip_unseen_and_then(event):
    """The fingerprint of commit 3 does not cover the last weight, and that of commit 5 would."""

    def scene(pipe, name, membership, state):
        if (name, membership.round, state.commits) == ("a", 1, 2):
            flip(state)
        if (membership.round, state.commits) == (1, 3 if event == "regroup" else 2):
            if event == "regroup":
                dist.barrier()
                raise StaleRoundError("as if a collective had failed")
            if event == "stop":
                signal.raise_signal(signal.SIGTERM)

    return scene


def unseen(pipe, url, name, event, folder):
    steps = 6 if event == "stop" else 3 + (event == "regroup")
    options = {"width": WIDE, "steps": steps, "checkpoint_dir": folder}
    return node(pipe, url, name, 3, flip_unseen_and_then(event), **options)


@pytest.mark.parametrize("event", ["regroup", "stop", "end"])
def test_all_is_compared_at_a_regroup_before_a_checkpoint_and_at_the_end(
    start, url, tmp_path, event
):
    for each in [start(unseen, url, name, event, tmp_path) for name in "abc"]:
        outcome, warnings = each.recv()
        assert (
            "has diverged: state.model.0.weight differs from the majority's at commit 3"
            in warnings[0]
        )
    assert saved_weights(tmp_path) == [-3 if event == "end" else -4]
    assert outcome.code == 143 if event == "stop" else len(outcome[0]) == 1


def b_flips_twice(pipe, name, membership, state):
    if name == "b" and state.commits in (1, 3):
        flip(state)


def test_a_rank_that_diverges_again_leaves(start, url):
    a, b, c = (start(node, url, name, 3, b_flips_twice) for name in "abc")
    error, _ = b.recv()
    assert isinstance(error, StateMismatchError)
    assert "second time, so it leaves: state.model.0.weight" in str(error)
    assert a.recv()[0][0] == c.recv()[0][0] == {-6}


def local_sgd(pipe, name, membership, state):
    weight = state.model[0].weight.data
    weight += membership.rank - 1
    if state.commits % 2:
        dist.all_reduce(weight)
        weight /= membership.world_size
    if state.commits == 3:  # Two of the three happen to be equal.
        weight += name == "a"


@pytest.mark.parametrize(
    ("size", "scene", "options"),
    [(3, local_sgd, {}), (2, a_flips, {}), (2, a_flips, {"hsdp": 1})],
    ids=["local SGD", "two ranks", "two replicas"],
)
def test_without_a_majority_training_goes_on_with_one_warning(start, url, size, scene, options):
    for each in [start(node, url, name, size, scene, **options) for name in "abc"[:size]]:
        (_, rounds), (warning,) = each.recv()
        assert rounds == 1
        assert warning.startswith("state.model.0.weight differs between the ranks")
        assert "local SGD" in warning


def rank_0_keeps_values(pipe, name, membership, state):
    if name == "a":
        state.average.weight.data += 1
        state.best = 1.5 if state.commits > 2 else state.best


def with_an_average(pipe, url, name, **options):
    torch.manual_seed(0)
    values = {"average": nn.Linear(1, 1), "best": 1e9}
    return node(pipe, url, name, 3, rank_0_keeps_values, values=values, **options)


@pytest.mark.parametrize("check", [True, False])
def test_other_values_get_a_warning_each_whatever_the_majority(start, url, check):
    for each in [start(with_an_average, url, name, check_replicas=check) for name in "abc"]:
        outcome, warnings = each.recv()
        assert outcome == ({-6}, 1)
        named = [text.partition(" differs")[0] for text in warnings]
        assert named == ["state.average.weight", "state.best"] * check
        assert all("on rank 0 (host-a)" in text for text in warnings)


def damage_once(pipe, url, name, when):
    """b's next large message of shards arrives with a flipped bit."""

    def scene(pipe, name, membership, state):
        if (name, membership.round, state.commits) == ("b", 1, 2):
            failpoints.after("exchange", damage, when=lambda *_: not done and membership_is[when]())
        if (membership.round, state.commits, when) == (1, 3, "reshard"):
            dist.barrier()
            if name == "c":
                os.kill(os.getpid(), signal.SIGKILL)
            dist.barrier()

    def damage(group, outgoing, incoming):
        for _, wire in incoming:
            if len(wire) > 2**18 and not done:
                done.append(wire[:1].add_(1))

    def train(membership, state):
        model = fully_shard(
            nn.Linear(1, WIDE), mesh=init_device_mesh("cpu", (membership.world_size,))
        )
        for each in model.parameters():
            nn.init.zeros_(each)
        state.attach(model=model)
        while state.commits < 5:
            local_of(model.weight).add_(1)
            scene(pipe, name, membership, state)
            state.commit()
        return set(whole([model.weight]))

    done, warnings = [], warnings_logged()
    membership_is = {"replica": lambda: True, "reshard": lambda: dist.get_world_size() == 2}
    return run_elastic(job(url, 2, 3, node_id=name), train, ElasticState(), timeout=LONG), warnings


@pytest.mark.parametrize(
    ("when", "named"), [("replica", "a replica of"), ("reshard", "state.model.")]
)
def test_a_shard_that_arrives_damaged_is_sent_again(start, url, when, named):
    _, b, _ = (start(damage_once, url, name, when) for name in "abc")
    weights, warnings = b.recv()
    assert weights == {5}
    assert any(text.startswith(named) and "was damaged on its way" in text for text in warnings)


def weights_overflow(pipe, name, membership, state):
    for thread in threading.enumerate():
        if thread.name == "asyncrdzv-checkpoint":
            thread.join()
    if state.commits == 2:
        local_of(state.model[0].weight)[0] = torch.inf


@pytest.mark.parametrize("hsdp", [0, 1], ids=["whole", "sharded"])
def test_the_last_finite_checkpoint_is_kept(start, url, tmp_path, hsdp):
    options = {"checkpoint_dir": tmp_path, "checkpoint_interval": 0, "hsdp": hsdp}
    _, (warning,) = start(node, url, "a", 1, weights_overflow, **options).recv()
    assert warning.startswith("state.model.0.weight is no longer finite at commit 3")
    assert listed(tmp_path) == ["2", "5", "6"]


def draw_batches(pipe, url, how):
    def train(membership, state):
        if how == "by rank" and not state.commits:
            torch.manual_seed(1337 + membership.rank)
        for _ in range(4):
            random.random() if how == "python" else torch.randint(9, (4,))
            state.commit()

    torch.manual_seed(1337)
    random.seed(1337)
    warnings, sampler = warnings_logged(), how == "sampler" and ElasticSampler(range(9), 3)
    run_elastic(job(url, 2), train, ElasticState(sampler=sampler))
    return len([text for text in warnings if "same random numbers" in text])


@pytest.mark.parametrize(
    ("how", "warnings"), [("torch", 1), ("python", 1), ("by rank", 0), ("sampler", 0)]
)
def test_ranks_that_draw_the_same_batches_are_warned(start, url, how, warnings):
    assert [each.recv() for each in [start(draw_batches, url, how) for _ in "ab"]] == [warnings] * 2


class Resumable(DataLoader):
    place = 0

    def state_dict(self):
        return {"place": self.place}

    def load_state_dict(self, saved):
        self.pending = saved


def with_a_loader_and_a_layer(pipe, url, name, attached):
    def train(membership, state):
        if attached:
            state.attach(**objects)
        for _ in range(2):
            objects["loader"].place += membership.rank + 1
            state.commit()

    if name == "b" and attached:
        torch.__version__ = "2.99.0"
    layer = nn.GELU() if name == "b" and not attached else nn.ReLU()
    warnings, objects = warnings_logged(), {"loader": Resumable([0]), "model": nn.Sequential(layer)}
    run_elastic(job(url, 2, node_id=name), train, ElasticState(**{} if attached else objects))
    return warnings


@pytest.mark.parametrize("attached", [False, True])
def test_a_loader_in_the_state_and_a_rank_with_other_code_are_named(start, url, attached):
    for each in [start(with_a_loader_and_a_layer, url, name, attached) for name in "ab"]:
        first, second = sorted(each.recv())
        assert first.startswith("state.loader is a loader")
        assert second.startswith(
            "torch is 2.99.0" if attached else "state.model.0 is GELU on rank 1"
        )


class Lossy:
    """Its average comes back in half precision."""

    def __init__(self):
        self.average = torch.zeros(2)

    def state_dict(self):
        return {"average": self.average}

    def load_state_dict(self, saved):
        self.average = saved["average"].half().float()


def with_a_lossy_object(pipe, url, attached, folder):
    def train(membership, state):
        if attached:
            state.attach(meter=Lossy())
        state.meter.average += 0.1
        state.commit()
        if not folder:
            raise StaleRoundError("as if a collective had failed")

    state = ElasticState(**{} if attached else {"meter": Lossy()})
    run_elastic(job(url, 1), train, state, checkpoint_dir=folder, linger=0)


@pytest.mark.parametrize("attached", [False, True])
@pytest.mark.parametrize("source", ["rollback", "checkpoint"])
def test_a_load_that_loses_something_is_an_error(start, url, tmp_path, attached, source):
    folder = tmp_path if source == "checkpoint" else None
    if folder:
        start(with_a_lossy_object, f"{url}-0", attached, folder).recv()
    error = start(with_a_lossy_object, url, attached, folder).next()
    assert isinstance(error, StateMismatchError)
    assert "the value of state.meter.average;" in str(error)


def with_a_fused_step(pipe, url, name, fault):
    def train(membership, state):
        ddp = DistributedDataParallel(model, init_sync=False)
        while state.commits < 4:
            state.optimizer.zero_grad()
            state.scaler.scale(ddp(torch.ones(3)).square().mean()).backward()
            if fault and (membership.round, state.commits, name) == (1, 2, "b"):
                raise StaleRoundError("as if a collective had failed")
            state.scaler.step(state.optimizer)
            state.scaler.update()
            state.commit()
        return whole(model.parameters())

    torch.manual_seed(0)
    model = nn.Linear(3, 3)
    optimizer = torch.optim.AdamW(model.parameters(), 0.1, fused=True)
    state = ElasticState(model=model, optimizer=optimizer, scaler=torch.amp.GradScaler("cpu", 1024))
    return run_elastic(job(url, 2, node_id=name), train, state, copy_weights=False)


def test_a_fused_step_that_was_cut_short_leaves_no_scale_behind(start, url):
    nodes = [start(with_a_fused_step, f"{url}-{f}", n, f) for f in (False, True) for n in "ab"]
    assert len({tuple(each.recv()) for each in nodes}) == 1


def with_a_temperature(pipe, url, kept):
    def train(membership, state):
        state.commit()

    warnings, objects, temperature = warnings_logged(), build(4), nn.Parameter(torch.ones(3))
    objects["optimizer"].add_param_group({"params": [temperature]})
    run_elastic(job(url, 1), train, ElasticState(**objects, more=[temperature] * kept), linger=0)
    return warnings


def test_a_parameter_that_is_stepped_and_not_kept_is_named(start, url):
    assert start(with_a_temperature, url, True).recv() == []
    (warning,) = start(with_a_temperature, url, False).recv()
    assert warning.startswith("state.optimizer steps a parameter of shape [3] that is not in")
