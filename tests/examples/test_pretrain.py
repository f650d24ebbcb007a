"""examples/pretrain_gpt.py, which is stopped and goes on from its checkpoint."""

import os
import re
import runpy
import sys

import pytest

from tests.support import ROOT
from tests.torch.nodes import starter


def pretrain(pipe, url, folder, steps):
    os.environ |= {"ASYNCRDZV_URL": url, "ASYNCRDZV_RUN_ID": "gpt", "ASYNCRDZV_NNODES": "1:1"}
    files = [str(path) for path in sorted(folder.glob("*.txt"))]
    sys.argv[1:] = [*files, f"--steps={steps}", f"--checkpoints={folder / 'saved'}"]
    with (folder / "output").open("a") as sys.stdout:
        return runpy.run_path(str(ROOT / "examples/pretrain_gpt.py"))["state"].stream.state_dict()


@pytest.mark.slow
def test_it_learns_its_files_and_goes_on_from_its_checkpoint(url, tmp_path):
    for name in "abc":
        (tmp_path / f"{name}.txt").write_text(f"{name} is for the quick brown fox\n\n" * 1500)
    with starter() as start:
        for steps in 20, 40:
            saved = start(pretrain, f"{url}/{steps}", tmp_path, steps).recv()
    losses = re.findall(r"step (\d+) on 1 ranks: loss (.*)", (tmp_path / "output").read_text())
    assert [step for step, _ in losses] == ["20", "40"]
    assert float(losses[1][1]) < min(float(losses[0][1]), 1.5)
    assert sum(row[3] for row in saved["places"]) == 40 * 32
