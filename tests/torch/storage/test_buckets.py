"""Checkpoints where nothing can be renamed: in S3, behind other drivers, on a mounted bucket."""

import errno
import json
import os
import re
import uuid
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import fsspec
import pytest
import torch
from fsspec.implementations.local import LocalFileSystem
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

from asyncrdzv import ConfigError
from asyncrdzv.torch import ElasticState
from asyncrdzv.torch._checkpoint import chunks, drafts
from asyncrdzv.torch._checkpoint.folder import CheckpointFolder
from asyncrdzv.torch._checkpoint.storage import Remote
from tests.support import nobody_listening
from tests.torch.buckets import SECRET, variables, with_s3
from tests.torch.elastic.test_last_commit import calm, node
from tests.torch.state.test_checkpoint_folder import load, newest, save, write


class WithFolders(fsspec.AbstractFileSystem):
    """A driver that, like SFTP's, writes only into a folder that exists."""

    protocol, root_marker = "folders", "/"

    def __init__(self):
        super().__init__()
        for name in "ls", "info", "mkdir", "rmdir", "rm_file", "_open":
            setattr(self, name, getattr(LocalFileSystem(), name))


@pytest.fixture(params=[pytest.param("s3", marks=pytest.mark.slow), "memory", "folders", "mount"])
def place(request, tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EPERM, "no rename here")

    if request.param == "s3":
        return request.getfixturevalue("bucket").url
    if request.param == "mount":
        monkeypatch.setattr(os, "rename", refuse)
        return str(tmp_path)
    fsspec.register_implementation("folders", WithFolders, clobber=True)
    return f"{request.param}://{tmp_path}/{uuid.uuid4().hex}"


def folders_in(place):
    files, root = fsspec.url_to_fs(place, skip_instance_cache=True)
    return sorted(re.sub(".*/commit-0+", "", name) for name in files.ls(root, detail=False))


def test_the_last_two_are_kept_and_a_late_writer_changes_nothing(place):
    folder = CheckpointFolder(place, "job")
    folder.check()
    for commits in 1, 5, 9, 7:
        save(place, commits, folder=folder)
    assert (folders_in(place), newest(place)) == (["5", "9"], 9)


def test_of_nodes_that_leave_together_one_writes(monkeypatch):
    monkeypatch.setattr(drafts, "_STALLED_SECONDS", 60)
    place = f"memory://{uuid.uuid4().hex}"
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda _: save(place, 3), range(4)))
    assert (folders_in(place), newest(place)) == (["3"], 3)


class Killed(BaseException):
    pass


@pytest.mark.slow
def test_a_checkpoint_is_whole_or_absent_wherever_its_writer_is_killed(monkeypatch, caplog):
    def counted(real):
        def call(*args, **kwargs):
            if left and left.pop():
                raise Killed
            return real(*args, **kwargs)

        return call

    monkeypatch.setattr(drafts, "_STALLED_SECONDS", 0)
    for name in "write", "remove":
        monkeypatch.setattr(Remote, name, counted(getattr(Remote, name)))
    found = []
    while True:
        left, place = [], f"memory://{uuid.uuid4().hex}"
        folder = CheckpointFolder(place, "job")
        for commits in 1, 2:
            save(place, commits, folder=folder)
        left = [True] + [False] * len(found)
        try:
            save(place, 3, folder=folder)
            break
        except Killed:
            assert all(folder.read(each.name) for each in folder.checkpoints())
        found.append(newest(place))
        save(place, 4, folder=folder)
        assert folders_in(place) == [str(found[-1]), "4"]
    assert (found, set(found)) == (sorted(found), {2, 3})
    assert "damaged" not in caplog.text


def test_a_dead_writers_folder_is_passed_over_and_a_strangers_stays(monkeypatch):
    monkeypatch.setattr(drafts, "_STALLED_SECONDS", 0)
    place, files = f"memory://{uuid.uuid4().hex}", fsspec.filesystem("memory")
    folder = CheckpointFolder(place, "job")
    files.pipe(f"{place}/commit-0000000003/.writer-{folder._owner}_dead", b"\n")
    files.pipe(f"{place}/commit-0000000002/layout.pt", b"a copy that is under way")
    save(place, 3, folder=folder)
    assert (folders_in(place), newest(place)) == (["2", "3.1"], 3)


@pytest.mark.slow
def test_a_large_state_goes_in_parts_and_chunks(bucket, monkeypatch):
    monkeypatch.setattr(chunks, "MOST_BYTES", 2**20)
    weights = torch.rand(2, 700_000).T.expand(2, -1, -1)
    write(folder := CheckpointFolder(bucket.url, "job", 10), ElasticState(weights=weights), 1)
    assert torch.equal(load(folder)[0].tree()["weights"], weights)
    assert "-" in bucket.files.info(f"{bucket.url}/commit-0000000001/__0_0.distcp")["ETag"]


