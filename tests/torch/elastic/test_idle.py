"""With no `hang_timeout`: a rank that shows no sign of work is left out, and no other."""

import ctypes
import math
import os
import socket
import subprocess
import sys
import threading
import time

import pytest
import torch
from torch.nn.parallel import DistributedDataParallel

from asyncrdzv import Job
from asyncrdzv._rendezvous.stalls import watchdog, work
from asyncrdzv._runtime import bridge
from asyncrdzv.torch import ElasticState, run_elastic
from tests.support import ids
from tests.torch.nodes import LONG, job, until_status, warnings_logged
from tests.torch.zygote import eventually

STEPS = 6
#: Far longer than it takes to leave out an idle rank, as `impatient` has it.
AWHILE = 3


def impatient():
    watchdog._SOONEST = watchdog._LATEST = 0.3
    watchdog._LONGEST_TICK, watchdog._IDLE_LOOKS, watchdog._BETWEEN_LOOKS = 0.1, 4, 0.2


def training(pipe, url, name, scene, least=1, most=2, settings=None, **options):
    """Returns the size of the world in each step that this node has made, and its warnings."""
    impatient()
    sizes, warnings = [], warnings_logged()

    def train(membership, state):
        model = DistributedDataParallel(state.model, init_sync=False)
        while state.commits < STEPS:
            scene(pipe, name, membership, state)
            model(torch.ones(1)).backward()
            sizes.append(membership.world_size)
            state.commit()
        return sizes, "\n".join(warnings)

    rendezvous = job(url, least, most, node_id=name, straggler_timeout=None, **settings or {})
    state = ElasticState(model=torch.nn.Linear(1, 1))
    return run_elastic(rendezvous, train, state, timeout=LONG, linger=0, **options)


def b_hangs(pipe, name, membership, state):
    if (name, state.commits) == ("b", 2):
        pipe.recv()


def test_an_idle_rank_is_left_out_and_begins_no_new_run_when_it_wakes(start, url):
    a, b = [start(training, url, name, b_hangs) for name in "ab"]
    sizes, warnings = a.recv()
    assert sizes == [2, 2, 1, 1, 1, 1]
    assert "without b, which kept the others waiting and showed no sign of work" in warnings
    b.send()
    assert b.recv() is None
    assert len(bridge.block(Job(url, "job").history()).rounds) == 2


def b_comes_back_and_idles_again(pipe, name, membership, state):
    if membership.round == 1:
        b_hangs(pipe, name, membership, state)
    elif membership.round == 2:
        pipe.send("alone")
        membership.changed()
    elif (name, state.commits) == ("b", 5):
        time.sleep(AWHILE)


def test_once_a_rank_has_come_back_by_itself_the_job_waits(start, url):
    a, b = [start(training, url, name, b_comes_back_and_idles_again) for name in "ab"]
    assert a.recv() == "alone"
    b.send()
    assert a.recv()[0] == [2, 2, 1, 2, 2, 2]
    assert "'b' was not hung, so from now on it waits" in b.recv()[1]


def the_last_rank_idles(pipe, name, membership, state):
    if membership.rank == membership.world_size - 1 and state.commits in (2, 5):
        pipe.recv() if name == "c" else time.sleep(AWHILE)


@pytest.mark.slow
def test_once_the_same_commit_has_stalled_again_the_job_waits(start, url):
    a, *_ = [start(training, url, name, the_last_rank_idles, most=3) for name in "abc"]
    sizes, warnings = a.recv()
    assert sizes == [3, 3, 2, 2, 2, 2]
    assert "stalls again at commit 2" in warnings


def idles(pipe, name, membership, state):
    if state.commits == 2 and name == os.environ["IDLER"]:
        time.sleep(AWHILE)


def idling(pipe, url, name, idler, options):
    os.environ["IDLER"] = idler
    return training(pipe, url, name, idles, **options)


