"""Runs the checks in three files, each in a process that has the frameworks imported."""

import ast
from pathlib import Path

import pytest

CHECKS = [
    (module, node.name)
    for module in ("checks", "fine_tuning_checks", "stream_checks")
    for node in ast.parse(Path(__file__).with_name(f"{module}.py").read_text()).body
    if isinstance(node, ast.FunctionDef) and not node.name.startswith("_")
]


@pytest.mark.parametrize(("module", "check"), CHECKS, ids=[check for _, check in CHECKS])
def test_that(new_job, module, check):
    job = new_job(None)
    job.check(f"from tests.trainers.{module} import *; {check}({str(job.folder)!r}, {job.url!r})")
