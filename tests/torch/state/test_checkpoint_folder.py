"""The folder of checkpoints, without a job."""

import errno
import json
import multiprocessing
import os
import pickle
import re
import signal
import weakref
import zlib

import pytest
import torch
from torch.distributed import checkpoint as dcp
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

from asyncrdzv import ConfigError, StateLostError
from asyncrdzv._training.inventory import CommitId, RankInventory
from asyncrdzv._training.recovery import Fail, LoadCheckpoint, RecoveryProgress, plan_recovery
from asyncrdzv.torch import ElasticState
from asyncrdzv.torch._checkpoint import chunks
from asyncrdzv.torch._checkpoint import format as checkpoint_format
from asyncrdzv.torch._checkpoint.folder import CheckpointFolder
from asyncrdzv.torch._snapshot.store import Pin
from tests.torch.nodes import die, starter
from tests.torch.state.stores import store_of
from tests.torch.state.test_state import Trap


def save(path, commits, run_id="job", folder=None):
    write(
        folder or CheckpointFolder(path, run_id),
        ElasticState(weights=torch.full([99], commits)),
        commits,
    )


def write(folder, state, commits):
    packed = store_of(state).snapshot.packed
    folder.save(Pin(packed, CommitId(commits, 1), None, [], lambda: None, None))


def load(folder):
    """What a round of one rank would read."""
    while True:
        own = RankInventory(0, checkpoints=folder.checkpoints(), damaged=folder.damaged)
        match plan_recovery([own], RecoveryProgress()):
            case Fail(reason):
                raise StateLostError(reason)
            case LoadCheckpoint(name):
                if loaded := folder.read(name):
                    return loaded
            case _:
                return None


def newest(path):
    packed, _ = load(CheckpointFolder(path, "job"))
    (value,) = packed.tree()["weights"].unique().tolist()
    return value


def listed(path):
    return sorted(re.sub("commit-0+", "", name) for name in os.listdir(path))


def test_the_last_two_are_kept_and_a_late_writer_changes_nothing(tmp_path):
    for commits in 1, 5, 9, 7, 2, 9:
        save(tmp_path, commits)
    assert (listed(tmp_path), newest(tmp_path)) == (["5", "9"], 9)


def test_a_writer_that_is_overtaken_leaves_the_newer_ones_alone(tmp_path, monkeypatch):
    write = checkpoint_format.write

    def slowly(*args):
        write(*args)
        monkeypatch.undo()
        save(tmp_path, 8)
        save(tmp_path, 9)

    monkeypatch.setattr(checkpoint_format, "write", slowly)
    save(tmp_path, 3)
    assert (listed(tmp_path), newest(tmp_path)) == (["8", "9"], 9)


def test_only_what_this_job_wrote_is_deleted(tmp_path):
    (tmp_path / "notes.txt").touch()
    (tmp_path / "commit-0000000001").mkdir()
    save(tmp_path, 2, run_id="another")
    save(tmp_path, 3)
    (tmp_path / "commit-0000000003/mine.txt").touch()
    for commits in range(4, 8):
        save(tmp_path, commits)
    assert listed(tmp_path) == ["1", "2", "3", "6", "7", "notes.txt"]


def die_at_the_nth_change(path, count):
    def counted(real):
        def call(*args, **kwargs):
            nonlocal count
            if (count := count - 1) < 0:
                die()
            return real(*args, **kwargs)

        return call

    (folder := CheckpointFolder(path, "job")).check()
    for name in "fsync", "rename", "unlink", "rmdir":
        setattr(os, name, counted(getattr(os, name)))
    save(path, 3, folder=folder)


def kill_writers_ever_later(pipe, root):
    found = []
    while True:
        path = root / str(count := len(found))
        save(path, 1)
        save(path, 2)
        writer = multiprocessing.get_context("fork").Process(
            target=die_at_the_nth_change, args=[path, count]
        )
        writer.start()
        writer.join()
        if writer.exitcode != -signal.SIGKILL:
            return writer.exitcode, found
        for whole in path.glob("commit-*"):
            checkpoint_format.read(whole)
        found.append(newest(path))
        save(path, 4)
        assert listed(path) == [str(found[-1]), "4"]


@pytest.mark.slow
def test_a_checkpoint_is_whole_or_absent_wherever_its_writer_is_killed(tmp_path):
    with starter() as start:
        last_exit_code, found = start(kill_writers_ever_later, tmp_path).recv()
    assert (last_exit_code, found, set(found)) == (0, sorted(found), {2, 3})


