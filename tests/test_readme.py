"""The README's examples run as written, outside the checkout, where the package is installed."""

import os
import re
import shutil
import site
import subprocess
import sys
import venv
from pathlib import Path

import pytest

from tests.support import CHECKS, ROOT, python
from tests.test_docs import RUN_WITH_AWAIT

README = (ROOT / "README.md").read_text()
#: What a reader has before the README changes a line of it.
TRAINERS_SCRIPT = """
import torch
import transformers

config = transformers.GPT2Config(n_layer=1, n_head=1, n_embd=4, n_positions=4, vocab_size=8)
model = transformers.GPT2LMHeadModel(config)
args = transformers.TrainingArguments("out", num_train_epochs=1, disable_tqdm=True)
dataset = [{"input_ids": row, "labels": row} for row in torch.randint(8, (128, 4))]
CHANGED
print(f"trained for {trainer.state.global_step} steps")
"""
DDP_SCRIPT = """
import torch.distributed as dist

dist.init_process_group("gloo")
print(f"rank {dist.get_rank()} of {dist.get_world_size()}")
dist.destroy_process_group()
"""


def blocks(language):
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```", README)


ORCHESTRATOR, NOTEBOOK, TRAINING_SCRIPT = blocks("python")


class Installation:
    """An environment that borrows this one's dependencies, but not its editable install."""

    def __init__(self, folder, source):
        self.folder, project, pip = folder, folder / "project", ("-m", "pip", "-q")
        shutil.copytree(ROOT / "asyncrdzv", project / "asyncrdzv")
        for name in ("pyproject.toml", "README.md", ".gitignore"):
            shutil.copy(ROOT / name, project)
        if source == "wheel":
            python(*pip, "wheel", "--no-deps", "--no-build-isolation", project, cwd=folder)
            (target,) = folder.glob("*.whl")
        else:
            author = "-c user.name=test -c user.email=test@test"
            self.run(f"cd project && git init && git add . && git {author} commit -m.")
            target = f"git+{project.as_uri()}"
        venv.create(folder / "env")
        (self.packages,) = folder.glob("env/lib/*/site-packages")
        flags = "--no-deps", "--no-build-isolation", "--target", self.packages
        python(*pip, "install", *flags, target)
        (self.packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))

    def run(self, command):
        env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        env["PATH"] = os.pathsep.join([str(self.folder / "env/bin"), env["PATH"]])
        result = subprocess.run(
            command, shell=True, cwd=self.folder, env=env, capture_output=True, text=True
        )
        assert result.returncode == 0, result.stderr
        assert "WARNING asyncrdzv" not in result.stderr
        assert "--max-restarts" not in result.stderr
        return result.stdout

    def launch(self, command, script, url):
        """Run a command of the README, with the test's etcd for the one on a fixed port."""
        program, *_, name = command.split()
        (self.folder / name).write_text(script)
        # Each command's own first line would start the tests' Python.
        ours = self.packages / "bin" / program
        path = ours if program == "asyncrdzv" else Path(sys.executable).with_name(program)
        return self.run(command.replace(program, f"python {path}", 1).replace("localhost", url))


@pytest.mark.parametrize("source", ["wheel", pytest.param("git", marks=pytest.mark.slow)])
def test_the_orchestrator(source, tmp_path):
    installed = Installation(tmp_path, source)
    example = ORCHESTRATOR + "import asyncrdzv; print(asyncrdzv.__path__[0])"
    (tmp_path / "hello.py").write_text(example)

    *lines, home = installed.run("python -Werror hello.py").splitlines()

    heard = "heard [b'hello from 0', b'hello from 1']"
    assert sorted(lines) == [f"rank 0 of 2 {heard}", f"rank 1 of 2 {heard}"]
    assert home == str(installed.packages / "asyncrdzv")
    assert (installed.packages / "asyncrdzv/py.typed").exists()


@pytest.mark.slow
def test_the_notebook(tmp_path):
    result = python("-c", RUN_WITH_AWAIT, "README", input=NOTEBOOK, cwd=tmp_path)

    assert float(result.stdout) ** 2 < 0.1
    assert not CHECKS.search(result.stderr)


@pytest.mark.slow
def test_the_three_ways_to_train(tmp_path, url):
    installed = Installation(tmp_path, "wheel")
    in_process, ours, torchrun = "".join(blocks("sh")[1:]).splitlines()
    [diff] = blocks("diff")
    changed = "\n".join(line[1:] for line in diff.splitlines() if not line.startswith("-"))
    trainer = TRAINERS_SCRIPT.replace("CHANGED", changed)

    assert installed.launch(torchrun, DDP_SCRIPT, url) == "rank 0 of 1\n"
    assert installed.launch(in_process, TRAINING_SCRIPT, url) == "trained for 100 steps\n"
    assert installed.launch(ours, trainer, url).endswith("trained for 2 steps\n")
