"""Runs the Python blocks of each page as one program."""

import os
import re
import sys

import pytest

from tests.support import CHECKS, ROOT, python

RUN_WITH_AWAIT = """
import ast, asyncio, sys
code = compile(sys.stdin.read(), sys.argv[1], "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
if awaiting := eval(code, {"__name__": "__main__"}):
    asyncio.run(awaiting)
"""
LAUNCHER = (
    "-m",
    "asyncrdzv._cli",
    "run",
    "--in-process",
    "--nproc-per-node=1",
    "--no-python",
    sys.executable,
)


def blocks(page):
    found = re.findall(r"^```python\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)
    return [block for block in found if not block.startswith("--8<--")]


PAGES = [page for page in sorted(ROOT.glob("docs/*.md")) if blocks(page)]


@pytest.mark.slow_except("orchestrators.md", "rendezvous.md", "training.md", "tutorial.md")
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_page_runs(page, url, tmp_path):
    options = {"env": os.environ | {"ASYNCRDZV_URL": url}, "cwd": tmp_path}
    launcher = LAUNCHER if page.name == "tutorial.md" else ()
    result = python(*launcher, "-c", RUN_WITH_AWAIT, page, input="\n".join(blocks(page)), **options)
    assert "Traceback" not in result.stderr
    assert not CHECKS.search(result.stderr)
