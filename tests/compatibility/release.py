"""The released commits, taken from git, and processes that run on them."""

import io
import os
import subprocess
import sys
import tarfile
from pathlib import Path

FIRST = "97a993cfe721664d407024e4d4a9159f39ccdb3f"
LATEST = "b9080226a0d0903353cd38c038dd08f9c3ab31ce"
REPOSITORY = Path(__file__).parents[2]

# The working directory comes before PYTHONPATH, and is usually today's checkout. Python runs this
# file as it starts, and it leaves no other place to find the package in.
_SITECUSTOMIZE = """\
import os, sys
from importlib.machinery import PathFinder

class Finder:
    @staticmethod
    def find_spec(name, path=None, target=None):
        if name == "asyncrdzv":
            return PathFinder.find_spec(name, [os.path.dirname(__file__)])

sys.meta_path.insert(0, Finder)
"""


class Release:
    """The files of a released commit, in `root`.

    A Python process whose environment is `env` imports `asyncrdzv` from there, wherever it is
    started, and so do its children. Tests get one from `released` or `latest_release`.
    """

    def __init__(self, root, commit=FIRST):
        self.root = Path(root)
        archive = subprocess.run(["git", "archive", commit], cwd=REPOSITORY, capture_output=True)
        assert not archive.returncode, (
            f"these tests need commit {commit}; in a shallow clone, run `git fetch --unshallow`\n"
            f"{archive.stderr.decode()}"
        )
        with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
            # Python 3.11 has filters only from 3.11.4 on.
            files.extraction_filter = getattr(tarfile, "data_filter", None)
            files.extractall(self.root)
        (self.root / "sitecustomize.py").write_text(_SITECUSTOMIZE)

    @property
    def env(self):
        return {**os.environ, "PYTHONPATH": str(self.root)}

    def python(self, *arguments, **options):
        """Run Python on the released code, and return what it printed. It must succeed."""
        command = [sys.executable, *map(str, arguments)]
        done = subprocess.run(command, env=self.env, capture_output=True, text=True, **options)
        assert not done.returncode, done.stdout + done.stderr
        return done.stdout
