"""`state.attach`, and state that is sharded over the ranks."""

import logging
import os
import random
import signal
import time

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.tensor import DTensor, Partial, init_device_mesh

from asyncrdzv import ConfigError, StaleRoundError, StateLostError
from asyncrdzv._training.shards import replica_ranks
from asyncrdzv.torch import ElasticState, run_elastic
from tests.torch import failpoints
from tests.torch.elastic.realistic import STEPS, Training, assert_same
from tests.torch.elastic.test_property import last_word
from tests.torch.nodes import LONG, die, job, until_status, warnings_logged


def node(pipe, url, name, first, at=None, awaited=None, sharded="fsdp", sizes=(1, 6), **options):
    """The first letter of its name is its host. `at` is a step, and what to do just after it."""
    training, warnings = Training(0, sharded=sharded, workers=0), warnings_logged()
    training.awaited = {0: first} | (awaited or {})
    training.on_waiting = lambda missing: training.state.step and pipe.send("waiting")
    commit = ElasticState.commit

    def commit_and_act(state):
        commit(state)
        if at and state.step == at[0]:
            at[1]()

    ElasticState.commit = commit_and_act
    last_call = options.pop("last_call", 0)
    rendezvous = job(url, *sizes, node_id=name, host=name[0], last_call=last_call, lease_ttl=15)
    outcome = run_elastic(rendezvous, training.train, training.state, timeout=LONG, **options)
    return outcome | {"warnings": [text for text in warnings if "shard" in text]}


def preempt():
    signal.raise_signal(signal.SIGTERM)


def die_in_the_next_commit():
    failpoints.before("exchange", die, skip=1)  # Once the sizes of the replicas have been sent.


def die_before_the_next_vote():
    failpoints.before("vote", die)


def test_a_rank_then_a_host_are_lost_and_the_world_grows_again(start, url, undisturbed):
    names = ["a0", "a1", "b0", "b1", "c0", "c1"]
    faults = {"a0": (2, die), "b0": (5, die), "b1": (5, die)}
    options = {"first": names, "awaited": {8: ["d0", "d1"]}}
    nodes = {name: start(node, url, name, at=faults.get(name), **options) for name in names}
    assert nodes["a1"].recv() == "waiting"
    newcomers = [start(node, url, name, **options) for name in ("d0", "d1")]
    for each in [nodes["a1"], nodes["c0"], nodes["c1"], *newcomers]:
        assert_same(last_word(each), undisturbed)


@pytest.mark.slow
def test_ranks_die_in_the_middle_of_a_commit(start, url, undisturbed):
    faults = {"a": (2, die_in_the_next_commit), "c": (7, die_before_the_next_vote)}
    _, survivor, _ = (start(node, url, name, "abc", faults.get(name)) for name in "abc")
    assert_same(survivor.recv(), undisturbed)


def die_after_the_next_attach():
    attach = ElasticState.attach

    def attach_and_die(state, **objects):
        attach(state, **objects)
        die()

    ElasticState.attach = attach_and_die


@pytest.mark.slow
def test_a_shard_that_has_lost_its_copy_gets_a_new_one_at_once(start, url, undisturbed):
    # b has the only copy of a's shards, and dies before any further commit.
    faults = {"a": (3, die), "b": (2, die_after_the_next_attach)}
    *_, last = (start(node, url, n, [], faults.get(n), sizes=(1, 3), last_call=60) for n in "abc")
    assert_same(last.recv(), undisturbed)


@pytest.mark.slow
def test_ranks_that_are_preempted_with_their_copies_hand_them_on(start, url, undisturbed):
    *_, stayer = (start(node, url, n, "abc", None if n == "c" else (4, preempt)) for n in "abc")
    assert_same(stayer.recv(), undisturbed)


@pytest.mark.slow
@pytest.mark.parametrize("saves", [True, False])
def test_a_shard_goes_together_with_its_copy(start, url, undisturbed, tmp_path, saves):
    options = {"checkpoint_dir": tmp_path if saves else None}
    if saves:  # A preemption of all ranks leaves the checkpoint of an early commit.
        for each in [start(node, f"{url}-0", n, "xy", (2, preempt), **options) for n in "xy"]:
            assert each.next().code == 143
    options |= {"first": [], "sizes": (1, 3), "last_call": 60}
    *_, last = (start(node, url, n, at=None if n == "c" else (7, die), **options) for n in "abc")
    outcome = last.next()
    if saves:
        assert_same(outcome, undisturbed)
        assert "all of the state goes back to the checkpoint" in outcome["warnings"][0]
    else:
        assert isinstance(outcome, StateLostError)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("sharded", ["fsdp", "hsdp"])
