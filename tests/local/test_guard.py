"""A LocalEtcd ends with its parent, and with nothing else."""

import contextlib
import os
import signal
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import psutil
import pytest

PRELUDE = """
import atexit, os, signal, sys, threading
import asyncrdzv
from tests.local.probes import healthy
"""


@pytest.fixture
def parent(tmp_path):
    """Starts a script in a session of its own, whose temporary files go to `tmp_path`."""
    with contextlib.ExitStack() as stack:

        def start(script):
            process = subprocess.Popen(
                [sys.executable, "-W", "error", "-c", PRELUDE + textwrap.dedent(script)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
                cwd=Path(__file__).parents[2],
                env={**os.environ, "TMPDIR": str(tmp_path)},
                start_new_session=True,
            )
            stack.enter_context(process)
            stack.callback(process.kill)
            return process

        yield start


def ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def wait_until_ended(processes):
    deadline = time.monotonic() + 30
    while not all(map(ended, processes)):
        assert time.monotonic() < deadline, processes
        time.sleep(0.02)


@pytest.mark.parametrize("then", ["pass", "etcd.members[0].pause()"])
def test_sigkill_of_the_parent_ends_it_and_removes_its_folder(parent, tmp_path, then):
    process = parent(f"""
        etcd = asyncrdzv.LocalEtcd()
        thread = threading.Thread(target=etcd.start)
        thread.start()
        thread.join()
        {then}
        print("ready", flush=True)
        sys.stdin.read()
    """)
    assert process.stdout.readline() == "ready\n"
    children = psutil.Process(process.pid).children()
    assert len(children) == 3
    assert list(tmp_path.iterdir())
    os.killpg(process.pid, signal.SIGKILL)
    wait_until_ended(children)
    assert not list(tmp_path.iterdir())


def test_a_forked_child_that_outlives_the_parent_does_not_keep_it(parent):
    process = parent("""
        etcd = asyncrdzv.LocalEtcd().start()
        if os.fork() == 0:
            print(etcd.members[0].pid, flush=True)
        print(sys.stdin.readline(), end="")
    """)
    member = psutil.Process(int(process.stdout.readline()))
    process.kill()
    process.wait()
    wait_until_ended([member])
    assert process.communicate("the child lives\n")[0] == "the child lives\n"


def test_a_forked_childs_exit_does_not_stop_it(parent):
    process = parent("""
        with asyncrdzv.LocalEtcd() as etcd:
            if os.fork() == 0:
                etcd.members[0].kill()
                sys.exit()
            os.wait()
            print(healthy(etcd.members[0]), etcd.members[0]._handle.log.exists())
    """)
    assert process.communicate()[0] == "True True\n"


def test_ctrl_c_for_the_parents_group_does_not_reach_it(parent):
    process = parent("""
        signal.signal(signal.SIGINT, lambda *_: print("interrupted"))
        with asyncrdzv.LocalEtcd() as etcd:
            os.killpg(0, signal.SIGINT)
            print(healthy(etcd.members[0]), os.getpgid(etcd.members[0].pid) == os.getpgrp())
    """)
    assert process.communicate()[0] == "interrupted\nTrue False\n"


def test_exit_without_stop_leaves_nothing_and_comes_after_the_nodes(parent, tmp_path):
    process = parent("""
        @atexit.register
        def last():
            try:
                os.waitpid(-1, os.WNOHANG)
            except ChildProcessError:
                print("no children")

        from asyncrdzv._runtime import bridge

        async def leave():
            print("node", healthy(member))

        bridge.users.add(leave)
        atexit.register(lambda: bridge.block(leave()))
        (member,) = asyncrdzv.LocalEtcd().start().members
    """)
    assert process.communicate()[0] == "node True\nnode True\nno children\n"
    assert not list(tmp_path.iterdir())


def test_it_loads_neither_grpc_nor_torch(parent):
    process = parent("""
        with asyncrdzv.LocalEtcd():
            print({"grpc", "torch", "rattler"} & set(sys.modules))
    """)
    assert process.communicate()[0] == "set()\n"