@pytest.mark.slow
@pytest.mark.parametrize("form", ["s3://{}//runs//one", "simplecache::s3://{}/runs/one"])
def test_another_spelling_is_the_same_folder(bucket, form):
    save(bucket.url, 1)
    CheckpointFolder(place := form.format(bucket.name), "job").check()
    assert newest(place) == 1
    save(place, 2)
    assert newest(bucket.url) == newest(place) == 2


@pytest.mark.slow
def test_a_bucket_that_has_gone_is_not_made_and_serves_again_once_it_is_back(bucket):
    save(bucket.url, 1, folder=(folder := CheckpointFolder(bucket.url, "job")))
    bucket.files.rm(bucket.name, recursive=True)
    with pytest.raises(OSError, match="bucket does not exist"):
        save(bucket.url, 2, folder=folder)
    assert not bucket.files.exists(bucket.name)
    bucket.files.mkdir(bucket.name)
    save(bucket.url, 3, folder=folder)
    assert newest(bucket.url) == 3


@pytest.mark.slow
def test_what_is_missing_is_refused_and_no_bucket_is_made(bucket, monkeypatch):
    def refusal(url):
        with pytest.raises(ConfigError, match="cannot be written") as raised:
            CheckpointFolder(url, "job").check()
        assert SECRET not in str(raised.value)
        return str(raised.value)

    assert "bucket does not exist" in refusal("s3://not-there/run")
    assert not bucket.files.exists("not-there")
    assert "takes no password" in refusal(f"s3://made-up:{SECRET}@{bucket.name}/run")

    rule = {"Effect": "Deny", "Principal": "*", "Action": "s3:PutObject"}
    policy = {"Statement": [rule | {"Resource": f"arn:aws:s3:::{bucket.name}/*"}]}
    bucket.files.call_s3("put_bucket_policy", Bucket=bucket.name, Policy=json.dumps(policy))
    assert re.search("Forbidden|Denied", refusal(bucket.url))

    fsspec.register_implementation("absent", "no_such_driver.Files", True, "Install absentfs")
    assert "Install absentfs" in refusal("absent://bucket/run")


def test_a_server_that_is_down_is_refused_unless_the_job_trains(bucket, monkeypatch, caplog):
    with nobody_listening() as address:
        for name, value in variables(f"http://127.0.0.1:{address.rpartition(':')[2]}").items():
            monkeypatch.setenv(name, value)
        monkeypatch.setattr("s3fs.S3FileSystem.retries", 1)
        with pytest.raises(ConfigError, match="Could not connect"):
            CheckpointFolder(bucket.url, "job").check()
        CheckpointFolder(bucket.url, "job").check(bear_outage_after=60)
    assert "does not answer; joining all the same" in caplog.text


def train(start, url, bucket, names, mode, steps):
    arguments = (len(names),) * 2, mode, calm, steps
    nodes = [
        start(with_s3, bucket.endpoint, node, url, name, *arguments, checkpoint_dir=bucket.url)
        for name in names
    ]
    return [each.recv() for each in nodes]


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_stored_checkpoint_opens_at_another_size_and_the_next_has_its_form(
    start, url, bucket, tmp_path
):
    """The archive has the objects that three ranks wrote to a bucket. It must never change."""
    with zipfile.ZipFile(Path(__file__).with_name("format_1_in_a_bucket.zip")) as archive:
        stored = {name: archive.read(name) for name in archive.namelist()}
    bucket.files.pipe({f"{bucket.url}/{name}": data for name, data in stored.items()})
    assert train(start, url, bucket, "ab", "sharded", 6) == [({-6}, [(4, 2)], [])] * 2

    new = sorted(set(bucket.keys()) - set(stored))
    assert [re.sub("[0-9a-f]{16}|(?<=_)[0-9a-f]{8}", "x", key) for key in new] == [
        f"commit-0000000006/{name}"
        for name in (
            *(".metadata", f".writer-{CheckpointFolder('.', 'job')._owner}_x", "__0_0.distcp"),
            *("__1_x_x.distcp", "__2_x_x.distcp", "asyncrdzv.json", "checksums.json"),
            *("layout.pt", "random.json"),
        )
    ]
    bucket.files.get(f"{bucket.url}/commit-0000000006/", f"{tmp_path}/copy/", recursive=True)
    manifest = json.loads((tmp_path / "copy/asyncrdzv.json").read_bytes())
    assert [*manifest] == [
        "format",
        "run_id",
        "commits",
        "fencing_token",
        "time",
        "finite",
        "files",
    ]
    assert manifest["format"] == 1
    dcp_to_torch_save(tmp_path / "copy", tmp_path / "all.pt")
    assert torch.load(tmp_path / "all.pt")["model"]["weight"].flatten().tolist() == [-6] * 12


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["copy", "no copy", "sharded"])
def test_a_job_goes_on_from_a_bucket(start, url, bucket, mode):
    assert train(start, url, bucket, "abc", mode, 4) == [({-4}, [(0, 3)], [])] * 3
    assert train(start, f"{url}-2", bucket, "xy", mode, 6) == [({-6}, [(4, 2)], [])] * 2
