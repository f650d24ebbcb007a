"""What the released code stored still opens."""

import signal

import torch

from asyncrdzv import Job, Node, Store, list_jobs
from asyncrdzv.torch import ElasticSampler, ElasticState
from tests.support import ids, join_all, node
from tests.torch.elastic import test_last_commit
from tests.torch.nodes import starter

WRITE_STORE = """
import sys, asyncrdzv

with asyncrdzv.BlockingStore(sys.argv[1], prefix="a/store") as store:
    store.multi_set(["plain", "odd/#%\\n", "digits"], [b"\\xff\\0", "", "12"])
    store.set("large", bytes(range(256)) * 10_000)
    store.append("plain", "!")
    for amount in (*range(1, 12), -3, 1):  # More amounts than a counter keeps apart.
        store.add("counter", amount)
    for item in (b"first", b"large" * 500_000, b"last"):
        store.queue_push("queue", item)
    store.barrier("barrier", 1)
"""

SAVE_STATE = """
import sys, torch
from asyncrdzv.torch import ElasticSampler, ElasticState

model = torch.nn.Linear(2, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.5, momentum=0.9)
sampler = ElasticSampler(range(50), 4, seed=7)
state = ElasticState(model=model, optimizer=optimizer, sampler=sampler, step=0, seen={"a": [1]})
sampler.set_epoch(3)
for _, batch in zip(range(5), sampler.track(sampler)):
    model(torch.ones(2)).backward()
    optimizer.step()
    state.step += 1
    state.commit()
expected = {"batches": list(sampler), "weight": model.weight.detach().clone()}
expected["momentum"] = optimizer.state[model.weight]["momentum_buffer"].clone()
torch.save([state.state_dict(), sampler.state_dict(), expected], sys.argv[1])
"""

SAVE_CHECKPOINTS = """
import sys, torch
from torch.distributed.fsdp import fully_shard
from asyncrdzv import BlockingRendezvous
from asyncrdzv.torch import ElasticState, run_elastic

def build(shard):
    model = torch.nn.Linear(1, 12, bias=False)
    torch.nn.init.constant_(model.weight, -4)
    return {"model": shard(model), "optimizer": torch.optim.SGD(model.parameters(), 1)}

def train(membership, state):
    if mode == "sharded":
        mesh = torch.distributed.init_device_mesh("cpu", (1,))
        state.attach(**build(lambda model: fully_shard(model, mesh=mesh)))
    while state.commits < 4:
        state.commit()

for mode in "copy", "sharded":
    state = ElasticState(**{} if mode == "sharded" else build(lambda model: model))
    rendezvous = BlockingRendezvous(sys.argv[1], run_id=mode, min_nodes=1, max_nodes=1)
    run_elastic(rendezvous, train, state, checkpoint_dir=f"{sys.argv[2]}/{mode}")
"""


async def test_checkpoints_and_a_history(latest_release, url, tmp_path):
    latest_release.python("-c", SAVE_CHECKPOINTS, url, tmp_path)
    with starter() as start:
        for mode in "copy", "sharded":
            (past,) = (await Job(url, mode).history()).rounds
            assert (past.world_size, past.endings[0].reason) == (1, "finished")
            arguments = (2, 2), mode, test_last_commit.calm
            nodes = [
                start(test_last_commit.node, url, name, *arguments, checkpoint_dir=tmp_path / mode)
                for name in "ab"
            ]
            assert [each.recv()[:2] for each in nodes] == [({-6}, [(4, 2)])] * 2


async def test_a_store(released, url):
    released.python("-c", WRITE_STORE, url)
    async with Store(url, prefix="a/store") as store:
        keys = ["barrier", "counter", "digits", "large", "odd/#%\n", "plain"]
        assert sorted(await store.list_keys()) == keys
        assert await store.multi_get(keys) == [
            *(b"1", b"64", b"12", bytes(range(256)) * 10_000, b"", b"\xff\0!")
        ]
        assert [await store.add("counter", 2), await store.add("digits", 1)] == [66, 13]
        await store.queue_push("queue", b"today")
        assert [await store.queue_pop("queue") for _ in range(4)] == [
            *(b"first", b"large" * 500_000, b"last", b"today")
        ]


async def test_a_job_whose_nodes_are_frozen_and_then_dead(released, url, spawn):
    options = {"release": released, "run_id": "a/job", "host": "here", "meta": {"gpu": "0"}}
    old = [await spawn(url, name, 2, 3, **options) for name in "abc"]
    for each in old:
        each.send("join()")
    for each in old:
        await each.result()
    token = await old[0].run("m.fencing_token")
    await old[2].run("r.leave()")
    assert await old[0].run("changed()") == ["left", "c"]
    for each in old:
        each.pause()

    assert [job.run_id for job in await list_jobs(url)] == ["a/job"]
    status = await Job(url, "a/job").status()
    assert (status.state, status.round, status.fencing_token) == ("outdated", 1, token)
    assert (status.min_nodes, status.max_nodes, status.world_size) == (2, 3, 3)
    assert status.nodes == (Node("a", 0, "here", {"gpu": "0"}), Node("b", 1, "here", {"gpu": "0"}))
    assert (status.change.reason, ids(status.change.nodes)) == ("left", ["c"])

    # The job is started again after an upgrade, under the same names.
    for each in old:
        each.process.send_signal(signal.SIGKILL)
    new = [node(url, name, 2, 3, run_id="a/job") for name in "ab"]
    memberships = await join_all(new)
    assert sorted(each.rank for each in memberships) == [0, 1]
    assert memberships[0].fencing_token > token


def test_a_saved_state_and_sampler(released, tmp_path):
    released.python("-c", SAVE_STATE, tmp_path / "saved.pt")
    saved_state, saved_sampler, expected = torch.load(tmp_path / "saved.pt")

    model = torch.nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    state = ElasticState(model=model, optimizer=optimizer, sampler=ElasticSampler(range(50), 9))
    state.load_state_dict(saved_state)
    assert (state.commits, state.step, state.seen) == (5, 5, {"a": [1]})
    assert torch.equal(model.weight, expected["weight"])
    assert torch.equal(optimizer.state[model.weight]["momentum_buffer"], expected["momentum"])

    alone = ElasticSampler(range(50), 9)
    alone.load_state_dict(saved_sampler)
    assert len(expected["batches"]) == 7
    assert list(alone) == list(state.sampler) == expected["batches"]
