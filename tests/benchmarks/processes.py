"""Objects in forked processes, which start with torch and asyncrdzv imported.

A process that forks must have no threads, and must never have used grpc.
"""

import contextlib
import ctypes
import multiprocessing
import os
import signal
import socket
import time

_PR_SET_PDEATHSIG = 1
_libc = ctypes.CDLL(None)

#: CLOCK_MONOTONIC, which all processes of a machine share.
now = time.monotonic

#: How long a round is left alone before one of its nodes is killed.
SETTLE = 0.5


class Failure(Exception):
    """A contender raised, timed out or gave a wrong answer. The text goes on the page."""


def end_with_parent():
    _libc.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def sleep_until(moment):
    time.sleep(max(moment - now(), 0))


def starting_gun(processes):
    """A moment by which so many processes will have read their orders."""
    return now() + 0.03 + 0.002 * processes


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def check_world(places, size):
    """`places` has each node's (rank, world size)."""
    if sorted(places) != [(rank, size) for rank in range(size)]:
        sizes = sorted({world for _, world in places})
        raise Failure("wrong ranks" if sizes == [size] else f"split: worlds of {sizes}")


class Remote:
    """`make(*args)` in a process of its own, which runs the methods that it is sent."""

    def __init__(self, make, *args):
        self._pipe, theirs = multiprocessing.Pipe()
        self.pid = os.fork()
        if not self.pid:
            try:
                end_with_parent()
                _serve(theirs, make, args)
            finally:
                os._exit(1)
        theirs.close()

    def send(self, method, *args):
        self._pipe.send((method, args))

    def call(self, method, *args, limit=60):
        self.send(method, *args)
        return results([self], limit)[0]

    def kill(self):
        os.kill(self.pid, signal.SIGKILL)

    def reap(self):
        os.waitpid(self.pid, 0)
        self._pipe.close()


def _serve(pipe, make, args):
    target = None
    while True:
        method, arguments = pipe.recv()
        try:
            target = target or make(*args)
            pipe.send((None, getattr(target, method)(*arguments)))
        except Exception as error:
            pipe.send((f"{type(error).__name__}: {error}".splitlines()[0][:120], None))


def results(remotes, limit=60):
    deadline, values = now() + limit, []
    for remote in remotes:
        if not remote._pipe.poll(max(deadline - now(), 0)):
            raise Failure(f"not in {limit} s")
        try:
            error, value = remote._pipe.recv()
        except (EOFError, ConnectionError):
            raise Failure("a process died") from None
        if error:
            raise Failure(error)
        values.append(value)
    return values


def call_all(remotes, method, *args, limit=60):
    for remote in remotes:
        remote.send(method, *args)
    return results(remotes, limit)


@contextlib.contextmanager
def forked(make, each):
    """A `Remote` for each tuple of arguments. All are killed at the end."""
    remotes = []
    try:
        remotes.extend(Remote(make, *args) for args in each)
        yield remotes
    finally:
        for remote in remotes:
            remote.kill()
        for remote in remotes:
            remote.reap()


def concurrently(functions, limit):
    """The results of functions that run side by side. They may fork in turn."""
    with forked(lambda function: function, [(each,) for each in functions]) as remotes:
        return call_all(remotes, "__call__", limit=limit)
