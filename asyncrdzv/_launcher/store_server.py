"""The process that serves the workers' `TCPStore` whenever this host has rank 0."""

import asyncio
import contextlib
import os
import socket

from asyncrdzv._agent import master
from asyncrdzv._launcher import programs
from asyncrdzv._launcher.children import Child, Children


class StoreServer:
    """Every host has one ready, so that no round waits for it to import torch.

    If worker 0 served the store, the workers that came before it would wait half a second for
    their next try, and the store would end with that worker.
    """

    def __init__(self, children: Children) -> None:
        self._children = children
        self._child: Child | None = None
        self._channel = socket.socket(socket.AF_UNIX)
        #: False if the user wants worker 0 to serve the store, or this Python has no torch.
        self._wanted = master.is_shared()
        #: Whether it has started. If not, worker 0 serves the store.
        self.ready = False

    async def get_ready(self) -> None:
        """Start it, unless it runs."""
        if not self._wanted or (self._child and self._child.poll() is None):
            return
        self._channel.close()
        self._channel, theirs = socket.socketpair()
        with theirs:
            command = programs.command("serve_store")
            self._child = self._children.start(command, os.environ, stdin=theirs)
        self._channel.setblocking(False)
        answer = await asyncio.get_running_loop().sock_recv(self._channel, 1)
        self._wanted, self.ready = answer != b"0", answer == b"1"

    def serve(self, listener: socket.socket | None) -> None:
        """End the last round's store, and serve a new one on `listener`, if there is one."""
        if self.ready:
            with contextlib.suppress(ConnectionError):  # The workers fail, and it is replaced.
                socket.send_fds(self._channel, [b"."], [listener.fileno()] if listener else [])

    async def was_used(self) -> bool:
        """Whether this round's workers may have begun to form a process group."""
        if not self.ready:
            return not master.is_shared()
        with contextlib.suppress(ConnectionError):
            self._channel.send(b"?")
            return await asyncio.get_running_loop().sock_recv(self._channel, 1) != b"0"
        return True

    def close(self) -> None:
        self._channel.close()