def test_survivors_that_give_up_save_all_shards(start, url, undisturbed, tmp_path, sharded):
    options = {"checkpoint_dir": tmp_path, "sharded": sharded}
    victim, *others = (
        start(node, url, n, [], (5, die) if n == "a" else None, sizes=(4, 4), **options)
        for n in "abcd"
    )
    victim.exit_code()
    for each in others:
        each.signal(signal.SIGTERM)
    assert [each.next().code for each in others] == [143] * 3
    assert len(list(tmp_path.glob("commit-*"))) == 1

    for each in [start(node, f"{url}-2", n, [], sizes=(2, 2), **options) for n in "xy"]:
        assert_same(each.recv(), undisturbed)
    assert [name[:7] for name in os.listdir(tmp_path)] == ["commit-"] * 2
    dcp_to_torch_save(max(tmp_path.iterdir()), tmp_path / "all.pt")
    saved = torch.load(tmp_path / "all.pt")
    assert saved["step"] == STEPS
    assert saved["model"]["0.weight"].flatten().tolist() == pytest.approx(
        undisturbed["weights"][:24]
    )


def on_a_whole_host(pipe, url, name, dies=False):
    """Its name is its host, its local rank, and anything. It tells what keeps it from training."""
    os.environ.update(ASYNCRDZV_HOST_ID=name[0], LOCAL_RANK=name[1])
    training, commit = Training(0, sharded="fsdp", workers=0), ElasticState.commit
    training.awaited = {0: ["a0", "a1", "b0", "b1"]}

    def commit_and_stop(state):
        commit(state)
        if state.step == 1 and dies:
            pipe.send("dying")
            pipe.recv()

    ElasticState.commit = commit_and_stop
    handler = logging.Handler(logging.WARNING)
    handler.emit = lambda record: pipe.send(record.getMessage())
    logging.getLogger("asyncrdzv").addHandler(handler)
    rendezvous = job(url, 2, 4, node_id=name, nodes_per_host=2, last_call=0)
    return run_elastic(rendezvous, training.train, training.state, timeout=LONG)


def lose_a_process_on_each_host(start, url):
    """Each survivor has half of the shards."""
    a0, a1, b0, b1 = (
        start(on_a_whole_host, url, name, name in ("a0", "b1")) for name in ("a0", "a1", "b0", "b1")
    )
    for victim in a0, b1:
        until_it_says("dying", victim)
    for victim in a0, b1:
        victim.close()
    return a1, b0


def until_it_says(text, node):
    while text not in node.recv():
        pass


@pytest.mark.slow
def test_the_shards_of_the_rest_of_a_host_count(start, url, undisturbed):
    a1, b0 = lose_a_process_on_each_host(start, url)
    a0 = start(on_a_whole_host, url, "a0 again")
    until_it_says("lacks shards", a1)
    spares = [start(on_a_whole_host, url, name) for name in ("c0", "c1")]
    until_status(url, lambda status: len(status.nodes) == 4 and status.state == "current")
    b1 = start(on_a_whole_host, url, "b1 again")
    until_it_says("has none of its state", spares[0])
    for each in a0, a1, b0, b1:
        assert_same(last_word(each), undisturbed)


@pytest.mark.slow
def test_the_wait_for_shards_ends_when_their_holder_goes(start, url):
    a1, b0 = lose_a_process_on_each_host(start, url)
    start(on_a_whole_host, url, "a0 again")
    until_it_says("lacks shards", a1)
    b0.close()
    while isinstance(outcome := a1.next(), str):
        pass
    assert isinstance(outcome, StateLostError)


@pytest.mark.parametrize("seed", range(30))
def test_a_copy_is_on_another_host_where_there_is_one(seed):
    rng = random.Random(seed)
    hosts = rng.choices("aaabc"[: rng.randint(1, 5)], k=rng.randint(2, 9))
    for rank, keeper in enumerate(replica_ranks(hosts)):
        assert keeper != rank
        assert hosts[keeper] != hosts[rank] or len(set(hosts)) == 1


def attach_plain_objects(pipe, url, name):
    def train(membership, state):
        torch.manual_seed(membership.rank + 10 * membership.round)
        state.attach(model=nn.Linear(2, 2), late=nn.Dropout())
        weights.append(state.model.weight.tolist())
        state.late.eval()
        state.commit()
        dist.barrier()
        state.model.weight.data.zero_()
        if len(weights) == 1:
            raise StaleRoundError("as if a collective had failed")

    weights, state = [], ElasticState()
    for _ in range(2):
        run_elastic(job(url, 2, node_id=name), train, state)
    return weights, state.late.training


def test_objects_that_are_not_sharded_begin_alike_and_outlast_rounds_and_calls(start, url):
    first, second = [node.recv() for node in [start(attach_plain_objects, url, n) for n in "ab"]]
    assert first == second == ([first[0][0]] * 3, False)


def sharded_linear(width=4):
    return fully_shard(nn.Linear(4, width), mesh=init_device_mesh("cpu", (1,)))


def attach_fsdp(membership, state):
    state.attach(model=sharded_linear())


