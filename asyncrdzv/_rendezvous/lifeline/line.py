"""The end of a lifeline that watches: one connection to one address, made again when it ends."""

import asyncio
import contextlib
import errno
import socket
import time
from collections.abc import Callable
from enum import Enum, auto

from asyncrdzv._protocol.records import RosterEntry
from asyncrdzv._rendezvous.lifeline import sockets
from asyncrdzv._rendezvous.lifeline.sockets import (
    CLEAN_CLOSE,
    GREETING,
    GREETING_BYTES,
    HEARTBEAT,
    PREAMBLE,
)
from asyncrdzv._runtime import Tasks

#: The share of a node's `unreachable_timeout` after which an unacknowledged heartbeat is silence.
SILENCE_SHARE = 0.4
_HEARTBEATS_IN_A_TIMEOUT = 10
_LONGEST_PAUSE = 2.0
#: A line that does not insist gives up once it has been hung up on for about this long.
_TURNED_AWAY_SECONDS = 0.1
_NO_ANSWER = (errno.ETIMEDOUT, errno.EHOSTUNREACH, errno.ENETUNREACH)


class LineState(Enum):
    """What a line tells of a node that has greeted it."""

    #: Its kernel answers. That says nothing of its process, which may be stopped.
    HEARD = auto()
    #: Its kernel does not answer. The fault may be at either end, or in between.
    SILENT = auto()
    DEAD = auto()


class Line:
    """Watches one node, until it is known dead or its lifeline can tell no more.

    All nodes open their lines right after a commit, and a task for each would double that work.
    """

    def __init__(
        self,
        entry: RosterEntry,
        on_state: Callable[[LineState], None],
        tasks: Tasks,
        *,
        insists: bool = True,
    ) -> None:
        self._loop = asyncio.get_running_loop()
        self._entry = entry
        self._on_state = on_state
        self._tasks = tasks
        #: Whether to keep calling a listener that is full. Many spares must not.
        self._insists = insists
        self._greeting = GREETING % entry.registration
        options = entry.lifeline_options
        self._unreachable_timeout = options.unreachable_timeout if options else None
        #: The latest, or `None` until the node has greeted.
        self.state: LineState | None = None
        self._pause = 0.0
        self._socket: socket.socket | None = None
        #: For the next heartbeat while there is a socket, and otherwise for the next call.
        self._timer: asyncio.TimerHandle | None = None
        self._dial()

    def insist(self) -> None:
        """From now on, keep calling. If it has given up, call again."""
        gave_up = not (self._insists or self._socket or self._timer)
        self._insists = True
        if gave_up and self.state is LineState.HEARD:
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
            self._keep_alive(sock)
            with contextlib.suppress(BlockingIOError):
                sock.connect((host, int(port)))
        except (OSError, ValueError, OverflowError) as error:
            self._fail(error)
            return
        self._loop.add_reader(sock.fileno(), self._tasks.call, self._read, sock)  # Or its failure.
        self._await_next_beat(sock)

    def _keep_alive(self, sock: socket.socket) -> None:
        # Firewalls forget a connection that is idle, and then drop the news of its end.
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        sockets.set_tcp_options(sock, TCP_KEEPIDLE=2, TCP_KEEPINTVL=1, TCP_KEEPCNT=3)
        if timeout := self._unreachable_timeout:
            milliseconds = int(1000 * SILENCE_SHARE * timeout)
            sockets.set_tcp_options(sock, TCP_NODELAY=1, TCP_USER_TIMEOUT=milliseconds)

    def _await_next_beat(self, sock: socket.socket) -> None:
        if timeout := self._unreachable_timeout:
            pause = timeout / _HEARTBEATS_IN_A_TIMEOUT
            self._timer = self._loop.call_later(pause, self._tasks.call, self._beat, sock)

    def _beat(self, sock: socket.socket) -> None:
        """Give the other kernel something to acknowledge."""
        # TCP_USER_TIMEOUT says the same later, since its clock starts at the first retransmission.
        if sockets.unacknowledged(sock) >= SILENCE_SHARE * _HEARTBEATS_IN_A_TIMEOUT:
            self._end(LineState.SILENT)
            return
        try:
            with contextlib.suppress(BlockingIOError):  # It is still connecting.
                if self.state:
                    sock.send(HEARTBEAT)
                    self._set_state(LineState.HEARD)
        except OSError as error:
            self._fail(error)
        else:
            self._await_next_beat(sock)

    def _read(self, sock: socket.socket) -> None:
        try:
            more = sock.recv(GREETING_BYTES + 1)
        except BlockingIOError:
            return
        except OSError as error:
            self._fail(error)
            return
        self._heard += more
        greeting, rest = self._heard[:GREETING_BYTES], self._heard[GREETING_BYTES:]
        if greeting == self._greeting:
            self._set_state(LineState.HEARD)
            if rest == CLEAN_CLOSE:
                self.close()
            elif rest or not more:
                self._end(LineState.HEARD)
        elif len(greeting) == GREETING_BYTES:
            self._end(LineState.DEAD if greeting.startswith(PREAMBLE) else LineState.HEARD)
        elif not more:
            self._end(LineState.HEARD)

    def _fail(self, error: Exception) -> None:
        if isinstance(error, ConnectionRefusedError):
            self._end(LineState.DEAD)
        elif isinstance(error, OSError) and error.errno in _NO_ANSWER:
            self._end(LineState.SILENT)
        else:
            self._end(LineState.HEARD)

    def _end(self, state: LineState) -> None:
        """The connection has ended. A close proves no death; a refusal of the next call does.

        Nothing proves anything of a node that has never greeted.
        """
        self.close()
        if not self.state:
            return
        if state is not LineState.DEAD:
            # A dying process closes its listener a moment after its connections, so try again soon.
            pause = 0 if time.monotonic() - self._dialled > _LONGEST_PAUSE else self._pause
            if self._insists or pause < _TURNED_AWAY_SECONDS:
                self._timer = self._loop.call_later(pause, self._tasks.call, self._dial)
            self._pause = min(2 * pause + 0.001, _LONGEST_PAUSE)
        self._set_state(state)

    def _set_state(self, state: LineState) -> None:
        if state is not self.state:
            self.state = state
            self._on_state(state)
