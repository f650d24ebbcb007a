"""Both trainers on storage that fails from step 4 to 7, and so for the checkpoint of step 6."""

import logging
import os
import resource
import shutil
import sys
import threading
from pathlib import Path

import pytest
import torch.distributed as dist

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
    "lightning": lightning_setups.fit,
    "lightning_fsdp": lightning_setups.fsdp,
}


def full(folder):
    """Files may have only a few bytes. Returns the function that ends that."""
    limits, usage = resource.getrlimit(resource.RLIMIT_FSIZE), shutil.disk_usage
    resource.setrlimit(resource.RLIMIT_FSIZE, (200, limits[1]))
    shutil.disk_usage = lambda path: usage(path)._replace(free=200)

    def end():
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        shutil.disk_usage = usage

    return end


def hung(folder, names=("",)):
    def audit(event, details):
        paths = [str(each) for each in details[:2] if str(each).startswith(folder)]
        uses = event in ("open", "os.mkdir", "os.rename")
        if uses and any(name in path for name in names for path in paths):
            back.wait()

    def end():
        back.set()
        eventually(lambda: all(each.name != "asyncrdzv-storage" for each in threading.enumerate()))

    back = threading.Event()
    sys.addaudithook(audit)
    return end


def hung_in_a_write(folder):
    return hung(folder, ("config.json", ".ckpt"))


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
        logging.getLogger("asyncrdzv").propagate, warnings = False, warnings_logged()
        if fault != "full":  # A short timeout would also end the collectives of a busy machine.
            real = Saves.__init__
            Saves.__init__ = lambda self, root, _, state: real(self, root, 4, state)
        options = {"rendezvous": BlockingRendezvous(url, run_id="job", min_nodes=2)} if url else {}
        result = setup(folder, at_step, **options)
        assert any("step 6 was not saved" in each for each in warnings), warnings
        return result

    results = stages.in_forks(2, rank) if url else stages.on_ranks(2, rank)
    stages.same(results[0]["weights"], stages.undisturbed(setup, f"{folder}/..")["weights"])
    assert whole_steps(folder) == (["09", "12"] if "lightning" in name else ["12"])
    assert [each.name[-12:] for each in Path(folder).glob("last/*")] in ([], ["step=12.ckpt"])


def no_url_becomes_a_folder(folder):
    os.chdir(folder)
    for url in "s3://bucket/run", Path("s3://bucket/run"), " S3://user:secret@bucket":
        with pytest.raises(ConfigError, match="a URL as output_dir") as raised:
            llama(url, stages.calm)
        assert "secret" not in str(raised.value)
    with pytest.raises(ConfigError, match="default_root_dir looks like a URL"):
        lightning_setups.fit(Path("s3://bucket/run"), stages.calm)
    assert not [name for name in os.listdir() if ":" in name]
