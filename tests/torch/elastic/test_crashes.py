"""`run_elastic` when nodes die or hang. No test here outlasts a collective's `LONG` timeout."""

import os
import signal
import socket
import threading

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from asyncrdzv.torch import ElasticState, run_elastic
from tests.torch import failpoints
from tests.torch.nodes import LONG, die, job, let_messages_wait, total


def fork_a_holder_of_all_sockets():
    """As a DataLoader's worker does, but this one never notices that its parent has died."""
    if os.fork() == 0:
        threading.Event().wait(LONG)
        os._exit(0)


def lose_a_rank(pipe, url, name, blocked_in, fault):
    kept = []
    with socket.create_server(("127.0.0.1", 0)) as server:
        own = socket.create_connection(server.getsockname())
        other_end, _ = server.accept()

    def train(membership, state):
        ddp = DistributedDataParallel(state.model)
        if blocked_in != "loss":
            kept.append(ddp)
        group = dist.new_group()
        fork_a_holder_of_all_sockets()
        while state.commits < 4:
            if state.commits == 2 and name == "a":
                dist.barrier()
                signal.raise_signal(fault)
            if state.commits == 2 and membership.world_size == 4:
                dist.barrier()
                state.dirty = True
                if blocked_in == "subgroup":
                    total(1, group)
                elif blocked_in == "recv":
                    dist.recv(torch.zeros(1), membership.rank - 1)
                elif blocked_in == "loss":  # The old DDP's hooks now wait for a backward pass.
                    total(ddp(torch.ones(1)).item())
                elif blocked_in == "commit":
                    state.commit()
            ddp(torch.ones(1)).backward()
            state.commit()
        own.sendall(b"untouched")
        return membership.world_size, hasattr(state, "dirty"), other_end.recv(9)

    let_messages_wait()
    state = ElasticState(model=torch.nn.Linear(1, 1))
    lease_ttl = 3 if name == "a" and fault == signal.SIGSTOP else LONG
    return run_elastic(
        job(url, 3, 4, node_id=name, lease_ttl=lease_ttl), train, state, timeout=LONG
    )


@pytest.mark.parametrize(
    ("blocked_in", "fault"),
    [
        ("ddp", signal.SIGKILL),
        ("subgroup", signal.SIGKILL),
        ("recv", signal.SIGKILL),
        ("loss", signal.SIGKILL),
        ("commit", signal.SIGKILL),
        ("ddp", signal.SIGSTOP),
    ],
)
def test_every_survivor_leaves_its_collective(start, url, blocked_in, fault):
    _, *survivors = [start(lose_a_rank, url, name, blocked_in, fault) for name in "abcd"]
    assert [node.recv() for node in survivors] == [(3, False, b"untouched")] * 3


def hang_in_train(pipe, url, name):
    def train(membership, state):
        while state.commits < 3:
            if name == "c" and state.commits == 1:
                pipe.recv()
            state.commit()
        return membership.world_size

    rendezvous = job(url, 2, 3, node_id=name, straggler_timeout=2)
    return run_elastic(rendezvous, train, ElasticState(), timeout=3)


@pytest.mark.slow
def test_a_hung_rank_is_left_at_the_timeout_and_does_not_train_alone(start, url):
    *others, hung = [start(hang_in_train, url, name) for name in "abc"]
    assert [node.recv() for node in others] == [2, 2]
    hung.send()
    assert hung.recv() is None


def die_while_handing_over(pipe, url, name, commits):
    state = ElasticState(tensors=[torch.full([4_000_000], commits) for _ in range(2)])
    for _ in range(commits):
        state.commit()
    if name == "a":
        soon = threading.Timer(0.003, die).start
        failpoints.before("broadcast", soon, skip=1, when=lambda _, block, __: len(block) > 10**6)

    def train(membership, state):
        state.commit()
        return membership.world_size, state.commits - 1, torch.cat(state.tensors).unique().tolist()

    return run_elastic(job(url, 2, 3, node_id=name), train, state, timeout=LONG)


@pytest.mark.slow
def test_a_transfer_cut_short_spoils_no_state(start, url):
    nodes = [start(die_while_handing_over, url, *node) for node in [("a", 3), ("b", 0), ("c", 2)]]
    first, second = (node.recv() for node in nodes[1:])
    assert first == second
    assert first[2] == [first[1]]
    assert first[1] in (2, 3)


def die_while_saving(pipe, url, name):
    def train(membership, state):
        while state.commits < 3:
            state.commit()
        if name == "a":
            die()
        return "saved" if membership.rank == 0 else "idle"

    return run_elastic(job(url, 2, 3, node_id=name), train, ElasticState(), timeout=LONG)


def test_another_rank_does_the_last_work_of_one_that_died(start, url):
    _, *survivors = [start(die_while_saving, url, name) for name in "abc"]
    assert sorted(node.recv() for node in survivors) == ["idle", "saved"]
