"""Signals, and that nothing outlives the launcher."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from tests.launcher.launchers import lives
from tests.support import ROOT
from tests.torch.zygote import eventually

STUBBORN_CHILD = """subprocess.Popen(['sh', '-c', 'trap "" TERM; sleep 600']).pid"""
AS_PID_1 = ["unshare", "--pid", "--fork", "--kill-child", "--mount-proc"]


@pytest.mark.parametrize("flags", [[], ["--in-process", "--no-python", sys.executable]], ids=str)
def test_nothing_outlives_a_killed_launcher(launchers, flags):
    launcher = launchers.start(1, "--nproc-per-node=2", *flags)
    busy, stopped = launchers.workers(launcher, 2)
    [guard] = [each for each in launcher.family() if each.name() == "sh"]
    guard.kill()
    eventually(lambda: any(each.name() == "sh" and each != guard for each in launcher.family()))
    grandchild = psutil.Process(busy.run(STUBBORN_CHILD))
    stopped.process.suspend()
    family = launcher.family()
    assert grandchild in family

    launcher.kill()

    eventually(lambda: not any(map(lives, family)))
    assert not Path(busy.env["TORCHELASTIC_ERROR_FILE"]).parent.exists()


def test_what_a_failed_worker_has_started_ends_with_it(launchers):
    launcher = launchers.start(1, "--max-restarts=1")
    [worker] = launchers.workers(launcher)
    grandchild = psutil.Process(worker.run(STUBBORN_CHILD))

    worker.exit(1)

    eventually(lambda: not lives(grandchild))
    launchers.complete(launchers.workers(launcher), launcher)


def test_a_signal_is_passed_on_and_a_worker_that_ignores_it_is_killed(launchers):
    flags = "--nproc-per-node=2", "--signals-to-handle=term, SIGUSR1", "--shutdown-timeout=1"
    launcher = launchers.start(1, *flags, "--rdzv-conf=host=a")
    polite, deaf = launchers.workers(launcher, 2)
    polite.run("signal.signal(signal.SIGUSR1, lambda *_: (print('saved'), sys.exit(0)))")
    deaf.run("signal.signal(signal.SIGUSR1, signal.SIG_IGN)")

    launcher.send_signal(signal.SIGUSR1)

    assert launcher.status() == 128 + signal.SIGUSR1
    assert "saved" in launcher.output
    assert not deaf.alive
    assert launchers.endings() == [("preempted", "a")]


@pytest.fixture
def pid_namespaces():
    if sys.platform != "linux" or subprocess.run([*AS_PID_1, "true"]).returncode:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs a PID namespace")


@pytest.mark.parametrize(
    "launcher", ["asyncrdzv run", pytest.param("torchrun", marks=pytest.mark.slow)]
)
def test_as_pid_1_it_obeys_sigterm_before_the_first_round(launchers, pid_namespaces, launcher):
    torchrun = {
        "run": [sys.executable, "-m", "torch.distributed.run", "--rdzv-backend=asyncrdzv"],
        "env": {"PYTHONPATH": str(ROOT)},
    }
    parent = launchers.start(2, before=AS_PID_1, **(torchrun if launcher == "torchrun" else {}))
    launchers.status_when(lambda status: status.spares)

    psutil.Process(parent.pid).children()[0].terminate()

    assert parent.status() == (1 if launcher == "torchrun" else 143), parent.output
    launchers.status_when(lambda status: status.state == "absent")


def test_as_pid_1_it_reaps_orphans(launchers, pid_namespaces, tmp_path):
    script = "(sleep 600 &); touch started; sleep 600"
    parent = launchers.start(1, "--no-python", before=AS_PID_1, script=["sh", "-c", script])
    eventually((tmp_path / "started").exists)
    [first] = psutil.Process(parent.pid).children()
    [orphan] = eventually(lambda: [each for each in first.children() if each.name() == "sleep"])

    orphan.kill()

    eventually(lambda: not psutil.pid_exists(orphan.pid))
