"""Real processes that start cheaply, each with a pipe to the test."""

import asyncio
import contextlib
import logging
import multiprocessing.connection
import os
import signal
import traceback

import pytest
import torch
import torch.distributed as dist

from asyncrdzv import BlockingRendezvous
from asyncrdzv.torch._c10d import group as c10d_group
from tests.support import status_when

Failed = pytest.fail.Exception

PATIENCE = 90
#: A timeout for collectives that no test waits out: one that needed it would fail first.
LONG = 200

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["tests.torch.preloaded"])


class Node:
    """Runs `main(pipe, *args)`, and then sends what it returned or raised."""

    def __init__(self, main, *args, **kwargs):
        self._pipe, theirs = _context.Pipe()
        self._process = _context.Process(target=_run, args=(main, theirs, args, kwargs))
        self._process.start()
        theirs.close()

    def send(self, message=None):
        self._pipe.send(message)

    def next(self):
        assert self._pipe.poll(PATIENCE), "the node says nothing"
        return self._pipe.recv()

    def recv(self):
        if isinstance(message := self.next(), BaseException):
            raise AssertionError("the node failed") from message
        return message

    def signal(self, number):
        os.kill(self._process.pid, number)

    def signal_group(self, number):
        """As a scheduler does: its loader's workers get it too."""
        os.killpg(self._process.pid, number)

    def exit_code(self):
        self._process.join(PATIENCE)
        return self._process.exitcode

    def close(self):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.kill()
        self._process.join()
        self._pipe.close()


@contextlib.contextmanager
def starter():
    """Gives a function that starts a `Node`. At the end they are killed, with their children."""
    with contextlib.ExitStack() as stack:
        yield lambda *args, **kwargs: stack.enter_context(contextlib.closing(Node(*args, **kwargs)))


def job(url, least, most=None, **settings):
    settings = {"last_call": 60, "lease_ttl": 60} | settings
    return BlockingRendezvous(url, run_id="job", min_nodes=least, max_nodes=most, **settings)


def total(value, group=None):
    tensor = torch.tensor(float(value))
    dist.all_reduce(tensor, group=group)
    return tensor.item()


def let_messages_wait():
    """In a node: the default group's `send` and `recv` keep the timeout that it connects with."""
    c10d_group.connect_timeout = lambda timeout, _: timeout


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def _run(main, pipe, args, kwargs):
    os.setpgid(0, 0)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    torch.set_num_threads(1)
    try:
        outcome = main(pipe, *args, **kwargs)
    except BaseException as error:
        error.add_note(traceback.format_exc())
        # pytest's own failures do not survive pickling.
        outcome = AssertionError(*error.__notes__) if isinstance(error, Failed) else error
    pipe.send(outcome)


def warnings_logged():
    """In a node: a list that gets the text of each warning of asyncrdzv's from now on."""
    found = []
    handler = logging.Handler(logging.WARNING)
    handler.emit = lambda record: found.append(record.getMessage())
    logging.getLogger("asyncrdzv").addHandler(handler)
    return found


def until_status(url, holds):
    asyncio.run(status_when(url, holds))


def first_to_speak(nodes):
    by_pipe = {node._pipe: node for node in nodes}
    return by_pipe[multiprocessing.connection.wait(by_pipe, PATIENCE)[0]]
