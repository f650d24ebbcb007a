"""Runs the checks in `checks.py`, each in a process that has the frameworks imported."""

import ast
from pathlib import Path

import pytest

SOURCE = Path(__file__).with_name("checks.py").read_text()
CHECKS = [
    node.name
    for node in ast.parse(SOURCE).body
    if isinstance(node, ast.FunctionDef) and not node.name.startswith("_")
]


@pytest.mark.parametrize("check", CHECKS)
def test_that(new_job, check):
    job = new_job(None)
    code = f"from tests.trainers.checks import *; {check}({str(job.folder)!r}, {job.url!r})"
    assert job.run("check", code).wait() == 0, job.outputs()