@pytest.mark.parametrize(
    ("idler", "options"),
    [
        pytest.param("a", {}, id="rank 0"),
        pytest.param("b", {"least": 2}, id="too few would remain"),
        pytest.param("b", {"hang_timeout": math.inf}, id="inf", marks=pytest.mark.slow),
        pytest.param(
            "b",
            {"least": 2, "settings": {"nodes_per_host": 2}},
            id="its host",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_some_idle_ranks_are_only_named(start, url, idler, options):
    nodes = {name: start(idling, url, name, idler, options) for name in "ab"}
    for node in nodes.values():
        sizes, warnings = node.recv()
        assert sizes == [2] * STEPS
        assert f"'{idler}' (rank" in warnings


def b_hangs_when_told(pipe, name, membership, state):
    if (name, state.commits) == ("a", 0):
        pipe.recv()
    b_hangs(pipe, name, membership, state)


@pytest.mark.slow
def test_a_spare_counts_among_those_that_remain(start, url):
    a, _ = [start(training, url, name, b_hangs_when_told, least=2) for name in "ab"]
    until_status(url, lambda status: status.state == "current")
    start(training, url, "c", b_hangs, least=2)
    until_status(url, lambda status: ids(status.spares) == ["c"])
    a.send()
    sizes, warnings = a.recv()
    assert sizes == [2] * STEPS
    assert "goes on without b," in warnings


SPIN = f"import time\nend = time.time() + {AWHILE}\nwhile time.time() < end: pass"


class SlowData:
    def __len__(self):
        return 1

    def __getitem__(self, index):
        exec(SPIN)
        return index


def b_works_without_moving(pipe, name, membership, state):
    if (name, state.commits) == ("b", 2):
        subprocess.run([sys.executable, "-c", SPIN], check=True)
    if (name, state.commits) == ("b", 3):
        list(torch.utils.data.DataLoader(SlowData(), num_workers=1, multiprocessing_context="fork"))
    if (name, state.commits) == ("b", 4):
        ctypes.PyDLL(None).sleep(AWHILE)  # This holds the GIL, so that it cannot answer.


@pytest.mark.slow
def test_a_rank_that_waits_for_its_children_or_cannot_answer_stays(start, url):
    nodes = [start(training, url, name, b_works_without_moving) for name in "ab"]
    assert [node.recv()[0] for node in nodes] == [[2] * STEPS] * 2


def sleeps(stop):
    stop.wait()


def computes(stop):
    while not stop.is_set():
        sum(range(1000))


def writes(stop):
    with open(os.devnull, "wb", buffering=0) as file:
        while not stop.wait(0.2):
            file.write(b".")


def downloads(stop):
    ours, theirs = socket.socketpair()
    with ours, theirs:
        while not stop.wait(0.02):
            theirs.send(b".")
            ours.recv(1)


def waits_for_a_child(program):
    def wait(stop):
        with subprocess.Popen(["sh", "-c", f"{program} & wait"], process_group=0) as child:
            stop.wait()
            os.killpg(child.pid, 9)

    return wait


def beside_a_thread_that_computes(stop):
    (thread := threading.Thread(target=computes, args=[stop])).start()
    thread.join()


WORK = {
    "sleeps": (sleeps, False, False),
    "computes": (computes, False, True),
    "writes": (writes, False, True),
    "downloads": (downloads, False, True),
    "its grandchild sleeps": (waits_for_a_child("sleep 99"), False, False),
    "its grandchild computes": (waits_for_a_child("while :; do :; done"), False, True),
    "another thread computes": (beside_a_thread_that_computes, False, False),
    "it waits for that thread": (beside_a_thread_that_computes, True, True),
}


def measuring(pipe, case):
    scene, waits, works = WORK[case]
    stop = threading.Event()
    (thread := threading.Thread(target=scene, args=[stop])).start()
    work._HARD_WORK = work._HARD_WORK._replace(ticks=5)  # The looks below come ten times as often.
    meter = work.WorkMeter(thread.native_id)

    def look():
        time.sleep(0.1)
        return meter.has_worked(waits_for_a_thread=waits)

    try:
        for _ in range(3):  # The start itself is work.
            look()
        eventually(look if works else lambda: not any(look() for _ in range(5)))
    finally:
        stop.set()
        thread.join()


@pytest.mark.parametrize("case", WORK)
def test_the_signs_of_work(start, case):
    start(measuring, case).recv()
