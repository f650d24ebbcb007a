"""The end of a lifeline that watches."""

import asyncio
import contextlib
import socket
import time
from collections.abc import Callable

from asyncrdzv._protocol.records import RosterEntry
from asyncrdzv._rendezvous.lifeline import sockets
from asyncrdzv._rendezvous.lifeline.sockets import FAREWELL, GREETING, GREETING_BYTES, PREAMBLE
from asyncrdzv._runtime import Tasks

_LONGEST_PAUSE = 2.0
#: A line that does not insist gives up once it has been hung up on for about this long.
_TURNED_AWAY_SECONDS = 0.1


class Line:
    """Watches one node, until it is known dead or its lifeline can tell no more.

    All nodes open their lines right after a commit, and a task for each would double that work.
    """

    def __init__(
        self,
        entry: RosterEntry,
        on_death: Callable[[RosterEntry], None],
        tasks: Tasks,
        *,
        insists: bool = True,
    ) -> None:
        #: Whether to keep calling a listener that is full. Many spares must not.
        self._insists = insists
        self._tasks = tasks
        self._loop = asyncio.get_running_loop()
        self._entry = entry
        self._on_death = on_death
        self._greeting = GREETING % entry.registration
        self._greeted = False
        self._pause = 0.0
        self._socket: socket.socket | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._dial()

    def insist(self) -> None:
        """From now on, keep calling. If it has given up, call again."""
        gave_up = not (self._insists or self._socket or self._timer)
        self._insists = True
        if gave_up and self._greeted:
            self._dial()

    def close(self) -> None:
        if self._socket:
            self._loop.remove_reader(self._socket.fileno())
            sockets.close(self._socket)
        if self._timer:
            self._timer.cancel()
        self._socket = self._timer = None

    def _dial(self) -> None:
        host, _, port = self._entry.lifeline.rpartition(":")
        self._heard, self._dialled = b"", time.monotonic()
        try:
            self._socket = sock = sockets.create(host)
            with contextlib.suppress(BlockingIOError):
                sock.connect((host, int(port)))
        except (OSError, ValueError, OverflowError) as error:
            self._end(proves_death=isinstance(error, ConnectionRefusedError))
        else:
            self._loop.add_reader(
                sock.fileno(), self._tasks.call, self._read, sock
            )  # A failure wakes it too.

    def _read(self, sock: socket.socket) -> None:
        try:
            more = sock.recv(GREETING_BYTES + 1)
        except BlockingIOError:
            return
        except OSError as error:
            self._end(proves_death=isinstance(error, ConnectionRefusedError))
            return
        self._heard += more
        greeting, rest = self._heard[:GREETING_BYTES], self._heard[GREETING_BYTES:]
        if greeting == self._greeting:
            self._greeted = True
            if rest == FAREWELL:
                self.close()
            elif rest or not more:
                self._end(proves_death=False)
        elif len(greeting) == GREETING_BYTES:
            self._end(proves_death=greeting.startswith(PREAMBLE))
        elif not more:
            self._end(proves_death=False)

    def _end(self, *, proves_death: bool) -> None:
        self.close()
        if self._greeted and proves_death:
            self._on_death(self._entry)
        elif self._greeted:
            # A dying process closes its listener a moment after its connections, so try again soon.
            pause = 0 if time.monotonic() - self._dialled > _LONGEST_PAUSE else self._pause
            if self._insists or pause < _TURNED_AWAY_SECONDS:
                self._timer = self._loop.call_later(pause, self._tasks.call, self._dial)
            self._pause = min(2 * pause + 0.001, _LONGEST_PAUSE)
