"""The other tests here prove nothing unless their processes run the code that they claim to."""

from pathlib import Path

import asyncrdzv
from tests.compatibility.release import REPOSITORY

WHERE = "import asyncrdzv.errors as module; print(module.__file__)"


def test_a_process_and_its_child_import_the_release_even_from_within_the_checkout(released):
    parent = f"{WHERE}; import subprocess, sys; subprocess.run([sys.executable, '-c', {WHERE!r}])"
    printed = released.python("-c", parent, cwd=REPOSITORY)
    assert printed.splitlines() == [str(released.root / "asyncrdzv/errors.py")] * 2


async def test_a_node_runs_the_release_only_if_asked_to(url, spawn, released):
    old, new = await spawn(url, "old", release=released), await spawn(url, "new")
    assert Path(await old.run("asyncrdzv.__file__")).is_relative_to(released.root)
    assert await new.run("asyncrdzv.__file__") == asyncrdzv.__file__
    assert Path(asyncrdzv.__file__).is_relative_to(REPOSITORY)
