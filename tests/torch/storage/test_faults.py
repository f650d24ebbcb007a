"""Jobs whose storage hangs, fills, is slow, or remembers failed lookups."""

import asyncio
import errno
import functools
import os
import re
import signal
import sys
import threading
import time
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch

from asyncrdzv import Job, StateLostError
from asyncrdzv._adapters.saving import NotSavedError, Saves
from asyncrdzv._cli import views
from asyncrdzv._cli.metrics import JobsCollector
from asyncrdzv.torch import ElasticState, run_elastic
from asyncrdzv.torch._checkpoint.folder import CheckpointFolder
from asyncrdzv.torch._checkpoint.writer import CheckpointWriter
from tests.cli.test_history_and_metrics import samples
from tests.torch.elastic.counter import all_say, counter, step
from tests.torch.elastic.test_last_commit import calm, node
from tests.torch.nodes import job, warnings_logged
from tests.torch.state.test_checkpoint_folder import flip_a_bit, listed
from tests.torch.zygote import eventually


def on_a_disk(pipe, fault, main, *args, patience=None, **options):
    """Calls `fault(path, mode)` before each use of the folder. The mode is `None` but for files."""

    def audit(event, details):
        uses = event in ("open", "os.listdir", "os.mkdir", "os.rename", "os.remove")
        if uses and str(details[0]).startswith(str(options["checkpoint_dir"])):
            fault(Path(details[0]), details[1] if event == "open" else None)

    if patience:  # A short `timeout` would also end the collectives of a busy machine.
        real = CheckpointFolder.__init__
        CheckpointFolder.__init__ = lambda self, path, name, _: real(self, path, name, patience)
    sys.addaudithook(audit)
    return main(pipe, *args, **options)


def hang_while(flag, path, mode):
    while flag.exists():
        time.sleep(0.02)


def join_writer():
    for thread in threading.enumerate():
        if thread.name == "asyncrdzv-checkpoint":
            thread.join()


def test_a_job_regroups_and_leaves_while_its_storage_hangs(start, url, tmp_path):
    def status():
        return asyncio.run(Job(url, "job").status())

    def shown():
        metrics = samples(JobsCollector(url, 30).collect())
        return metrics["asyncrdzv_checkpoint_overdue", "job"], metrics

    folder, hung = tmp_path / "saved", tmp_path / "hung"
    options = {"checkpoint_dir": folder, "checkpoint_interval": 0, "patience": 1}
    fault = functools.partial(hang_while, hung)
    a, b = (start(on_a_disk, fault, counter, url, name, 1, 2, **options) for name in "ab")
    all_say([a, b])
    eventually(lambda: step([a, b]) and status().checkpoint_time)
    hung.touch()
    b.close()
    eventually(lambda: step([a])[1] == 1 and shown()[0])
    before = status()
    assert 1 < shown()[1]["asyncrdzv_checkpoint_age_seconds", "job"] < 200
    assert "ago; the next is overdue" in views.checkpoint_age(before)
    step([a])

    hung.unlink()
    eventually(lambda: step([a]) and status().checkpoint_time > before.checkpoint_time)
    hung.touch()
    a.signal(signal.SIGTERM)
    a.send("step")
    outcome, warnings = a.recv()
    assert (outcome.code, a.exit_code()) == (143, 0)
    # A save fails at once if the recovery's look at the folder has just been given up.
    given_up = "was not saved .*(no progress for 1 s|not answered an earlier call)"
    for text in "going on from memory", given_up, "is overdue, and the last was of":
        assert re.search(text, "\n".join(warnings))


def loses_its_mount(pipe, name, membership, state, place):
    CheckpointFolder.lacks = lambda *_: True
    if (state.commits, place, membership.world_size) == (2, "step", 2):
        pipe.send("training")
        membership.changed()


@pytest.mark.slow
def test_a_rank_whose_mount_has_gone_outlasts_an_arrival(start, url, tmp_path):
    def rank(name, scene):
        arguments = (2, 3), "copy", scene, 6, {"last_call": 0.1}
        return start(node, url, name, *arguments, checkpoint_dir=tmp_path)

    a, b = (rank(name, loses_its_mount) for name in "ab")
    assert a.recv() == b.recv() == "training"
    c = rank("c", calm)
    assert [(done[0], done[1][-1][1]) for done in (a.recv(), b.recv(), c.recv())] == [({-6}, 3)] * 3


