"""When `run_elastic` writes a checkpoint, and when it loads one."""

import os
import resource
import shutil
import signal
import threading

import pytest

from asyncrdzv import ConfigError, JoinTimeoutError, StateLostError
from asyncrdzv.torch._checkpoint import format as checkpoint_format
from tests.torch import failpoints
from tests.torch.elastic.counter import all_say, counter, step, tell
from tests.torch.state.test_checkpoint_folder import flip_a_bit, listed


@pytest.fixture
def run(start, url, tmp_path):
    def run(names, least=None, main=counter, settings=None, **options):
        options = {"checkpoint_dir": tmp_path, "linger": 0} | options
        sizes = least or len(names), len(names)
        return [start(main, url, name, *sizes, settings, **options) for name in names]

    return run


def trained(run, commits, **options):
    """A job of one node trains up to `commits` and ends. Gives its first word and its warnings."""
    (node,) = nodes = run("a", **options)
    first = node.recv()
    step(nodes, commits - first[0])
    node.send("end")
    result, warnings = node.recv()
    assert result == commits
    return first, warnings


def test_the_last_commit_is_written_at_the_end_and_loads_at_another_size(run, tmp_path):
    assert trained(run, 3) == ((0, 1), [])
    assert listed(tmp_path) == ["3"]
    assert all_say(run("bcd")) == (3, 3)


@pytest.mark.parametrize("preempted", ["ab", "a"])
def test_a_preemption_that_leaves_too_few_writes_one(run, tmp_path, preempted):
    all_say(nodes := run("ab"))
    step(nodes, 2)
    for node in nodes[: len(preempted)]:
        node.signal(signal.SIGTERM)
    tell(nodes, "step")
    assert nodes[0].recv()[0].code == 143
    assert listed(tmp_path) == ["3"]


def test_a_preemption_that_leaves_enough_writes_none(run, tmp_path):
    all_say(nodes := run("ab", least=1))
    nodes[0].signal(signal.SIGTERM)
    tell(nodes, "step")
    assert (nodes[0].recv()[0].code, nodes[1].recv()) == (143, (1, 1))
    assert listed(tmp_path) == []


@pytest.mark.slow_except("sigterm", "bug")
@pytest.mark.parametrize("end", ["join_timeout", "sigterm", "bug"])
def test_one_is_written_before_giving_up(run, tmp_path, end):
    a, b = nodes = run("ab", settings={"join_timeout": 6 if end == "join_timeout" else 200})
    all_say(nodes)
    step(nodes, 2)
    a.close()
    if end == "sigterm":
        b.signal(signal.SIGTERM)
    b.send("bug" if end == "bug" else "step")
    kind = {"join_timeout": JoinTimeoutError, "sigterm": SystemExit, "bug": ZeroDivisionError}
    assert isinstance(b.recv()[0], kind[end])
    packed, _ = checkpoint_format.read(tmp_path / "commit-0000000002")
    assert packed.tree()["weights"].unique().tolist() == [2]


def with_a_slow_disk(pipe, *args, **options):
    """The first write waits, before it has read anything, until SIGUSR1."""
    go = threading.Event()
    signal.signal(signal.SIGUSR1, lambda *_: go.set())
    failpoints.before("write checkpoint", go.wait)
    return counter(pipe, *args, **options)


def test_training_goes_on_beside_a_write_that_holds_exactly_one_commit(run, tmp_path):
    (node,) = nodes = run("a", main=with_a_slow_disk, checkpoint_interval=0)
    node.recv()
    assert step(nodes, 5) == (5, 1)
    node.signal(signal.SIGUSR1)
    node.send("end")
    assert node.recv() == (5, [])
    assert listed(tmp_path) == ["1", "5"]
    packed, _ = checkpoint_format.read(tmp_path / "commit-0000000001")
    assert packed.tree()["weights"].unique().tolist() == [1]


def with_little_room(pipe, *args, **options):
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
    return counter(pipe, *args, **options)


def test_a_write_that_finds_no_room_is_a_warning(run, tmp_path):
    trained(run, 1)
    _, warnings = trained(run, 3, main=with_little_room, checkpoint_interval=0)
    assert "commit 3 was not saved" in warnings[-1]
    assert "File too large" in warnings[-1]
    assert listed(tmp_path) == ["1"]


def test_going_back_past_a_damaged_one_is_a_warning_and_past_all_an_error(run, tmp_path):
    trained(run, 2)
    trained(run, 4)
    flip_a_bit(tmp_path / "commit-0000000004/__0_0.distcp")
    first, warnings = trained(run, 3)
    assert first == (2, 1)
    assert "from commit 4, whose checkpoint is damaged, to commit 2" in warnings[1]
    for checkpoint in tmp_path.iterdir():
        os.truncate(checkpoint / "__0_0.distcp", 9)
    for node in run("ab"):
        assert isinstance(node.recv()[0], StateLostError)


def test_one_that_is_newer_than_every_ranks_state_wins_at_a_regroup(run, tmp_path):
    trained(run, 5, checkpoint_dir=tmp_path / "elsewhere")
    all_say(nodes := run("abc", least=1))
    step(nodes)
    shutil.move(tmp_path / "elsewhere/commit-0000000005", tmp_path)
    nodes.pop().close()
    assert step(nodes) == (5, 2)


@pytest.mark.parametrize("other", ["other", None])
def test_folders_that_differ_are_an_error_at_the_start(start, url, tmp_path, other):
    paths = {"a": tmp_path / "one", "b": other and tmp_path / other}
    for node in [start(counter, url, name, 2, checkpoint_dir=paths[name]) for name in "ab"]:
        error, _ = node.recv()
        assert isinstance(error, ConfigError)
        assert "not the same folder on all ranks" in str(error)
    assert listed(tmp_path / "one") == []


def test_a_newcomer_with_another_folder_is_refused_and_another_path_is_not(start, url, tmp_path):
    def node(name, folder):
        return start(counter, url, name, 1, 2, {"last_call": 0}, checkpoint_dir=tmp_path / folder)

    (a := node("a", "one")).recv()
    a.send("await")
    assert isinstance(node("b", "other").recv()[0], ConfigError)
    assert a.recv() == (1, 1)
    a.send("await")
    (tmp_path / "link").symlink_to(tmp_path / "one")
    assert all_say([a, node("c", "link")]) == (2, 2)
