"""A rank that does not get out of its broken round, with no launcher."""

import ctypes
import logging
import os
import time

import pytest
import torch.distributed as dist

from asyncrdzv.torch import ElasticState, run_elastic
from asyncrdzv.torch._c10d import stuck
from tests.torch import failpoints
from tests.torch.elastic.test_background import Link
from tests.torch.elastic.test_last_commit import node
from tests.torch.nccl_stand_in import ALONE, WITH_GLOO, installed
from tests.torch.nodes import LONG, die, job, total
from tests.torch.zygote import eventually


def training(pipe, url, name, size, scene, folder):
    def train(membership, state):
        while state.commits < 2:
            state.commit()
        scene(name)

    stuck.STUCK_SECONDS, stuck._LOOKS = 0.5, 5
    os.dup2(os.open(folder / f"{name}.log", os.O_WRONLY | os.O_CREAT), 2)
    logging.getLogger("asyncrdzv").addHandler(logging.FileHandler(folder / f"{name}.log"))
    options = {"backend": WITH_GLOO, "timeout": LONG, "checkpoint_dir": folder / "saved"}
    run_elastic(job(url, size, node_id=name), train, ElasticState(), **options)


def connects_to_the_dead(name):
    group = dist.new_group(backend=ALONE)
    if name == "b":
        group.wait_until_the_others_connect()
        die()
    total(1, group)


def holds_the_gil(name):
    ctypes.PyDLL(None).sleep(LONG)


def saved_commit(pipe, url, folder):
    def train(membership, state):
        return state.commits

    return run_elastic(job(url, 1), train, ElasticState(), checkpoint_dir=folder / "saved")


def test_it_says_where_it_sits_and_saves_its_last_commit(start, url, tmp_path):
    for name in "ab":
        start(installed, training, url, name, 2, connects_to_the_dead, tmp_path)
    eventually(lambda: list(tmp_path.glob("saved/commit-*")))
    log = (tmp_path / "a.log").read_text()
    assert "kill and replace this process" in log
    assert "in connects_to_the_dead" in log
    assert start(saved_commit, f"{url}-later", tmp_path).recv() == 2


def test_the_log_says_where_it_holds_the_gil(start, url, tmp_path):
    start(installed, training, url, "a", 1, holds_the_gil, tmp_path).recv()  # The signal wakes it.
    assert "in holds_the_gil" in (tmp_path / "a.log").read_text()


def one_dies_and_one_is_stuck(pipe, name, membership, state, place):
    stuck.STUCK_SECONDS, stuck._LOOKS = (0.5, 5) if name == "c" else (60, 60)
    if (state.commits, place, membership.world_size) == (2, "step", 3):
        pipe.send("here")
        if name != "a":
            time.sleep(LONG)


def node_that_sends_in_the_background(*arguments, **options):
    """Commit 2 has arrived, and no later commit has looked at that."""
    link = Link()
    failpoints.after("publish", lambda *_: link.catch_up())
    return node(*arguments, **options)


@pytest.mark.slow
@pytest.mark.parametrize("node", [node, node_that_sends_in_the_background])
def test_the_survivors_finish_the_checkpoint_of_a_stuck_ranks_shards(start, url, tmp_path, node):
    # The others wait for a killed rank's shards until its lease has lapsed.
    arguments = (1, 3), "sharded", one_dies_and_one_is_stuck, 6, {"lease_ttl": 8}
    a, b, c = (start(node, url, name, *arguments, checkpoint_dir=tmp_path) for name in "abc")
    assert a.recv() == b.recv() == c.recv() == "here"
    b.close()
    eventually(lambda: len([*tmp_path.glob("*/*.done")]) == 2)
    c.close()  # As a launcher would. One shard is now only in the unfinished checkpoint.
    assert a.recv()[:2] == ({-6}, [(0, 3), (2, 1)])
