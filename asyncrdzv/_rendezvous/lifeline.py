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

from asyncrdzv._protocol.records import Seat
from asyncrdzv._runtime.time import Deadline

_GREETING = b"asyncrdzv %016x\n"
_PREAMBLE, _GREETING_BYTES = _GREETING[:10], len(_GREETING % 0)
_FAREWELL = b"."
_MOST_CALLERS = 64
#: So often at most, the oldest caller makes way for a new one, which may be a node among strangers.
_MAKE_WAY_SECONDS = 1.0
_LONGEST_PAUSE = 2.0
#: A node stays watched this long after it is no longer ours to watch, until others have taken over.
_OVERLAP = 1.0

_sockets: set[socket.socket] = set()


def _adopt(sock: socket.socket) -> socket.socket:
    _sockets.add(sock)
    sock.setblocking(False)
    return sock


def _open(host: str) -> socket.socket:
    """Refuses a `host` that is no IP address, since looking a name up would block the loop."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    socket.inet_pton(family, host)
    return _adopt(socket.socket(family))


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
        self._callers: list[socket.socket] = []
        self._make_way = Deadline(0)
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
        if len(self._callers) == _MOST_CALLERS and self._make_way.passed:
            self._hang_up(self._callers[0])
            self._make_way = Deadline(_MAKE_WAY_SECONDS)
        if len(self._callers) < _MOST_CALLERS:
            self._callers.append(caller)
            self._loop.add_reader(caller.fileno(), self._hang_up, caller)
        else:
            _close(caller)

    def _hang_up(self, sock: socket.socket) -> None:
        if sock in _sockets:
            self._loop.remove_reader(sock)
            self._callers = [each for each in self._callers if each is not sock]
            _close(sock)


def listen(hosts: Iterable[str | None], port: int, registration: int) -> Listener:
    """Listen on the first of `hosts` that is an IP address of this machine, or raise `OSError`."""
    failure: Exception = OSError("no route to etcd")
    for host in hosts:
        if host and host.strip("0.:"):  # Others could not connect to "any address".
            try:
                return Listener(host, port, registration)
            except (OSError, ValueError) as error:
                failure = error
    raise OSError(str(failure))


class Watcher:
    def __init__(self, on_death: Callable[[Seat], None], *, enabled: bool) -> None:
        self._enabled = enabled
        self._on_death = on_death
        self._wanted: dict[str, set[Seat]] = {}
        self._lines: dict[Seat, _Line] = {}
        self._pruning: asyncio.TimerHandle | None = None

    def watch(self, duty: str, seats: Iterable[Seat]) -> None:
        """Set whom to watch for one of the node's duties."""
        before = self._wanted.get(duty, set())
        self._wanted[duty] = wanted = {seat for seat in seats if seat.lifeline and self._enabled}
        for seat in wanted - self._lines.keys():
            self._lines[seat] = _Line(seat, self._on_death)
        if before - wanted and self._pruning is None:
            self._pruning = asyncio.get_running_loop().call_later(_OVERLAP, self._prune)

    def close(self) -> None:
        self._wanted.clear()
        self._prune()

    def _prune(self) -> None:
        if self._pruning:
            self._pruning.cancel()
        self._pruning = None
        for seat in set(self._lines).difference(*self._wanted.values()):
            self._lines.pop(seat).close()


class _Line:
    """Watches one node, until it is known dead or its lifeline can tell no more.

    All nodes open their lines right after a commit, and a task for each would double that work.
    """

    def __init__(self, seat: Seat, on_death: Callable[[Seat], None]) -> None:
        self._loop = asyncio.get_running_loop()
        self._seat = seat
        self._on_death = on_death
        self._greeting = _GREETING % seat.registration
        self._greeted = False
        self._pause = 0.0
        self._socket: socket.socket | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._dial()

    def close(self) -> None:
        if self._socket:
            self._loop.remove_reader(self._socket.fileno())
            _close(self._socket)
        if self._timer:
            self._timer.cancel()
        self._socket = self._timer = None

    def _dial(self) -> None:
        host, _, port = self._seat.lifeline.rpartition(":")
        self._heard, self._dialled = b"", time.monotonic()
        try:
            self._socket = sock = _open(host)
            with contextlib.suppress(BlockingIOError):
                sock.connect((host, int(port)))
        except (OSError, ValueError, OverflowError) as error:
            self._end(proves_death=isinstance(error, ConnectionRefusedError))
        else:
            self._loop.add_reader(sock.fileno(), self._read, sock)  # A failure wakes it too.

    def _read(self, sock: socket.socket) -> None:
        try:
            more = sock.recv(_GREETING_BYTES + 1)
        except BlockingIOError:
            return
        except OSError as error:
            self._end(proves_death=isinstance(error, ConnectionRefusedError))
            return
        self._heard += more
        greeting, rest = self._heard[:_GREETING_BYTES], self._heard[_GREETING_BYTES:]
        if greeting == self._greeting:
            self._greeted = True
            if rest == _FAREWELL:
                self.close()
            elif rest or not more:
                self._end(proves_death=False)
        elif len(greeting) == _GREETING_BYTES:
            self._end(proves_death=greeting.startswith(_PREAMBLE))
        elif not more:
            self._end(proves_death=False)

    def _end(self, *, proves_death: bool) -> None:
        self.close()
        if self._greeted and proves_death:
            self._on_death(self._seat)
        elif self._greeted:
            # A dying process closes its listener a moment after its connections, so try again soon.
            pause = 0 if time.monotonic() - self._dialled > _LONGEST_PAUSE else self._pause
            self._timer = self._loop.call_later(pause, self._dial)
            self._pause = min(2 * pause + 0.001, _LONGEST_PAUSE)
