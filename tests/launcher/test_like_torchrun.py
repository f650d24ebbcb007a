"""The launcher beside torchrun itself."""

import json
import re
import shutil
import sys
from pathlib import Path

import pytest

from tests.launcher.launchers import RUN, WITHOUT_TORCH
from tests.support import ROOT, python

INTROSPECT = Path(__file__).with_name("introspect.py")
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--rdzv-backend=asyncrdzv"]
WITH_TORCH = {"PYTHONPATH": str(ROOT)}
#: These are new in each run.
FRESH = "MASTER_PORT", "TORCHELASTIC_ERROR_FILE", "LAUNCHER"


def what_it_saw(folder, rank):
    seen, warm = json.loads((folder / f"{rank}.json").read_text())
    seen["environ"] |= {name: "..." for name in FRESH if name in seen["environ"]}
    return seen, warm


def own_traceback(output):
    return re.search(r"(?ms)^[^\n]*Traceback.*?ValueError: as planned", output)[0]


@pytest.mark.slow
def test_a_script_cannot_tell_which_launcher_has_started_it(launchers, tmp_path):
    script = [INTROSPECT, "--nnodes", "two words", "${local_rank}", ""]
    found = []
    for run in (TORCHRUN, RUN):
        env = WITH_TORCH | {"WITH_A_GROUP": "1"}
        launcher = launchers.start(1, "--nproc_per_node=2", script=script, run=run, env=env)
        assert launcher.status() == 1
        found.append(([what_it_saw(tmp_path, rank) for rank in (0, 1)], launcher.output))

    (theirs, their_output), (ours, our_output) = found
    assert ours == [(seen, True) for seen, _ in theirs]
    assert own_traceback(our_output) == own_traceback(their_output)
    assert our_output.endswith("ValueError: as planned\n")


def test_a_module_runs_as_under_python_m(launchers, tmp_path):
    (tmp_path / "package").mkdir()
    shutil.copy(INTROSPECT, tmp_path / "package")
    launcher = launchers.start(1, "-m", script=["package.introspect", "-x"])
    assert launcher.status() == 1
    ours, _ = what_it_saw(tmp_path, 0)

    options = {"env": ours["environ"] | WITHOUT_TORCH, "cwd": tmp_path, "start_new_session": True}
    plain = python("-u", "-m", "package.introspect", "-x", check=False, **options)

    assert ours == what_it_saw(tmp_path, 0)[0]
    assert own_traceback(launcher.output) == own_traceback(plain.stderr)


@pytest.mark.slow
def test_a_launcher_and_a_torchrun_agent_share_a_job(launchers):
    ours = launchers.start(2, "--rdzv-conf=host=b")
    theirs = launchers.start(
        2, "--rdzv-conf=host=a", "--nproc-per-node=2", run=TORCHRUN, env=WITH_TORCH
    )
    workers = launchers.workers(theirs, 2) + launchers.workers(ours)

    assert [w.env["RANK"] + w.env["WORLD_SIZE"] for w in workers] == ["03", "13", "23"]
    assert len({worker.env["MASTER_PORT"] for worker in workers}) == 1
    launchers.complete(workers, theirs, ours)
    assert launchers.endings() == [("finished", "")]
