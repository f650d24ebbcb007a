import asyncio
import contextlib

import pytest

from asyncrdzv import Job, Rendezvous


@pytest.fixture(autouse=True)
def environment(monkeypatch, url):
    monkeypatch.setenv("ASYNCRDZV_URL", url)
    for name in ("FORCE_COLOR", "TTY_COMPATIBLE", "TTY_INTERACTIVE", "NO_COLOR"):
        monkeypatch.delenv(name, raising=False)


class Nodes:
    """Nodes in this process, which all leave when the test ends."""

    def __init__(self, url, stack):
        self._url, self._stack = url, stack
        self.by_id = {}
        self.joins = {}

    async def start(self, *node_ids, run_id="gpt", min_nodes=2, **options):
        """Returns when they have arrived. Their `join()` goes on in `joins`."""
        for node_id in node_ids:
            options.setdefault("host", "gpu")
            node = Rendezvous(
                self._url, run_id=run_id, min_nodes=min_nodes, node_id=node_id, **options
            )
            self.by_id[node_id] = await self._stack.enter_async_context(node)
            self.join(node_id)
        await self.until(
            lambda status: {*node_ids} <= {node.node_id for node in status.nodes + status.spares},
            run_id,
        )

    async def form(self, *node_ids, **options):
        await self.start(*node_ids, **options)
        return [await self.joins[node_id] for node_id in node_ids]

    def join(self, node_id):
        task = self.joins[node_id] = asyncio.create_task(self.by_id[node_id].join())
        self._stack.push_async_callback(lambda: asyncio.gather(task, return_exceptions=True))
        self._stack.callback(task.cancel)

    async def until(self, holds, run_id="gpt"):
        async with contextlib.aclosing(Job(self._url, run_id).events()) as events:
            async for event in events:
                if holds(event.status):
                    return


@pytest.fixture
async def nodes(url):
    async with contextlib.AsyncExitStack() as stack:
        yield Nodes(url, stack)
