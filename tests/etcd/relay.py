"""Copying between sockets, for tests that decide where a connection leads and how fast it is."""

import asyncio
import contextlib
import socket
import time


class Wire:
    """One direction of a link, which all its connections share."""

    def __init__(self, bits_per_second):
        self._rate = bits_per_second / 8
        self._free_at = 0
        self.carried = 0

    async def carry(self, size):
        # A little credit makes up for sleeps that overrun.
        self._free_at = max(self._free_at, time.monotonic() - 0.02) + size / self._rate
        await asyncio.sleep(self._free_at - time.monotonic())
        self.carried += size


class Relay:
    """Connects each caller to `await self.connect(caller)`, through the wires if it has any."""

    def __init__(self, connect, up=None, down=None):
        self.connect, self.up, self.down = connect, up, down
        self._writers = {}
        self._tasks = set()

    @contextlib.asynccontextmanager
    async def listening(self, path=None):
        """On a Unix socket, or else on a port that `url` names."""
        if path:
            server = await asyncio.start_unix_server(self._serve, path)
        else:
            server = await asyncio.start_server(self._serve, "127.0.0.1", 0)
            self.url = f"etcd://127.0.0.1:{server.sockets[0].getsockname()[1]}"
        try:
            yield self
        finally:
            server.close()
            for task in self._tasks:
                task.cancel()
            await asyncio.gather(*self._tasks, return_exceptions=True)

    def cut(self, which):
        """End the connections of the callers that `which` picks."""
        for caller, writer in list(self._writers.items()):
            if which(caller):
                writer.transport.abort()

    async def _serve(self, reader, writer):
        self._tasks.add(asyncio.current_task())
        caller = writer.get_extra_info("socket")
        self._writers[caller] = writer
        try:
            with contextlib.suppress(OSError, asyncio.CancelledError):
                their_reader, their_writer = await self.connect(caller)
                await asyncio.gather(
                    _copy(reader, their_writer, self.up), _copy(their_reader, writer, self.down)
                )
        finally:
            del self._writers[caller]
            self._tasks.discard(asyncio.current_task())
            writer.transport.abort()


def dial(url):
    host, _, port = url.partition("://")[2].rpartition(":")
    return asyncio.open_connection(host, int(port), family=socket.AF_INET)


async def _copy(reader, writer, wire):
    try:
        with contextlib.suppress(OSError):
            while data := await reader.read(16_384):
                if wire:
                    await wire.carry(len(data))
                writer.write(data)
                await writer.drain()
    finally:
        writer.transport.abort()
