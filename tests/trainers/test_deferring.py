"""The writes of a save that has collectives in it, on one rank."""

import errno
import io
import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed.checkpoint as dcp

from asyncrdzv._adapters.deferring import Deferral
from asyncrdzv._adapters.saving import NotSavedError, Saves

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


@pytest.fixture
def deferral(tmp_path):
    return Deferral(Saves(str(tmp_path), 200, lambda: None), tmp_path / "saved")


def test_only_this_threads_writes_under_the_folder_wait(deferral, tmp_path):
    folder, real = tmp_path / "saved" / "epoch=1" / "step=2", (os.mkdir, os.stat, torch.save)
    with deferral:
        folder.mkdir(parents=True, exist_ok=True)
        torch.save(1, folder / "one")
        torch.save(2, tmp_path / "saved-elsewhere")
        torch.save(3, buffer := io.BytesIO())
        ThreadPoolExecutor().submit((tmp_path / "saved").mkdir).result()
        assert sorted(each.name for each in tmp_path.rglob("*")) == ["saved", "saved-elsewhere"]
        assert buffer.tell()
    assert torch.load(folder / "one") == 1
    assert (os.mkdir, os.stat, torch.save) == real


def test_shards_come_out_as_torch_writes_them(deferral, tmp_path):
    with deferral:
        dcp.save({"weight": torch.ones(2)}, checkpoint_id=tmp_path / "saved" / "shards")
    dcp.load(state := {"weight": torch.zeros(2)}, checkpoint_id=tmp_path / "saved" / "shards")
    assert state["weight"].tolist() == [1, 1]


def test_a_look_that_fails_fails_the_save_before_any_write(deferral, tmp_path, monkeypatch):
    def stat(path, *, real=os.stat, **options):
        if str(path).endswith(".metadata"):
            raise OSError(errno.ESTALE, "Stale file handle")
        return real(path, **options)

    monkeypatch.setattr(os, "stat", stat)
    with pytest.raises(NotSavedError, match="Stale file handle"), deferral:
        dcp.save({"weight": torch.ones(2)}, checkpoint_id=tmp_path / "saved" / "shards")
    assert not os.listdir(tmp_path)
