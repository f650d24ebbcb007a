"""A listening socket on the background loop."""

import asyncio
import socket
from collections.abc import Callable

from asyncrdzv._rendezvous.lifeline import sockets
from asyncrdzv._runtime import Tasks

_PAUSE = 2.0


class Acceptor:
    """Hands each caller's socket and IP address to `on_call`, which must close the socket."""

    def __init__(
        self,
        host: str | None,
        port: int,
        on_call: Callable[[socket.socket, str], None],
        tasks: Tasks,
    ) -> None:
        """`host` is an IP address, or `None` for all. Raises `OSError` if it cannot listen."""
        self._loop = asyncio.get_running_loop()
        self._on_call = on_call
        self._tasks = tasks
        dual_stack = host is None and socket.has_dualstack_ipv6()
        self._socket = sock = sockets.create(host or ("::" if dual_stack else "0.0.0.0"))
        try:
            if dual_stack:
                sock.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            sock.bind((host or "", port))
            sock.listen(socket.SOMAXCONN)
        except OSError:
            sockets.close(sock)
            raise
        self.port: int = sock.getsockname()[1]
        self._resume()

    def close(self) -> None:
        if sockets.is_open(self._socket):
            self._loop.remove_reader(self._socket)
            sockets.close(self._socket)

    def _resume(self) -> None:
        if sockets.is_open(self._socket):
            self._loop.add_reader(self._socket.fileno(), self._tasks.call, self._accept)

    def _accept(self) -> None:
        try:
            caller, (address, *_) = self._socket.accept()
        except (BlockingIOError, ConnectionError):
            return
        except OSError:  # Out of descriptors: the socket stays readable, so do not spin on it.
            self._loop.remove_reader(self._socket)
            self._loop.call_later(_PAUSE, self._tasks.call, self._resume)
            return
        self._on_call(sockets.adopt(caller), address)
