"""Agents of torchrun share a job with those of any release. Ranks of `run_elastic` do not."""

import contextlib
import importlib.util
import os
import signal
from pathlib import Path
from unittest import mock

import pytest

from tests.compatibility.release import REPOSITORY
from tests.torch.torchrun.agents import Agents
from tests.torch.zygote import Zygote, eventually

TRAINER = Path(__file__).with_name("trainer.py").read_text()
SAY_WHICH = "import asyncrdzv; print('running', asyncrdzv.__file__)"
EITHER_FIRST = pytest.mark.parametrize(
    ("first", "other"), [("released", "today"), ("today", "released")]
)


class Sides:
    """Stands in for a zygote, and starts each process on the code that its SIDE names."""

    def __init__(self, zygotes, roots):
        self._zygotes, self._roots = zygotes, roots

    def start(self, code, *args, stem, env):
        process = self._zygotes[env["SIDE"]].start(code, *args, stem=stem, env=env)
        process.wait_for_output(f"running {self._roots[env['SIDE']]}/asyncrdzv/")
        return process


@pytest.fixture(scope="module")
def sides(any_release):
    released = any_release
    spec = importlib.util.spec_from_file_location("old", released.root / "tests/torch/zygote.py")
    spec.loader.exec_module(old := importlib.util.module_from_spec(spec))
    with contextlib.ExitStack() as stack:
        zygotes = {"today": stack.enter_context(Zygote())}
        with mock.patch.dict(os.environ, released.env):
            zygotes["released"] = stack.enter_context(old.Zygote())
        yield Sides(zygotes, {"today": REPOSITORY, "released": released.root})


@pytest.fixture
def trainer(sides, url, tmp_path):
    with contextlib.ExitStack() as stack:

        def start(name, side):
            env = {"SIDE": side, "STOP_FILE": str(tmp_path / "stop")}
            process = sides.start(TRAINER, url, name, stem=tmp_path / name, env=env)
            stack.callback(process.send_signal, signal.SIGKILL)
            return process

        yield start


@pytest.mark.slow
@EITHER_FIRST
def test_a_newcomer_of_another_release_is_refused_and_the_job_trains_on(
    trainer, tmp_path, first, other
):
    a = trainer("a", first)
    a.wait_for_output("trained in round 1 with 1 ranks")
    b = trainer("b", other)
    assert b.wait() == 1
    assert "upgrade asyncrdzv" in b.output.splitlines()[-1]
    assert "ranks hold the state" not in b.output
    assert ("refuses 'b', of another training protocol" in a.output) == (first == "today")

    c = trainer("c", first)
    c.wait_for_output("2 ranks hold the state of a\n")
    (tmp_path / "stop").touch()
    assert [a.wait(), c.wait()] == [0, 0], a.output + c.output
    assert a.output.partition("ended at step")[2] == c.output.partition("ended at step")[2] != ""


@pytest.mark.slow_except("latest-today-released")
@EITHER_FIRST
def test_torchrun_agents_form_restart_shrink_and_finish_together(
    sides, url, tmp_path, first, other
):
    with contextlib.closing(Agents(sides, tmp_path, url)) as agents:

        def start(name, side):
            conf = f"node_id={name},last_call=600,lease_ttl=600"
            return agents.start(
                "2:3", conf=conf, max_restarts=1, prelude=SAY_WHICH, env={"SIDE": side}
            )

        a = start("a", first)
        eventually(lambda: agents.status().coordinator == "a", agents.outputs)
        b, c = start("b", other), start("c", other)
        workers = agents.world(a, b, c)
        assert [worker.rank for worker in workers] == [0, 1, 2]

        workers[1].exit(1)
        agents.world(a, b, c)

        c.send_signal(signal.SIGKILL)
        agents.complete(agents.world(a, b), a, b)
        assert agents.status().state == "absent"