def test_a_mount_that_fails_is_not_taken_for_another_folder(tmp_path, monkeypatch):
    def fail(*_, **__):
        raise OSError(errno.ESTALE, os.strerror(errno.ESTALE))

    folder = CheckpointFolder(tmp_path, "job")
    assert folder.lacks("probe", 60)
    with monkeypatch.context() as patch:
        patch.setattr(os, "stat", fail)
        assert not folder.lacks("probe", 60)


def test_a_failure_with_no_text_is_a_failure(tmp_path, monkeypatch):
    with pytest.raises(NotSavedError, match="TimeoutError"):
        Saves(str(tmp_path), 60, lambda: None).run(Mock(side_effect=TimeoutError))
    monkeypatch.setattr(CheckpointFolder, "save", Mock(side_effect=MemoryError))
    writer = CheckpointWriter(CheckpointFolder(tmp_path, "job"), 60)
    writer.start(Mock(shards=None, **{"commit.number": 1}))
    writer.wait()
    assert writer.failure == "MemoryError"


def fail_while(flag, path, mode):
    if flag.exists() and path.suffix == ".distcp":
        flag.with_name("tried").touch()
        raise OSError(errno.ENOTCONN, "the mount has gone")


@pytest.mark.slow
def test_a_start_waits_for_storage_and_never_begins_anew(start, url, tmp_path):
    def train(number, mode, **settings):
        fault = functools.partial(fail_while, tmp_path / "down")
        arguments = f"{url}-{number}", "a", (1, 1), mode, calm, 2 + number, settings
        return start(on_a_disk, fault, node, *arguments, checkpoint_dir=tmp_path / mode)

    assert train(0, "copy").recv() == ({-2}, [(0, 1)], [])
    (tmp_path / "down").touch()
    error, began, _ = train(1, "copy", join_timeout=2).recv()
    assert (type(error), began) == (StateLostError, [])
    assert "could not be read within join_timeout (2 s): the mount has gone" in str(error)
    (tmp_path / "tried").unlink()
    waiting = train(2, "copy")
    eventually((tmp_path / "tried").exists)
    (tmp_path / "down").unlink()
    assert waiting.recv()[:2] == ({-4}, [(2, 1)])


def full_while(flag, path, mode):
    if mode == "x" and path.suffix == ".distcp" and flag.exists():
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def look_at_the_folder(root, pipe, name, membership, state, place):
    """Rank 0 hears at the next commit that no rank writes, and then clears the shares away."""
    join_writer()
    CheckpointWriter.due = state.commits in (0, 2)
    if (name, state.commits, place) == ("a", 2, "step"):
        pipe.send(listed(root / "saved"))
        (root / "full").unlink()


def test_a_write_that_fails_on_one_rank_leaves_nothing_and_the_next_comes(start, url, tmp_path):
    (tmp_path / "full").touch()
    faults = {"a": calm, "b": functools.partial(full_while, tmp_path / "full")}
    arguments = (2, 2), "sharded", functools.partial(look_at_the_folder, tmp_path), 5
    a, b = (
        start(on_a_disk, fault, node, url, name, *arguments, checkpoint_dir=tmp_path / "saved")
        for name, fault in faults.items()
    )
    assert a.recv() == []
    (ours,), (theirs,) = a.recv()[2], b.recv()[2]
    assert "other ranks have not written their shards" in ours
    assert "commit 1 was not saved" in theirs
    assert listed(tmp_path / "saved") == ["3", "5"]


def like_nfs(root, name, path, mode):
    """A failed lookup fails from then on. b ends its share only after a has looked for it."""
    mark = root / f"missing-{path.parent.name}-{path.name}"
    if mode == "r" and (mark.exists() or not path.exists()):
        mark.touch()
        raise FileNotFoundError(path)
    if (name, mode, path.suffix) == ("b", "x", ".json"):
        eventually((root / "a has looked").exists)


def say_when_written(root, pipe, name, membership, state, place):
    if (name, state.commits) == ("a", 1):
        join_writer()
        (root / "a has looked").touch()
    join_writer()


def note_reads(root, name, path, mode):
    if mode == "r" and path.suffix == ".distcp":
        (root / f"read-{name}-{path.parent.name[-1]}{path.stem}").touch()


