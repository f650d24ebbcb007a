"""The processes that wait to be the next workers."""

import sys
from types import SimpleNamespace

import anyio
import psutil
import pytest

from asyncrdzv._launcher import worker_group
from tests.launcher.launchers import WITHOUT_TORCH, lives
from tests.support import ROOT


def test_the_next_worker_is_the_standby_which_has_made_its_imports(launchers, tmp_path):
    (tmp_path / "heavy.py").write_text("import os\nRANK_AT_IMPORT = os.environ.get('RANK')")
    (tmp_path / "train.py").write_text(launchers.puppet[0].read_text())
    launcher = launchers.start(
        1, "--max-restarts=1", "--preload", "heavy, wave", script=["train.py", launchers.puppet[1]]
    )
    [first] = launchers.workers(launcher)

    [doomed] = launcher.standbys(1)
    doomed.kill()
    [standby] = launcher.standbys(1, but=[doomed])
    assert first.alive
    first.exit(3)

    [second] = launchers.workers(launcher)
    assert second.pid == standby.pid
    assert psutil.Process(second.pid).name() != "standby"
    assert second.run("sys.modules['heavy'].RANK_AT_IMPORT, 'wave' in sys.modules") == [None, True]
    [successor] = launcher.standbys(1)
    launchers.complete([second], launcher)
    assert not lives(successor)


async def test_no_successor_competes_with_a_worker_that_is_still_importing(monkeypatch):
    monkeypatch.setattr(worker_group, "_HEAD_START", 0)
    started = []

    def start_standby():
        child = SimpleNamespace(poll=lambda: None, ended=anyio.Event())
        started.append(SimpleNamespace(child=child, ready=anyio.Event(), follow=child.ended.wait))
        return started[-1]

    async with anyio.create_task_group() as tasks:
        worker = worker_group.StandbyPool(
            SimpleNamespace(start_standby=start_standby), tasks
        ).take()
        await anyio.wait_all_tasks_blocked()
        assert started == [worker]

        worker.ready.set()
        await anyio.wait_all_tasks_blocked()
        assert len(started) == 2
        tasks.cancel_scope.cancel()


def test_the_garbage_collector_overlooks_only_what_torch_has_made(launchers, tmp_path):
    (tmp_path / "torch").mkdir()
    for name in ("torch/__init__", "torch/distributed", "torch/_dynamo", "heavy"):
        (tmp_path / f"{name}.py").write_text("MADE = []")
    launcher = launchers.start(1, "--preload=heavy", env={"PYTHONPATH": f"{tmp_path}:{ROOT}"})
    [worker] = launchers.workers(launcher)

    seen = "any(each is sys.modules['{}'].MADE for each in __import__('gc').get_objects())"
    assert worker.run("__import__('gc').isenabled()")
    assert [worker.run(seen.format(name)) for name in ("torch", "heavy")] == [False, True]


@pytest.mark.parametrize("flags", [["--no-standby"], ["--no-python", sys.executable]], ids=str)
def test_without_standbys_a_worker_has_its_rank_from_its_start(launchers, flags):
    launcher = launchers.start(1, *flags)
    [worker] = launchers.workers(launcher)

    assert worker.process.environ()["RANK"] == "0"
    launchers.complete([worker], launcher)


def test_the_sites_own_customization_still_runs(launchers, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("THEIRS = True")
    path = f"{tmp_path}:{WITHOUT_TORCH['PYTHONPATH']}"
    [worker] = launchers.workers(launchers.start(1, env={"PYTHONPATH": path}))

    assert worker.run("sys.modules['sitecustomize'].THEIRS")
    assert worker.env["PYTHONPATH"] == path


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("import absent", "cannot import 'heavy': ModuleNotFoundError: No module named 'absent'"),
        (
            "import sys, types\n"
            "sys.modules['torch.cuda'] = types.SimpleNamespace(is_initialized=lambda: True)",
            "would hold a GPU, because importing 'heavy' has started CUDA",
        ),
    ],
    ids=["missing", "cuda"],
)
def test_a_bad_preload_is_refused_before_the_host_joins(launchers, tmp_path, source, message):
    (tmp_path / "heavy.py").write_text(source)
    launcher = launchers.start(1, "--preload=heavy", "-m", script=["train"])

    assert launcher.status() == 2
    assert message in launcher.output
    assert not launchers.history().rounds
