"""Where the etcd program comes from."""

import hashlib
import json
import os
import sys
import tarfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from asyncrdzv import ConfigError, LocalEtcd, RendezvousError
from asyncrdzv._local import binary
from tests.cli.command import run_blocking

PROGRAM = "#!/bin/sh\necho not etcd at all\nexit 3\n"


def program(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(PROGRAM)
    path.chmod(0o755)
    return path


@pytest.fixture(autouse=True)
def bare_machine(monkeypatch, tmp_path):
    """No etcd anywhere, an empty cache, and a channel in a folder in place of conda-forge."""
    monkeypatch.delenv("ASYNCRDZV_ETCD", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(binary, "CHANNEL", (tmp_path / "channel").as_uri())


@pytest.fixture
def channel(tmp_path):
    index = {"name": "etcd", "version": "3.4.16", "build": "0", "build_number": 0, "depends": []}
    source = tmp_path / "source"
    program(source / "bin" / "etcd")
    (source / "info").mkdir()
    (source / "info" / "index.json").write_text(json.dumps(index))
    (source / "info" / "files").write_text("bin/etcd\n")
    archive = tmp_path / "channel" / "noarch" / "etcd-3.4.16-0.tar.bz2"
    archive.parent.mkdir(parents=True)
    with tarfile.open(archive, "w:bz2") as tar:
        for name in ("bin", "info"):
            tar.add(source / name, name)
    record = {**index, "sha256": hashlib.sha256(archive.read_bytes()).hexdigest()}
    archive.with_name("repodata.json").write_text(
        json.dumps({"info": {"subdir": "noarch"}, "packages": {archive.name: record}})
    )
    return archive


def test_the_variable_comes_before_path(monkeypatch, tmp_path):
    on_path, named = program(tmp_path / "bin" / "etcd"), program(tmp_path / "my etcd")
    assert binary.find_etcd() == str(on_path)
    monkeypatch.chdir(tmp_path)
    for typed in (str(named), " ~/my etcd ", "./my etcd"):
        monkeypatch.setenv("ASYNCRDZV_ETCD", typed)
        assert binary.find_etcd() == str(named)


def test_a_wrong_variable_is_named_and_not_passed_over(monkeypatch, tmp_path):
    program(tmp_path / "bin" / "etcd")
    monkeypatch.setenv("ASYNCRDZV_ETCD", str(tmp_path / "bin"))
    with pytest.raises(ConfigError, match=r"ASYNCRDZV_ETCD is .* not an executable file"):
        LocalEtcd().start()


def test_another_program_is_quoted(tmp_path):
    program(tmp_path / "bin" / "etcd")
    with pytest.raises(RendezvousError, match="exited with status 3: not etcd at all"):
        LocalEtcd().start()


def test_without_the_extra_the_error_gives_the_install_commands(monkeypatch):
    monkeypatch.setitem(sys.modules, "rattler", None)
    with pytest.raises(ConfigError, match=r"apt install etcd-server.*\[local\]"):
        LocalEtcd().start()


def test_installers_that_run_at_once_all_get_the_whole_program(channel):
    with ThreadPoolExecutor() as pool:
        (found,) = set(pool.map(lambda _: binary.find_etcd(), range(3)))
    assert Path(found).read_text() == PROGRAM
    assert os.access(found, os.X_OK)
    assert sorted(os.listdir(Path(found).parent)) == ["etcd", "etcd.lock"]
    channel.unlink()
    assert binary.find_etcd() == found


def test_a_failed_download_gives_the_install_commands_and_may_be_tried_again(channel):
    whole = channel.read_bytes()
    channel.write_bytes(whole[:50])
    with pytest.raises(RendezvousError, match=r"(?s)could not install etcd.*apt install"):
        binary.find_etcd()
    channel.write_bytes(whole)
    assert Path(binary.find_etcd()).read_text() == PROGRAM


def test_fetch_puts_it_where_a_machine_with_no_network_finds_it(channel, tmp_path):
    fetched = run_blocking("fetch", "~/bin")
    assert (fetched.code, fetched.out) == (0, f"{tmp_path}/bin/etcd\n")
    channel.unlink()
    assert binary.find_etcd() == fetched.out.strip()
    assert run_blocking("fetch").out == run_blocking("fetch", tmp_path / "bin").out == fetched.out

    (tmp_path / "etcd").mkdir()
    assert "is no program" in run_blocking("fetch", tmp_path).err