def flip_a_bit(file):
    data = bytearray(file.read_bytes())
    data[len(data) // 2] ^= 1
    file.write_bytes(data)


@pytest.mark.parametrize("damage", [flip_a_bit, os.unlink, lambda file: os.truncate(file, 1)])
@pytest.mark.parametrize(
    "name", ["__0_0.distcp", ".metadata", "layout.pt", "checksums.json", "asyncrdzv.json"]
)
def test_a_damaged_checkpoint_is_skipped_and_none_is_an_error(tmp_path, caplog, name, damage):
    save(tmp_path, 1)
    save(tmp_path, 2)
    damage(tmp_path / "commit-0000000002" / name)
    assert newest(tmp_path) == 1
    assert "skipping the damaged checkpoint" in caplog.text
    damage(tmp_path / "commit-0000000001" / name)
    with pytest.raises(StateLostError, match=r"no checkpoint in .* can be read"):
        newest(tmp_path)


def test_a_damaged_checkpoint_does_not_keep_out_or_push_out_whole_ones(tmp_path):
    save(tmp_path, 1)
    save(tmp_path, 3)
    flip_a_bit(tmp_path / "commit-0000000003/__0_0.distcp")
    load(folder := CheckpointFolder(tmp_path, "job"))
    save(tmp_path, 2, folder=folder)
    save(tmp_path, 3, folder=folder)
    assert (listed(tmp_path), newest(tmp_path)) == (["2", "3", "3.1"], 3)


def change_manifest(checkpoint, change):
    manifest = json.loads((checkpoint / "asyncrdzv.json").read_text())
    change(manifest)
    (checkpoint / "asyncrdzv.json").write_text(json.dumps(manifest))


def test_a_later_format_is_not_taken_for_damage(tmp_path):
    save(tmp_path, 1)
    save(tmp_path, 2)
    change_manifest(tmp_path / "commit-0000000002", lambda manifest: manifest.update(format=2))
    with pytest.raises(ConfigError, match="upgrade asyncrdzv"):
        newest(tmp_path)


def test_the_metadata_is_not_unpickled_freely(tmp_path):
    save(tmp_path, 1)
    checkpoint, trap = tmp_path / "commit-0000000001", Trap(tmp_path / "ran")
    (checkpoint / ".metadata").write_bytes(pickle.dumps(trap))
    data = (checkpoint / ".metadata").read_bytes()
    fingerprint = {".metadata": {"bytes": len(data), "crc32": zlib.crc32(data)}}
    change_manifest(checkpoint, lambda manifest: manifest["files"].update(fingerprint))
    with pytest.raises(pickle.UnpicklingError, match=r"names posix\.mkdir"):
        checkpoint_format.read(checkpoint)
    assert not trap.folder.exists()


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_torchs_own_tools_read_it(tmp_path):
    model, other = torch.nn.Linear(2, 2), torch.nn.Linear(2, 2)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.5)
    model(torch.ones(2)).sum().backward()
    optimizer.step()
    state = ElasticState(model=model, optimizer=optimizer, step=7)
    write(CheckpointFolder(tmp_path, "job"), state, 1)

    dcp.load({"model": other.state_dict()}, checkpoint_id=tmp_path / "commit-0000000001")
    assert torch.equal(other.weight, model.weight)
    dcp_to_torch_save(tmp_path / "commit-0000000001", tmp_path / "all.pt")
    everything = torch.load(tmp_path / "all.pt")
    assert (everything["step"], everything["optimizer"]["param_groups"][0]["lr"]) == (7, 0.5)
    assert torch.equal(everything["model"]["bias"], model.bias)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_view_is_copied_one_small_chunk_at_a_time(tmp_path, monkeypatch):
    def save_and_count(value, file):
        if isinstance(value, torch.Tensor):
            copies[id(value)] = value
            sizes.append(sum(each.untyped_storage().nbytes() for each in copies.values()))
        real(value, file)

    real, copies, sizes = torch.save, weakref.WeakValueDictionary(), []
    monkeypatch.setattr(chunks, "MOST_BYTES", 400)
    monkeypatch.setattr(torch, "save", save_and_count)
    flat = torch.rand(2000)
    views = {"a": flat[:1200].view(1, 4, 300), "b": flat[1000:].view(50, 20).T}
    write(CheckpointFolder(tmp_path, "job"), ElasticState(**views), 1)
    assert (max(sizes), sum(sizes)) == (400, 4 * 2200)
    monkeypatch.undo()
    dcp_to_torch_save(tmp_path / "commit-0000000001", tmp_path / "all.pt")
    ours, _ = checkpoint_format.read(tmp_path / "commit-0000000001")
    for tree in ours.tree(), torch.load(tmp_path / "all.pt"):
        assert all(torch.equal(tree[name], view) for name, view in views.items())


def test_a_full_disk_is_cleared_of_what_a_dead_writer_left(tmp_path, monkeypatch):
    def flush_unless_full(descriptor):
        if left.exists():
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    (folder := CheckpointFolder(tmp_path, "job")).check()
    (left := tmp_path / f".partial-{folder._owner}-3-0").mkdir()
    (left / "__0_0.distcp").touch()
    monkeypatch.setattr(os, "fsync", flush_unless_full)
    save(tmp_path, 5, folder=folder)
    assert listed(tmp_path) == ["5"]


def test_a_folder_that_cannot_serve_is_refused(tmp_path):
    (tmp_path / "file").touch()
    for path, message in [
        (tmp_path / "file", "cannot be written"),
        (tmp_path / "file/below", "cannot be written"),
        ("", "must be the path"),
        (True, "must be the path"),
    ]:
        with pytest.raises(ConfigError, match=message):
            CheckpointFolder(path, "job").check()


def test_a_disk_that_is_full_at_the_start_is_only_a_warning(tmp_path, monkeypatch, caplog):
    def full(*args):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    save(tmp_path, 1)
    monkeypatch.setattr(os, "mkdir", full)
    CheckpointFolder(tmp_path, "job").check()
    assert newest(tmp_path) == 1
    assert "full disk" in caplog.text
