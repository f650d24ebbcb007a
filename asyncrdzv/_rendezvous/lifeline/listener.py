"""The end of a lifeline that is being watched."""

import asyncio
import contextlib
import socket

from asyncrdzv._rendezvous.lifeline import sockets
from asyncrdzv._rendezvous.lifeline.acceptor import Acceptor
from asyncrdzv._rendezvous.lifeline.sockets import CLEAN_CLOSE, GREETING, HEARTBEAT
from asyncrdzv._runtime import Tasks
from asyncrdzv._runtime.time import Deadline

_MOST_CALLERS = 64
#: So often at most, the oldest caller makes way for a new one, which may be a node among strangers.
_MAKE_WAY_SECONDS = 1.0


class Listener:
    """Greets each caller with a registration, and holds a bounded number of connections."""

    def __init__(
        self, host: str, port: int, registration: int, tasks: Tasks, *, everywhere: bool = False
    ) -> None:
        """`host` is an IP address. Raises `OSError` if it cannot listen there."""
        self._loop = asyncio.get_running_loop()
        self._tasks = tasks
        self._greeting = GREETING % registration
        self._callers: list[socket.socket] = []
        self._make_way = Deadline(0)
        self._acceptor = Acceptor(None if everywhere else host, port, self._greet, tasks)
        self.address = f"{host}:{self._acceptor.port}"

    def close(self, *, clean: bool) -> None:
        """A `clean` close tells the watchers that the lease is revoked already."""
        for caller in self._callers if clean else ():
            with contextlib.suppress(OSError):
                caller.send(CLEAN_CLOSE)
        self._acceptor.close()
        for caller in self._callers:
            self._hang_up(caller)

    def _greet(self, caller: socket.socket, address: str) -> None:
        with contextlib.suppress(OSError):
            caller.send(self._greeting)
        if len(self._callers) == _MOST_CALLERS and self._make_way.passed:
            self._hang_up(self._callers[0])
            self._make_way = Deadline(_MAKE_WAY_SECONDS)
        if len(self._callers) < _MOST_CALLERS:
            self._callers.append(caller)
            self._loop.add_reader(caller.fileno(), self._tasks.call, self._hear, caller)
        else:
            sockets.close(caller)

    def _hear(self, caller: socket.socket) -> None:
        try:
            heard = caller.recv(4096)
        except BlockingIOError:
            return
        except OSError:
            heard = b""
        if not heard or heard.strip(HEARTBEAT):
            self._hang_up(caller)

    def _hang_up(self, sock: socket.socket) -> None:
        if sockets.is_open(sock):
            self._loop.remove_reader(sock)
            self._callers = [each for each in self._callers if each is not sock]
            sockets.close(sock)
