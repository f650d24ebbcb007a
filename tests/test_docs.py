"""Runs the Python blocks of each page as one program, and installs the package as a user would."""

import os
import re
import shutil
import site
import subprocess
import sys
import venv

import pytest

from tests.support import ROOT, python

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


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_page_runs(page, url, tmp_path):
    options = {"env": os.environ | {"ASYNCRDZV_URL": url}, "cwd": tmp_path}
    launcher = LAUNCHER if page.name == "launcher.md" else ()
    result = python(*launcher, "-c", RUN_WITH_AWAIT, page, input="\n".join(blocks(page)), **options)
    assert "Traceback" not in result.stderr


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_readmes_first_example_runs_where_the_package_is_installed(source, tmp_path):
    def run(*command, cwd=tmp_path):
        result = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        return result.stdout

    project, pip = tmp_path / "project", ("-m", "pip", "-q")
    shutil.copytree(ROOT / "asyncrdzv", project / "asyncrdzv")
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, project)
    if source == "wheel":
        python(*pip, "wheel", "--no-deps", "--no-build-isolation", project, cwd=tmp_path)
        (target,) = tmp_path.glob("*.whl")
    else:
        run("git", "init", cwd=project)
        run("git", "add", ".", cwd=project)
        run(
            "git",
            "-c",
            "user.name=test",
            "-c",
            "user.email=test@test",
            "commit",
            "-m.",
            cwd=project,
        )
        target = f"git+{project.as_uri()}"

    # The new environment borrows this one's dependencies, but not its editable install.
    venv.create(tmp_path / "env")
    (packages,) = tmp_path.glob("env/lib/*/site-packages")
    python(*pip, "install", "--no-deps", "--no-build-isolation", "--target", packages, target)
    (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    example = blocks(ROOT / "README.md")[0] + "import asyncrdzv; print(asyncrdzv.__path__[0])"
    *lines, home = run(tmp_path / "env/bin/python", "-Werror", "-c", example).splitlines()
    heard = "heard [b'hello from 0', b'hello from 1']"
    assert sorted(lines) == [f"rank 0 of 2 {heard}", f"rank 1 of 2 {heard}"]
    assert home == str(packages / "asyncrdzv")
    assert (packages / "asyncrdzv/py.typed").exists()
