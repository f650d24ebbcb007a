"""The lifeline's sockets, and the few bytes that go through them."""

import fcntl
import os
import socket
import sys
import termios

GREETING = b"asyncrdzv %016x\n"
PREAMBLE, GREETING_BYTES = GREETING[:10], len(GREETING % 0)
#: A listener's last byte: its lease is revoked already.
CLEAN_CLOSE = b"."
#: All that a watcher may send, and only to a node that has set `unreachable_timeout`.
HEARTBEAT = b"?"

_open: set[socket.socket] = set()


def adopt(sock: socket.socket) -> socket.socket:
    _open.add(sock)
    sock.setblocking(False)
    return sock


def create(host: str) -> socket.socket:
    """Refuses a `host` that is no IP address, since looking a name up would block the loop."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    socket.inet_pton(family, host)
    return adopt(socket.socket(family))


def set_tcp_options(sock: socket.socket, **options: int) -> None:
    """Those that this system lacks are left out."""
    for name, value in options.items():
        if hasattr(socket, name):
            sock.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)


def is_open(sock: socket.socket) -> bool:
    return sock in _open


def unacknowledged(sock: socket.socket) -> int:
    """How many of the bytes sent the other kernel has yet to acknowledge. Only Linux tells."""
    try:
        return int.from_bytes(fcntl.ioctl(sock, termios.TIOCOUTQ, bytes(4)), sys.byteorder)
    except OSError:
        return 0


def close(sock: socket.socket) -> None:
    _open.discard(sock)
    sock.close()


def _drop_in_child() -> None:
    """A forked worker that outlives its parent must not keep the parent's sockets open."""
    for sock in _open:
        sock.close()


os.register_at_fork(after_in_child=_drop_in_child)
