"""The launchers that use another launcher's etcd. Each holds a key there for as long as it runs."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

from asyncrdzv._etcd import Lease, Span, Url, connect, keep_alive, ops, revoke
from asyncrdzv._runtime import bridge
from asyncrdzv._runtime.time import NEVER, Deadline
from asyncrdzv.errors import RendezvousError

_TTL = 10.0
_GOODBYE_SECONDS = 1.0


@contextlib.asynccontextmanager
async def present(url: Url) -> AsyncIterator[None]:
    """Hold a key during the block, from whenever etcd first answers."""
    connection, lease, granted = connect(url.cluster), Lease(_TTL), False
    put = ops.put(_root(url) + b"%x" % lease.id, b"{}", lease.id)

    async def hold() -> None:
        nonlocal granted
        while True:
            with contextlib.suppress(RendezvousError):  # The job's own requests report it.
                await lease.grant(connection, NEVER)
                granted = True
                await connection.txn((), [put], deadline=NEVER)
                await keep_alive(connection, lease.id, lease.ttl)
            await asyncio.sleep(1)

    holding = bridge.submit(hold())
    try:
        yield
    finally:
        holding.cancel()
        if granted:
            with contextlib.suppress(RendezvousError):
                await bridge.call(revoke(connection, lease.id, Deadline(_GOODBYE_SECONDS)))


async def count(url: Url) -> int:
    get = ops.get(Span.under(_root(url)), count_only=True)
    return (await connect(url.cluster).read(get, deadline=Deadline(_TTL))).found[0].count


def _root(url: Url) -> bytes:
    return f"{url.prefix}/v1/guests/".encode()
