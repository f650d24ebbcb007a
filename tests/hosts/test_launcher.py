"""Two hosts with two workers each, under `asyncrdzv run`, through one fault after another."""

import contextlib
import json
import os
import signal

import psutil
import pytest
import torch

from tests.hosts import launched_training
from tests.hosts.journal import Journal
from tests.launcher.launchers import Launchers, lives
from tests.support import ROOT, python
from tests.torch.zygote import eventually

CLI = "-m", "asyncrdzv._cli"


@pytest.mark.slow
@pytest.mark.parametrize(
    "mode",
    [pytest.param("--role=default", marks=pytest.mark.slow), "--in-process"],
    ids=["restarts", "in-process"],
)
def test_training_comes_through_every_fault_with_an_undisturbed_runs_weights(site, tmp_path, mode):
    journal, hosts = Journal(tmp_path / "journal"), dict(zip("abc", site.hosts("abc"), strict=True))
    in_process, since = mode == "--in-process", 0

    def start(name):
        # Standbys would double the imports, which are most of this test's cost.
        flags = mode, "--nproc-per-node=2", "--max-restarts=3", "--no-standby"
        conf = f"--rdzv-conf=host={name},last_call=60,unreachable_timeout=2"
        script = launched_training.__file__, tmp_path, mode
        env = {"PYTHONPATH": str(ROOT), "LAUNCHER": name, "GLOO_SOCKET_IFNAME": "eth0"}
        return launchers.start(
            "1:2", *flags, conf, script=script, env=env, before=hosts[name].command()
        )

    def world(names):
        """Wait until just these hosts train. Returns their workers' pids."""
        nonlocal since
        size = 2 * len(names)

        def trains():
            latest = {each.rank: each for each in journal.read("trains", since, size=size)}
            places = [(latest[r].node, latest[r].local) for r in sorted(latest)]
            return sorted(places) == [(n, r) for n in names for r in (0, 1)] and (latest, places)

        latest, places = eventually(trains, launchers.outputs)
        since = max(each.time for each in latest.values())
        assert [local for _, local in places] == [0, 1] * len(names)
        assert places[0][0] == places[1][0]
        return {(each.node, each.local): each.pid for each in latest.values()}

    def command(*words):
        return hosts["a"].call(python, *CLI, *words, "--url", site.url, "--json").stdout

    with contextlib.closing(Launchers(tmp_path, site.url)) as launchers:
        a, b = start("a"), start("b")
        first = world("ab")

        os.kill(first["b", 0], signal.SIGKILL)
        second = world("ab")
        (tmp_path / f"hang-{second['b', 1]}").touch()
        third = world("ab")
        assert not psutil.pid_exists(second["b", 1])

        family = b.family()
        b.kill()
        world("a")
        eventually(lambda: not any(map(lives, family)))
        c = start("c")
        world("ac")
        with site.unplug(hosts["c"]):
            last = world("a")
            if not in_process:  # Its return would cost four more imports.
                c.kill()
        if in_process:
            world("ac")
            assert (second["b", 1], third["b", 0]) == (first["b", 1], second["b", 0])
            assert last == {place: pid for place, pid in first.items() if place[0] == "a"}
            command("drain", "job", json.loads(command("status", "job"))["nodes"][-1]["node_id"])
            world("a")
            assert c.status() == 143

        (tmp_path / "stop").touch()
        assert a.status() == 0, launchers.outputs()
        rounds = json.loads(command("history", "job"))["rounds"]

    ends = journal.read("end")
    assert len(ends) == 2
    for end in ends:
        expected = launched_training.undisturbed(end.steps)
        torch.testing.assert_close(expected.new_tensor(end.weights), expected, rtol=0, atol=1e-12)
    causes = [(e["reason"], e["host"]) for past in rounds for e in past["endings"][:1]]
    if in_process:
        told = [each for each in causes if each[0] != "arrived"]
        assert told == [
            ("died", "b"),
            ("hung", "b"),
            ("died", "b"),
            ("unreachable", "c"),
            ("drained", "c"),
            ("finished", ""),
        ]
    else:
        assert causes[1][0] == "error"  # On whichever host a collective has timed out first.
        assert causes[:1] + causes[2:] == [
            ("died", "b"),
            ("died", "b"),
            ("arrived", "c"),
            ("unreachable", "c"),
            ("finished", ""),
        ]
