"""examples/rollouts.py, with real workers."""

import re

import pytest

from tests.support import ROOT, python


@pytest.mark.slow
def test_workers_use_only_whole_versions_and_the_trainer_outlasts_them():
    done = python(ROOT / "examples/rollouts.py")
    assert "Traceback" not in done.stdout + done.stderr
    trained = re.findall(r"^trained (version .*)", done.stdout, re.MULTILINE)
    assert [int(each.split()[1]) for each in trained] == list(range(1, len(trained) + 1))
    before, after = done.stdout.split("killing a worker\n")
    for part, reached in (before, ["1", "2"]), (after, ["2", "1"]):
        assert re.findall(r"reaches (\d) of the workers", part) == reached
        used = re.findall(r"actions on (version .*)", part)
        assert set(used) <= set(trained)
    assert used
    assert "trained version" in after