def attach_zero(membership, state):
    from torch.distributed.optim import ZeroRedundancyOptimizer  # It warns on import.

    state.attach(optimizer=ZeroRedundancyOptimizer(nn.Linear(1, 1).parameters(), torch.optim.SGD))


def attach_fsdp1(membership, state):
    model = FullyShardedDataParallel(nn.Linear(1, 1), device_id=torch.device("cpu"))
    state.attach(model=nn.Sequential(model))


def keep_a_sharded_tensor(membership, state):
    from torch.distributed._shard import sharded_tensor, sharding_spec

    state.table = sharded_tensor.ones(sharding_spec.ChunkShardingSpec(0, ["rank:0/cpu"]), 2)
    state.commit()


def give_shards_to_the_state(membership, state):
    ElasticState(model=sharded_linear()).commit()


def attach_a_factored_optimizer(membership, state):
    optimizer = torch.optim.SGD((model := sharded_linear()).parameters())
    optimizer.state[model.weight]["rows"] = model.weight.detach().sum(1)
    state.attach(model=model, optimizer=optimizer)
    state.commit()


def attach_quantized_moments(membership, state):
    from torchao.optim import AdamW8bit

    optimizer = AdamW8bit((model := sharded_linear(1024)).parameters())
    state.attach(model=model, optimizer=optimizer)
    model(torch.ones(4)).sum().backward()
    with torch.compiler.set_stance("force_eager"):
        optimizer.step()
    state.commit()


def attach_partial(membership, state):
    model, mesh = nn.Module(), init_device_mesh("cpu", (1,))
    model.register_buffer("sum", DTensor.from_local(torch.ones(2), mesh, [Partial()]))
    state.attach(model=model)


def attach_another_shape(membership, state):
    state.attach(model=sharded_linear(3 + membership.round))
    state.commit()
    raise StaleRoundError("as if a collective had failed")


def attach_less(membership, state):
    state.attach(model=nn.ReLU(), **{"more": nn.ReLU()} if membership.round == 1 else {})
    state.commit()
    raise StaleRoundError("as if a collective had failed")


def attach_on_meta(membership, state):
    state.attach(model=nn.Linear(1, 1, device="meta"))


def attach_a_taken_name(membership, state):
    state.attach(step=nn.ReLU())


def save_shards_alone(membership, state):
    attach_fsdp(membership, state)
    state.state_dict()


def alone(pipe, url, train):
    run_elastic(job(url, 1), train, ElasticState(step=0), copy_weights=train is not attach_fsdp)


@pytest.mark.parametrize(
    ("train", "message"),
    [
        (attach_fsdp, "leave copy_weights True"),
        (attach_zero, "sharded by ZeroRedundancyOptimizer"),
        (attach_fsdp1, "sharded by FullyShardedDataParallel"),
        (keep_a_sharded_tensor, "sharded by ShardedTensor"),
        (give_shards_to_the_state, "state.model is sharded (it holds a DTensor)"),
        (attach_a_factored_optimizer, "shards its rows unlike the parameter"),
        (attach_quantized_moments, "subclass OptimState8bit, which asyncrdzv cannot reshard"),
        (attach_partial, "sharded as Partial"),
        (attach_another_shape, "state.model.weight of shape [4, 4]"),
        (attach_less, "also has more"),
        (attach_on_meta, "to_empty"),
        (attach_a_taken_name, "the name is taken"),
        (save_shards_alone, "no one rank can save it"),
    ],
)
def test_what_cannot_be_restored_is_refused_by_name(start, url, train, message):
    error = start(alone, url, train).next()
    assert isinstance(error, ConfigError)
    assert message in str(error)


def commit_late(pipe, url):
    def train(membership, state):
        state.attach(model=fully_shard(nn.Linear(2, 2), mesh=init_device_mesh("cpu", (2,))))
        time.sleep(2.5 * membership.rank)  # Longer than gloo gets to connect.
        state.commit()
        return membership.round

    return run_elastic(job(url, 2), train, ElasticState(), timeout=LONG)


def test_the_copy_of_a_shard_may_take_as_long_as_a_collective(start, url):
    assert [each.recv() for each in [start(commit_late, url) for _ in "ab"]] == [1, 1]


def attach_a_stage(pipe, url):
    def train(membership, state):
        mesh = init_device_mesh("cpu", (2,))
        state.attach(model=fully_shard(nn.Linear(2, 2 + membership.rank), mesh=mesh))

    run_elastic(job(url, 2), train, ElasticState())


def test_ranks_that_attach_different_shards_are_refused(start, url):
    for each in [start(attach_a_stage, url) for _ in "ab"]:
        assert "different sharded tensors" in str(each.next())


def test_a_users_own_value_named_attach_wins():
    state = ElasticState(attach=1, busy=2)
    state.load_state_dict(state.state_dict())
    assert (state.attach, state.busy) == (1, 2)
    with pytest.raises(ConfigError, match="inside `train`"):
        ElasticState().attach(model=nn.ReLU())
