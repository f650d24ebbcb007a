"""TCP connections between nodes, by which the kernel reports a dead process at once.

A listener greets each caller with its registration and ignores what it is sent. A watcher calls
a node dead only if it has had that greeting, the connection has closed, and a new one is refused
or greeted by another registration. Anything else is left to the lease.
"""

import asyncio
import contextlib
import os
import socket
import time
from collections.abc import Callable, Iterable

from asyncrdzv import _runtime
from asyncrdzv._protocol.records import Seat

_GREETING = b"asyncrdzv %016x\n"
_PREAMBLE, _GREETING_BYTES = _GREETING[:10], len(_GREETING % 0)
_FAREWELL = b"."
_MOST_CALLERS = 64
_LONGEST_PAUSE = 2.0
#: A node stays watched this long after it is no longer ours to watch, until others have taken over.
_OVERLAP = 1.0

_sockets: set[socket.socket] = set()


def _adopt(sock: socket.socket) -> socket.socket:
    _sockets.add(sock)
    sock.setblocking(False)
    return sock


def _open(host: str) -> socket.socket:
    return _adopt(socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET))


def _close(sock: socket.socket) -> None:
    _sockets.discard(sock)
    sock.close()


def _drop_in_child() -> None:
    """A forked worker that outlives its parent must not keep the parent's sockets open."""
    for sock in _sockets:
        sock.close()


os.register_at_fork(after_in_child=_drop_in_child)


class Listener:
    def __init__(self, host: str, port: int, registration: int) -> None:
        """`host` is an IP address. Raises `OSError` if it cannot listen there."""
        self._loop = asyncio.get_running_loop()
        self._greeting = _GREETING % registration
        self._callers: set[socket.socket] = set()
        self._socket = _open(host)
        try:
            self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            self._socket.bind((host, port))
            self._socket.listen()
        except OSError:
            _close(self._socket)
            raise
        self.address = f"{host}:{self._socket.getsockname()[1]}"
        self._resume()

    def close(self, *, farewell: bool) -> None:
        """A `farewell` tells the watchers that the lease is revoked already."""
        for caller in self._callers if farewell else ():
            with contextlib.suppress(OSError):
                caller.send(_FAREWELL)
        for sock in (self._socket, *self._callers):
            self._hang_up(sock)

    def _resume(self) -> None:
        if self._socket in _sockets:
            self._loop.add_reader(self._socket.fileno(), self._accept)

    def _accept(self) -> None:
        try:
            caller = _adopt(self._socket.accept()[0])
        except (BlockingIOError, ConnectionError):
            return
        except OSError:  # Out of descriptors: the socket stays readable, so do not spin on it.
            self._loop.remove_reader(self._socket)
            self._loop.call_later(_LONGEST_PAUSE, self._resume)
            return
        with contextlib.suppress(OSError):
            caller.send(self._greeting)
        if len(self._callers) < _MOST_CALLERS:
            self._callers.add(caller)
            self._loop.add_reader(caller.fileno(), self._hang_up, caller)
        else:
            _close(caller)

    def _hang_up(self, sock: socket.socket) -> None:
        if sock in _sockets:
            self._loop.remove_reader(sock)
            self._callers.discard(sock)
            _close(sock)


class Watcher:
    def __init__(self, on_death: Callable[[Seat], None], *, enabled: bool) -> None:
        self._enabled = enabled
        self._on_death = on_death
        self._wanted: dict[str, set[Seat]] = {}
        self._tasks: dict[Seat, asyncio.Task[None]] = {}
        self._pruning: asyncio.TimerHandle | None = None

    def watch(self, duty: str, seats: Iterable[Seat]) -> None:
        """Set whom to watch for one of the node's duties."""
        before = self._wanted.get(duty, set())
        self._wanted[duty] = wanted = {seat for seat in seats if seat.lifeline and self._enabled}
        for seat in wanted - self._tasks.keys():
            self._tasks[seat] = _runtime.spawn(self._watch(seat))
        if before - wanted and self._pruning is None:
            self._pruning = asyncio.get_running_loop().call_later(_OVERLAP, self._prune)

    def close(self) -> None:
        self._wanted.clear()
        self._prune()

    def _prune(self) -> None:
        if self._pruning:
            self._pruning.cancel()
        self._pruning = None
        for seat in set(self._tasks).difference(*self._wanted.values()):
            self._tasks.pop(seat).cancel()

    async def _watch(self, seat: Seat) -> None:
        if await _dies(seat):
            self._on_death(seat)


async def _dies(seat: Seat) -> bool:
    """Returns true once the node is known dead, and false once its lifeline can tell no more."""
    loop = asyncio.get_running_loop()
    host, _, port = seat.lifeline.rpartition(":")
    greeted, pause = False, 0.0
    while True:
        started = time.monotonic()
        try:
            with contextlib.ExitStack() as stack:
                sock = _open(host)
                stack.callback(_close, sock)
                await loop.sock_connect(sock, (host, int(port)))
                greeting = await _greeting(sock)
                if greeting == _GREETING % seat.registration:
                    greeted = True
                    if await loop.sock_recv(sock, 1) == _FAREWELL:
                        return False
                elif greeting.startswith(_PREAMBLE) and len(greeting) == _GREETING_BYTES:
                    return greeted
        except ConnectionRefusedError:
            return greeted
        except (OSError, ValueError, OverflowError):
            pass
        if not greeted:
            return False
        # A dying process closes its listener a moment after its connections, so try again soon.
        lasted = time.monotonic() - started > _LONGEST_PAUSE
        await asyncio.sleep(0 if lasted else pause)
        pause = 0.001 if lasted else min(2 * pause + 0.001, _LONGEST_PAUSE)


async def _greeting(sock: socket.socket) -> bytes:
    loop, received = asyncio.get_running_loop(), b""
    while len(received) < _GREETING_BYTES:
        if not (more := await loop.sock_recv(sock, _GREETING_BYTES - len(received))):
            break
        received += more
    return received
