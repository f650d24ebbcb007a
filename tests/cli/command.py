"""Runs the command: in this process, which is cheap, or in one of its own."""

import asyncio
import contextlib
import io
import subprocess
import sys
from typing import NamedTuple

from asyncrdzv._cli import main

COMMAND = [sys.executable, "-m", "asyncrdzv._cli"]


class Result(NamedTuple):
    code: int
    out: str
    err: str

    @property
    def rows(self):
        return [" ".join(line.split()) for line in self.out.splitlines()]


def run_blocking(*argv):
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        try:
            code = main([str(each) for each in argv])
        except SystemExit as exit:
            code = exit.code
    return Result(code, out.getvalue(), err.getvalue())


async def run(*argv):
    return await asyncio.to_thread(run_blocking, *argv)


@contextlib.contextmanager
def started(*argv, **options):
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True} | options
    with subprocess.Popen([*COMMAND, *map(str, argv)], **options) as process:
        try:
            yield process
        finally:
            process.kill()