def test_shares_meet_on_nfs_and_each_rank_checks_only_its_own(start, url, tmp_path):
    def train(number, fault, scene, **options):
        options["checkpoint_dir"] = tmp_path / "saved"
        arguments = (2, 2), "sharded", functools.partial(scene, tmp_path), 2
        faults = {name: functools.partial(fault, tmp_path, name) for name in "ab"}
        nodes = [
            start(on_a_disk, faults[name], node, f"{url}-{number}", name, *arguments, **options)
            for name in "ab"
        ]
        return [each.recv() for each in nodes]

    done = train(0, like_nfs, say_when_written, checkpoint_interval=0)
    assert done == [({-2}, [(0, 2)], [])] * 2
    assert (listed(tmp_path / "saved"), [*tmp_path.glob("missing-*")]) == (["1", "2"], [])

    flip_a_bit(tmp_path / "saved/commit-0000000002/__2_0.distcp")
    a, b = train(1, note_reads, calm)
    assert a[:2] == b[:2] == ({-2}, [(2, 2), (1, 2)])
    assert "skipping the damaged checkpoint" in b[2][0]
    assert "from commit 2, whose checkpoint is damaged, to commit 1" in a[2][-1]
    assert {path.name for path in tmp_path.glob("read-*")} == {
        f"read-{name}-{commit}__{file}_0" for commit in "12" for name, file in ("a0", "a1", "b2")
    }


def wide(pipe, url, name, sharded, steps, **options):
    """Its 12 MB take more than twice its `timeout` to move, at a steady rate."""
    real, warnings, began = os.fsync, warnings_logged(), []
    os.fsync = lambda file: (real(file), time.sleep(0.4 * (name == "a")))

    def build(size=None):
        model = torch.nn.Linear(1, 3_000_000, bias=False)
        torch.nn.init.zeros_(model.weight)
        if size:
            mesh = torch.distributed.init_device_mesh("cpu", (size,))
            torch.distributed.fsdp.fully_shard(model, mesh=mesh)
        return {"model": model, "optimizer": torch.optim.SGD(model.parameters(), 1)}

    def train(membership, state):
        began.append(state.commits)
        if sharded:
            state.attach(**build(membership.world_size))
        while state.commits < steps:
            CheckpointWriter.due = state.commits == 0
            state.optimizer.zero_grad()
            state.model(torch.ones(1)).sum().backward()
            state.optimizer.step()
            state.commit()
        return state.model(torch.ones(1)).unique().tolist()

    state = ElasticState(**{} if sharded else build())
    return run_elastic(job(url, 2, node_id=name), train, state, **options), began, warnings


def read_slowly(name, seconds, path, mode):
    if (name, mode, path.suffix) == ("a", "r", ".distcp"):
        time.sleep(seconds)


@pytest.mark.slow
@pytest.mark.parametrize("sharded", [False, True])
def test_a_slow_write_and_a_slow_load_outlast_the_timeout(start, url, tmp_path, sharded):
    options = {"checkpoint_dir": tmp_path, "timeout": 4, "copy_weights": sharded, "linger": 0}
    for steps, began in (2, 0), (3, 2):
        nodes = [
            start(
                *(on_a_disk, functools.partial(read_slowly, name, 0.4 * (1 + sharded)), wide),
                *(f"{url}-{steps}", name, sharded, steps),
                **options,
            )
            for name in "ab"
        ]
        assert [each.recv() for each in nodes] == [([-steps], [began], [])] * 2
        assert listed(tmp_path) == [str(steps - 1), str(steps)]


def hang_at_commit_1(flag, pipe, name, membership, state, place):
    flag.touch()


def test_without_a_copy_a_hung_write_is_given_up_and_spoils_nothing(start, url, tmp_path):
    hung = tmp_path / "hung"
    options = {"checkpoint_dir": tmp_path / "saved", "checkpoint_interval": 0, "patience": 1}
    arguments = url, "a", (1, 1), "no copy", functools.partial(hang_at_commit_1, hung), 4
    rank = start(on_a_disk, functools.partial(hang_while, hung), node, *arguments, **options)
    weights, began, warnings = rank.recv()
    assert (weights, began, listed(tmp_path / "saved")) == ({-4}, [(0, 1)], [])
    assert "commit 1 was not saved" in warnings[0]
