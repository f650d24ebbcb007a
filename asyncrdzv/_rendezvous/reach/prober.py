"""Test calls between nodes, on ports that the kernel picks, as it does for gloo's and NCCL's.

A listener sends its greeting. A caller may then send a port, and is told whether a call back to
that port got through. The call goes to the caller's own address, so nobody can aim it elsewhere.
"""

import asyncio
import contextlib
import secrets
import socket
from collections.abc import Iterator

import anyio

from asyncrdzv._protocol.reach import PeerInfo
from asyncrdzv._rendezvous.lifeline import sockets
from asyncrdzv._rendezvous.lifeline.acceptor import Acceptor
from asyncrdzv._runtime import Tasks

#: The kernel would wait a second before it repeats a lost packet, so each try has a new socket.
_TRIES = (0.25, 0.25, 0.5, 1.0)
_GREETING_SECONDS = 1.0
#: How much longer to wait for a host's other addresses, once its best or any other has answered.
_AFTER_THE_BEST, _AFTER_ANOTHER = 0.05, 0.3
_CALL_BACK_SECONDS = 5.0
_MOST_CALLS_BACK = 256
_GOT_THROUGH = b"+"


class Prober:
    """One node's listener for test calls. Nothing that a caller sends can change the job."""

    def __init__(self, tasks: Tasks) -> None:
        self._tasks = tasks
        self._acceptor = Acceptor(None, 0, self._greet, tasks)
        self._callers: set[socket.socket] = set()
        #: Those whose task has yet to take its first step, and so would not close them.
        self._unattended: set[socket.socket] = set()
        self.port = self._acceptor.port
        self.greeting = secrets.token_hex(8)

    def close(self) -> None:
        self._acceptor.close()
        while self._unattended:
            sockets.close(self._unattended.pop())

    async def reaches_both_ways(self, peer: PeerInfo, address: str) -> bool:
        """Whether this node can call that one, and be called by it."""
        loop = asyncio.get_running_loop()
        with contextlib.suppress(OSError), _closing(await _connect(address, peer.port)) as sock:
            async with asyncio.timeout(_CALL_BACK_SECONDS):
                if await loop.sock_recv(sock, 64) == peer.greeting.encode():
                    await loop.sock_sendall(sock, self.port.to_bytes(2))
                    return await loop.sock_recv(sock, 1) == _GOT_THROUGH
        return False

    def _greet(self, caller: socket.socket, address: str) -> None:
        with contextlib.suppress(OSError):
            caller.send(self.greeting.encode())
        if len(self._callers) < _MOST_CALLS_BACK:
            self._callers.add(caller)
            self._unattended.add(caller)
            self._tasks.start(self._call_back(caller, address))
        else:
            sockets.close(caller)

    async def _call_back(self, caller: socket.socket, address: str) -> None:
        loop = asyncio.get_running_loop()
        self._unattended.discard(caller)
        try:
            with contextlib.suppress(OSError), _closing(caller):
                async with asyncio.timeout(_CALL_BACK_SECONDS):
                    if len(port := await loop.sock_recv(caller, 2)) == 2:
                        sockets.close(await _connect(address, int.from_bytes(port)))
                        await loop.sock_sendall(caller, _GOT_THROUGH)
        finally:
            self._callers.discard(caller)


async def reached_addresses(peer: PeerInfo) -> int:
    """Call all of a host's addresses. The result has a bit for each that answered."""
    reached = 0

    async def call(bit: int, address: str) -> None:
        nonlocal reached
        if await _answers(peer, address):
            reached |= 1 << bit
            enough = anyio.current_time() + (_AFTER_ANOTHER if bit else _AFTER_THE_BEST)
            calls.cancel_scope.deadline = min(calls.cancel_scope.deadline, enough)

    async with anyio.create_task_group() as calls:
        for bit, address in enumerate(peer.addresses):
            calls.start_soon(call, bit, address)
    return reached


async def _answers(peer: PeerInfo, address: str) -> bool:
    with contextlib.suppress(OSError), _closing(await _connect(address, peer.port)) as sock:
        # Many hosts have the same address on a bridge of their own, so make sure who has answered.
        with anyio.move_on_after(_GREETING_SECONDS):
            return await asyncio.get_running_loop().sock_recv(sock, 64) == peer.greeting.encode()
        return True  # Its process is busy, but its kernel has taken the call.
    return False


async def _connect(address: str, port: int) -> socket.socket:
    """Raises `OSError` if it cannot."""
    for seconds in _TRIES:
        sock = sockets.create(address)
        try:
            with anyio.move_on_after(seconds):
                await asyncio.get_running_loop().sock_connect(sock, (address, port))
                return sock
        except BaseException:
            sockets.close(sock)
            raise
        sockets.close(sock)
    raise TimeoutError


@contextlib.contextmanager
def _closing(sock: socket.socket) -> Iterator[socket.socket]:
    try:
        yield sock
    finally:
        sockets.close(sock)
