"""A TCP proxy in front of one etcd member, whose connections can be held up or cut."""

import asyncio
import contextlib
from urllib.parse import urlsplit

#: The type and flags of the HTTP/2 frame that ends a call: HEADERS, END_STREAM | END_HEADERS.
_REPLY = b"\x01\x05\x00\x00"


class Pipe:
    """One direction of one connection. While it is held, its bytes wait in `backlog`."""

    def __init__(self, writer):
        self.writer = writer
        self.held = False
        self.backlog = b""
        #: It stays open after its sender has gone, since what it holds is yet to be delivered.
        self.late = False

    def release(self):
        self.held = False
        backlog, self.backlog = self.backlog, b""
        if not self.writer.is_closing():
            self.writer.write(backlog)


class Proxy:
    def __init__(self, url, host="127.0.0.1"):
        self._host = host
        self._target = urlsplit(url)
        #: Pairs of pipes: requests, replies.
        self._connections = []
        self._tasks = set()
        self._traffic = asyncio.Condition()
        self._trap = None
        #: New connections are closed at once.
        self.refusing = False

    async def __aenter__(self):
        self._server = await asyncio.start_server(self._serve, self._host, 0)
        self.address = f"{self._host}:{self._server.sockets[0].getsockname()[1]}"
        self.url = self._target._replace(netloc=self.address).geturl()
        return self

    async def __aexit__(self, *exc_info):
        self.refusing = True
        self._server.close()
        self.cut()
        await asyncio.gather(*self._tasks)

    def hold(self):
        """Hold up the connections that are open now."""
        for up, down in self._connections:
            up.held = down.held = True

    def release(self):
        for up, down in self._connections:
            up.release()
            down.release()

    def cut(self):
        for pipes in self._connections:
            for pipe in pipes:
                pipe.writer.transport.abort()

    def abandon(self):
        """Cut off the clients. Awaiting the result's call delivers their held requests, late."""
        stale = [(up, down) for up, down in self._connections if up.backlog]
        for up, down in self._connections:
            up.late = bool(up.backlog)
            down.writer.transport.abort()

        async def deliver():
            for up, down in stale:
                down.held, down.backlog = True, b""
                up.release()
                await self._until(lambda down=down: _REPLY in down.backlog)
                up.writer.close()

        return deliver

    def hold_from(self, text):
        """Hold up the connection that next has a request with `text`, and that request too."""
        self._trap = text, True

    def lose_reply_to(self, text):
        """Pass on the next request with `text`, and hold up its connection's replies."""
        self._trap = text, False

    def disarm(self):
        self._trap = None

    async def holds(self, text):
        """Wait until `text` is among the held requests."""
        await self._until(lambda: any(text in up.backlog for up, _ in self._connections))

    async def holds_a_reply(self):
        await self._until(lambda: any(_REPLY in down.backlog for _, down in self._connections))

    async def _until(self, holds):
        async with self._traffic:
            await self._traffic.wait_for(holds)

    async def _serve(self, client_reader, client_writer):
        task = asyncio.current_task()
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        try:
            reader, writer = await asyncio.open_connection(self._target.hostname, self._target.port)
        except OSError:
            client_writer.transport.abort()
            return
        up, down = pair = Pipe(writer), Pipe(client_writer)
        self._connections.append(pair)
        if self.refusing:
            client_writer.transport.abort()
        await asyncio.gather(
            self._pump(client_reader, up, down, True), self._pump(reader, down, up)
        )
        self._connections.remove(pair)

    async def _pump(self, reader, pipe, opposite, requests=False):
        with contextlib.suppress(OSError):
            while data := await reader.read(1 << 16):
                if requests and self._trap and self._trap[0] in data:
                    opposite.held, pipe.held, self._trap = True, self._trap[1], None
                pipe.backlog += data
                if not pipe.held:
                    pipe.release()
                async with self._traffic:
                    self._traffic.notify_all()
        opposite.writer.transport.abort()
        if not pipe.late:
            pipe.writer.close()
