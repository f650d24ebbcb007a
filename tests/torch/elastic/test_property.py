"""Whatever happens to its nodes and whenever, a realistic run ends like an undisturbed one."""

import functools
import itertools
import os
import random
import signal
import threading

import pytest

from asyncrdzv import StaleRoundError
from asyncrdzv.torch import run_elastic
from tests.torch import failpoints
from tests.torch.elastic.realistic import EPOCHS, POINTS, SAMPLES, STEPS, Training, assert_same
from tests.torch.nodes import LONG, die, job


def fail():
    raise StaleRoundError("as if a collective had failed")


FAULTS = {
    "kill": die,
    # This one may fall inside a collective, a commit or a transfer.
    "kill soon": lambda: threading.Timer(0.004, die).start(),
    "preempt": lambda: os.killpg(0, signal.SIGTERM),
    "fail": fail,
}


def node(pipe, url, name, sizes, faults=None, awaited=None, model=None, **options):
    """`faults` says what happens at which call of the loop's hook."""
    training = Training(seed=int(name == "newcomer"), **model or {})
    calls, ask = itertools.count(), functools.cache(lambda: pipe.send("newcomer"))
    training.point = lambda: FAULTS.get((faults or {}).get(next(calls)), int)()
    training.awaited = awaited or {}
    training.on_waiting = lambda missing: "newcomer" in missing and ask()
    rendezvous = job(url, *sizes, node_id=name, last_call=0)
    return run_elastic(rendezvous, training.train, training.state, timeout=LONG, **options)


def disturbed(start, url, seed, model=None, **options):
    """Three of four nodes are killed or preempted, and one arrives. What the last two return."""
    rng = random.Random(seed)
    stayer, *victims = rng.sample("abcd", 4)
    arrival = rng.randrange(2, STEPS)
    options |= {"awaited": {0: "abcd", arrival: ["newcomer"]}, "model": model}
    first = start(node, url, stayer, (1, 4), **options)
    faulty = {}
    for name, fault in zip(victims, ["kill", "kill soon", "preempt"], strict=True):
        # One goes before the arrival, to make room.
        before = arrival * 7 if name == victims[seed % 3] else POINTS - 30
        point = rng.randrange(before)
        if (model or {}).get("sharded"):  # A step apart, or a shard might go with its copy.
            point = rng.randrange(14) + 35 * ((victims.index(name) - seed) % 3)
        faulty[fault] = start(node, url, name, (1, 4), {point: fault}, **options)
    assert first.recv() == "newcomer"
    newcomer = start(node, url, "newcomer", (1, 4), **options)
    outcomes = [last_word(first), last_word(newcomer)]
    assert last_word(faulty["preempt"]).code == 143
    assert [faulty[fault].exit_code() for fault in ("kill", "kill soon")] == [-9, -9]
    return outcomes


def last_word(node):
    while isinstance(message := node.next(), str):
        pass
    if isinstance(message, Exception):
        raise AssertionError("the node failed") from message
    return message


WAYS = {
    "copy": {},
    "no copy": {"copy_weights": False},
    "fsdp": {"model": {"sharded": "fsdp"}},
    "hsdp": {"model": {"sharded": "hsdp"}},
}


@pytest.mark.slow_except("0-copy")
@pytest.mark.parametrize(
    ("seed", "way"), list(zip(range(int(os.environ.get("SEEDS", 6))), itertools.cycle(WAYS)))
)
def test_kills_a_preemption_and_an_arrival_change_nothing(start, url, undisturbed, seed, way):
    for outcome in disturbed(start, url, seed, **WAYS[way]):
        assert_same(outcome, undisturbed)


@pytest.mark.slow
def test_with_batch_norm_and_dropout_all_ranks_agree(start, url):
    first, newcomer = disturbed(start, url, 10, {"noisy": True})
    assert first == newcomer
    assert first["seen"] == [[1] * SAMPLES] * EPOCHS


@pytest.mark.slow
def test_a_rollback_at_the_same_size_repeats_the_step_exactly(start, url):
    rng, noisy = random.Random(0), {"noisy": True}
    # The first of these falls in an evaluation, and the second just after its commit.
    faults = {"a": [25, 34, *rng.sample(range(60, POINTS), 3)], "b": rng.sample(range(POINTS), 3)}
    calm = [start(node, f"{url}-calm", name, (2, 2), model=noisy) for name in "ab"]
    rough = [
        start(node, url, name, (2, 2), dict.fromkeys(faults[name], "fail"), model=noisy)
        for name in "ab"
    ]
    assert [each.recv() for each in rough] == [each.recv() for each in calm]


def die_in_a_write(pipe, url, name, sizes, folder, model=None):
    """Rank 0 stops with a checkpoint half written, after it has written two whole ones."""
    real, third = os.fsync, threading.Event()
    failpoints.before("write checkpoint", third.set, skip=2)

    def fsync(descriptor):
        if third.is_set():
            pipe.send("writing")
            threading.Event().wait()
        real(descriptor)

    def pace():
        """Or training might be over before the third write."""
        for thread in threading.enumerate():
            if thread.name == "asyncrdzv-checkpoint":
                thread.join()

    os.fsync = fsync
    training = Training(seed=0, **model or {})
    training.point = pace
    options = {"checkpoint_dir": folder, "checkpoint_interval": 0}
    rendezvous = job(url, *sizes, node_id=name, lease_ttl=3)
    return run_elastic(rendezvous, training.train, training.state, timeout=LONG, **options)


def kill_all_in_a_write(start, url, names, folder, model=None):
    nodes = [start(die_in_a_write, url, name, (2, len(names)), folder, model) for name in names]
    assert nodes[0].recv() == "writing"
    for each in nodes:
        each.close()
    assert len(list(folder.glob(".partial-*"))) == 1
    assert len(list(folder.glob("commit-*"))) == 2


@pytest.mark.slow
def test_fewer_nodes_go_on_after_all_were_killed_in_a_write(start, url, undisturbed, tmp_path):
    kill_all_in_a_write(start, url, "abc", tmp_path)
    # Their own weights are wrong, so only the checkpoint can lead to the right ones.
    nodes = [start(restarted, url, name, (2, 3), checkpoint_dir=tmp_path) for name in ("x", "y")]
    for each in nodes:
        assert_same(each.recv(), undisturbed)
    assert [path.name[:7] for path in tmp_path.iterdir()] == ["commit-"] * 2


def restarted(pipe, url, name, sizes, model=None, **options):
    training = Training(seed=7, **model or {})
    rendezvous = job(url, *sizes, node_id=name, last_call=0.5)
    return run_elastic(rendezvous, training.train, training.state, timeout=LONG, **options)


@pytest.mark.slow
def test_a_restart_at_the_same_size_has_each_ranks_random_numbers(start, url, tmp_path):
    noisy = {"noisy": True}
    calm = [start(node, f"{url}-calm", name, (2, 2), model=noisy) for name in "ab"]
    kill_all_in_a_write(start, url, "ab", tmp_path, noisy)
    again = [start(restarted, url, name, (2, 2), noisy, checkpoint_dir=tmp_path) for name in "ab"]
    assert [each.recv() for each in again] == [each.recv() for each in calm]
