"""Both trainers on storage that fails from step 4 to 7, and so for the checkpoint of step 6."""

import logging
import os
import resource
import sys
import threading
from pathlib import Path

import fsspec
import pytest
import torch.distributed as dist
from fsspec.implementations.local import LocalFileSystem

from asyncrdzv import BlockingRendezvous, ConfigError, Job
from asyncrdzv._adapters.saving import Saves
from asyncrdzv._runtime import bridge
from tests.torch.nodes import warnings_logged
from tests.torch.zygote import eventually
from tests.trainers import hugging_face_setups as hf
from tests.trainers import lightning_setups, stages


def llama(*where, **elastic):
    return hf.train(hf.language_model(), *where, **elastic)


SETUPS = {
    "hugging_face": llama,
    "hugging_face_fsdp": hf.fsdp,
    "hugging_face_shards": hf.fsdp_in_shards,
    "lightning": lightning_setups.fit,
    "lightning_fsdp": lightning_setups.fsdp,
    "lightning_whole": lightning_setups.fsdp_with_whole_checkpoints,
}


def full(folder):
    """Files may have only a few bytes. Returns the function that ends that."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (200, limits[1]))
    return lambda: resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def full_on_one(folder):
    return full(folder) if dist.get_rank() else lambda: None


def hung(folder, names=("",)):
    def audit(event, details):
        paths = [str(each) for each in details[:2] if str(each).startswith(folder)]
        uses = event in ("open", "os.mkdir", "os.rename")
        if uses and any(name in path for name in names for path in paths):
            back.wait()

    def end():
        back.set()
        _until_no_call_is_stuck()

    back = threading.Event()
    sys.addaudithook(audit)
    return end


def hung_in_a_write(folder):
    return hung(folder, ("config.json", ".ckpt"))


def hung_in_a_shard(folder):
    return hung(folder, ["__1_0.distcp"])


def hung_at_the_end(folder):
    return hung(folder, ["trainer_state.json", ".metadata"])


def hung_in_a_look(folder):
    """On rank 1, which raises no audit event."""
    back, stat = threading.Event(), os.stat

    def waiting(path, *args, **kwargs):
        if str(path).startswith(folder) and ".ckpt" in str(path):
            back.wait()
        return stat(path, *args, **kwargs)

    os.stat = waiting if dist.get_rank() else stat
    return lambda: (back.set(), _until_no_call_is_stuck())


def _until_no_call_is_stuck():
    eventually(lambda: all(each.name != "asyncrdzv-storage" for each in threading.enumerate()))


def whole_steps(folder):
    """The steps of the checkpoints that a restart would look at, and anything unfinished."""
    paths = [*Path(folder).glob("checkpoint-*"), *Path(folder).glob("elastic/*")]
    return sorted(each.name.split("-")[1].removesuffix(".ckpt").zfill(2) for each in paths)


def check(name, fault, folder, url):
    """With `url` the ranks regroup in their processes, and `status` tells of the checkpoints."""
    setup, folder, ends = SETUPS[name], f"{folder}/output", []

    def overdue():
        status = bridge.block(Job(url, "job").status())
        return status.checkpoint_time and [status.checkpoint_overdue]

    def at_step(step):
        if step == 4 and not ends:
            ends.append(globals()[fault](folder))
        if step == 7 and ends:
            ends.pop()()
            assert "03" in whole_steps(folder)
            dist.barrier()
        if url and step in (7, 10):
            eventually(lambda: overdue() == [step == 7])

    def rank(*_):
        logging.getLogger("asyncrdzv").propagate = False
        warnings = warnings_logged() if "full" in fault else _impatient()
        options = {"rendezvous": BlockingRendezvous(url, run_id="job", min_nodes=2)} if url else {}
        result = setup(folder, at_step, **options)
        assert any("step 6 was not saved" in each for each in warnings), warnings
        return result

    results = stages.in_forks(2, rank) if url else stages.on_ranks(2, rank)
    stages.same(results[0]["weights"], stages.undisturbed(setup, f"{folder}/..")["weights"])
    assert whole_steps(folder) == (["09", "12"] if "lightning" in name else ["12"])
    assert [each.name[-12:] for each in Path(folder).glob("last/*")] in ([], ["step=12.ckpt"])


class Uploads(LocalFileSystem):
    """A store under `uploads://`, whose checkpoints take long to write, or for ever."""

    protocol = "uploads"
    slow, down = threading.Event(), threading.Event()

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(str(path).removeprefix("uploads://"))

    def _open(self, path, mode="rb", **options):
        eventually(lambda: not self.down.is_set() or "w" not in mode)
        if "w" in mode and ".ckpt" in path and self.slow.is_set():
            probes = self.probes
            if self.breaks:
                self.down.set()
            eventually(lambda: Uploads.probes > probes + 6 or not self.slow.is_set())
        Uploads.probes += "w" in mode and ".probe" in path
        return super()._open(path, mode, **options)


def an_upload_is_given_up_only_if_the_store_hangs(folder, breaks):
    """Six probes last longer than the patience."""
    fsspec.register_implementation("uploads", Uploads)
    Uploads.breaks, Uploads.probes = breaks, 0

    def at_step(step):
        if step == 5:
            Uploads.slow.set()
        if step == 6:
            Uploads.slow.clear()
            Uploads.down.clear()
            _until_no_call_is_stuck()

    def rank():
        warnings = _impatient()
        lightning_setups.fit(f"uploads://{folder}", at_step)
        assert any("step 6 was not saved" in each for each in warnings) == breaks, warnings

    stages.on_ranks(1, rank)
    assert whole_steps(folder) == ["09", "12"], whole_steps(folder)


def _impatient():
    """A short timeout would also end the collectives of a busy machine. Returns the warnings."""
    real = Saves.__init__
    Saves.__init__ = lambda self, root, _, state: real(self, root, 4, state)
    return warnings_logged()


def no_url_becomes_a_folder(folder):
    os.chdir(folder)
    for url in "s3://bucket/run", Path("s3://bucket/run"), " S3://user:secret@bucket":
        with pytest.raises(ConfigError, match="a URL as output_dir") as raised:
            llama(url, stages.calm)
        assert "secret" not in str(raised.value)
    with pytest.raises(ConfigError, match="default_root_dir looks like a URL"):
        lightning_setups.fit(Path("s3://bucket/run"), stages.calm)
    assert not [name for name in os.listdir() if ":" in name]
