"""The end of a lifeline that is being watched."""

import asyncio
import contextlib
import socket
from collections.abc import Iterable

from asyncrdzv._rendezvous.lifeline import sockets
from asyncrdzv._rendezvous.lifeline.sockets import FAREWELL, GREETING
from asyncrdzv._runtime import Tasks
from asyncrdzv._runtime.time import Deadline

_MOST_CALLERS = 64
#: So often at most, the oldest caller makes way for a new one, which may be a node among strangers.
_MAKE_WAY_SECONDS = 1.0
_LONGEST_PAUSE = 2.0


class Listener:
    """Greets each caller with a registration, and holds a bounded number of connections."""

    def __init__(self, host: str, port: int, registration: int, tasks: Tasks) -> None:
        """`host` is an IP address. Raises `OSError` if it cannot listen there."""
        self._loop = asyncio.get_running_loop()
        self._tasks = tasks
        self._greeting = GREETING % registration
        self._callers: list[socket.socket] = []
        self._make_way = Deadline(0)
        self._socket = sockets.create(host)
        try:
            self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            self._socket.bind((host, port))
            self._socket.listen()
        except OSError:
            sockets.close(self._socket)
            raise
        self.address = f"{host}:{self._socket.getsockname()[1]}"
        self._resume()

    def close(self, *, farewell: bool) -> None:
        """A `farewell` tells the watchers that the lease is revoked already."""
        for caller in self._callers if farewell else ():
            with contextlib.suppress(OSError):
                caller.send(FAREWELL)
        for sock in (self._socket, *self._callers):
            self._hang_up(sock)

    def _resume(self) -> None:
        if sockets.is_open(self._socket):
            self._loop.add_reader(self._socket.fileno(), self._tasks.call, self._accept)

    def _accept(self) -> None:
        try:
            caller = sockets.adopt(self._socket.accept()[0])
        except (BlockingIOError, ConnectionError):
            return
        except OSError:  # Out of descriptors: the socket stays readable, so do not spin on it.
            self._loop.remove_reader(self._socket)
            self._loop.call_later(_LONGEST_PAUSE, self._tasks.call, self._resume)
            return
        with contextlib.suppress(OSError):
            caller.send(self._greeting)
        if len(self._callers) == _MOST_CALLERS and self._make_way.passed:
            self._hang_up(self._callers[0])
            self._make_way = Deadline(_MAKE_WAY_SECONDS)
        if len(self._callers) < _MOST_CALLERS:
            self._callers.append(caller)
            self._loop.add_reader(caller.fileno(), self._tasks.call, self._hang_up, caller)
        else:
            sockets.close(caller)

    def _hang_up(self, sock: socket.socket) -> None:
        if sockets.is_open(sock):
            self._loop.remove_reader(sock)
            self._callers = [each for each in self._callers if each is not sock]
            sockets.close(sock)


def listen(hosts: Iterable[str | None], port: int, registration: int, tasks: Tasks) -> Listener:
    """Listen on the first of `hosts` that is an IP address of this machine, or raise `OSError`."""
    failure: Exception = OSError("no route to etcd")
    for host in hosts:
        if host and host.strip("0.:"):  # Others could not connect to "any address".
            try:
                return Listener(host, port, registration, tasks)
            except (OSError, ValueError) as error:
                failure = error
    raise OSError(str(failure))
