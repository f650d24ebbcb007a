"""The released examples run on today's code."""

import os
import re

import nbformat
import pytest
from nbclient import NotebookClient

from tests.compatibility.release import REPOSITORY
from tests.support import python


@pytest.fixture
def examples(released, monkeypatch, tmp_path):
    monkeypatch.setenv("PYTHONPATH", str(REPOSITORY))
    for name in ("IPYTHONDIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR"):
        monkeypatch.setenv(name, str(tmp_path))
    for name in ("MPLBACKEND", "ASYNCRDZV_URL"):
        monkeypatch.delenv(name, raising=False)
    folder = released.root / "examples"
    found = python("-c", "import asyncrdzv; print(asyncrdzv.__file__)", cwd=folder).stdout
    assert found.startswith(f"{REPOSITORY}{os.sep}")
    return folder


@pytest.mark.slow
def test_the_demo_and_its_trainer(examples):
    done = python(examples / "demo.py")
    assert "Traceback" not in done.stdout + done.stderr
    assert "done: one model, trained through a crash and an arrival" in done.stdout
    losses = [float(loss) for loss in re.findall(r"step +\d+  loss (\d+\.\d+)", done.stdout)]
    assert losses[-1] < losses[0] / 2


def test_the_supervisor(examples):
    done = python(examples / "supervisor.py", "gpt", "--workers=2", "--steps=6", "--crash-at=3")
    assert "Traceback" not in done.stdout + done.stderr
    assert "gpt: round 2: worker-1.0, worker-0.1" in done.stdout
    assert "gpt: finished" in done.stdout


@pytest.mark.slow
def test_the_notebook(examples, tmp_path):
    notebook = nbformat.read(examples / "notebook.ipynb", as_version=4)
    NotebookClient(notebook, timeout=120, resources={"metadata": {"path": tmp_path}}).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    printed = "".join(output.get("text", "") for output in outputs)
    assert "'worker-a' (rank 1) died" in printed
    assert re.findall(r"exited with (\S+)", printed) == ["-9", "0", "0", "0"]
