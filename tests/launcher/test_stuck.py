"""Workers that nothing but their launcher can get going again."""

import re
import sys
import time

import pytest

from tests.support import ROOT
from tests.torch.nccl_stand_in import WITH_GLOO
from tests.torch.nodes import LONG

WITH_TORCH = {"PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1"}


def start(launchers, nnodes, nproc, *arguments, restarts=2):
    flags = "--in-process", f"--nproc-per-node={nproc}", f"--max-restarts={restarts}"
    script = ["-m", "tests.launcher.stuck_training", *arguments]
    conf = "--rdzv-conf=last_call=60,lease_ttl=3"
    return launchers.start(nnodes, *flags, conf, "--no-standby", script=script, env=WITH_TORCH)


def starts(launcher):
    """The commits from which each worker has trained."""
    found = {}
    for pid, commit in re.findall(r"pid (\d+) trains from commit (\d+)", launcher.output):
        found.setdefault(pid, []).append(int(commit))
    return sorted(found.values())


@pytest.mark.slow
def test_workers_that_are_all_stuck_save_and_are_replaced_with_one_restart(launchers, tmp_path):
    launcher = start(launchers, 1, 3, "connects_to_the_dead", WITH_GLOO, LONG, tmp_path / "saved")
    launcher.wait_for_output("restart 2 of 2")
    assert launcher.status() == 0, launcher.output
    assert starts(launcher) == [[0]] * 3 + [[2]] * 3
    assert "in connects_to_the_dead: total(1, group)" in launcher.output
    assert launcher.output.count("was stuck in a broken round, and killed") == 2


def test_a_worker_that_holds_the_gil_is_replaced_though_it_is_the_last(launchers):
    launcher = start(launchers, 1, 1, "holds_the_gil", "gloo", 1)
    assert launcher.status() == 0, launcher.output
    assert starts(launcher) == [[0], [0]]
    assert "stopped answering" in launcher.output


@pytest.mark.parametrize(
    ("scene", "expected"),
    [
        ("sleeps_beside_the_dead", [[0], [0], [2], [2]]),
        ("works_beside_the_dead", [[0], [0, 2], [2]]),
    ],
)
@pytest.mark.slow
def test_the_last_survivor_is_replaced_only_if_it_does_no_work(
    launchers, tmp_path, scene, expected
):
    # The replacement of the dead one is a newcomer, and so makes nobody a straggler.
    launcher = start(launchers, 1, 2, scene, "gloo", 3, tmp_path / "saved")
    launcher.wait_for_output("restart 1 of 2")
    assert launcher.status() == 0, launcher.output
    assert starts(launcher) == expected


@pytest.mark.slow
def test_an_idle_worker_is_killed_only_after_the_timeout_and_not_replaced_after_the_run(
    launchers, tmp_path
):
    hosts = [start(launchers, "1:2", 1, "idles", "gloo", 12) for _ in range(2)]
    assert [each.status() for each in hosts] == [0, 0], launchers.outputs()
    assert time.time() - float((tmp_path / "idle").read_text()) > 12
    assert sorted(map(starts, hosts)) == [[[0]], [[0, 2]]]


@pytest.mark.parametrize("launcher", ["ours", "torchrun"])
@pytest.mark.slow
def test_with_restarts_a_crash_does_not_cost_the_shutdown_timeout(launchers, launcher):
    flags = ["--nproc-per-node=2", "--max-restarts=1", f"--shutdown-timeout={LONG}"]
    options = {"script": ["-m", "tests.launcher.saving_on_sigterm"], "env": WITH_TORCH}
    if launcher == "ours":
        flags.append("--no-standby")
    else:
        options["run"] = [sys.executable, "-m", "torch.distributed.run", "--rdzv-backend=asyncrdzv"]
    host = launchers.start(1, *flags, **options)
    host.wait_for_output("waits in NCCL for a lost peer")
    assert host.status() == 0, host.output
    assert (host.output.count("done"), host.output.count("saved")) == (2, 0)
