"""Leases: granted, kept alive through every failure, and revoked."""

import asyncio
import contextlib
import math
import secrets
from collections.abc import Callable, Sequence

from aetcd import rpc

from asyncrdzv._etcd.connection import LONGEST_WAIT, Connection
from asyncrdzv._etcd.failures import LeaseExistsError, LeaseGoneError, NoAnswer, RetryableError
from asyncrdzv._etcd.link import Link
from asyncrdzv._runtime import log
from asyncrdzv._runtime.time import Deadline
from asyncrdzv.errors import RendezvousError

#: `etcd grpc-proxy` passes renewals on twice a second.
_SHORTEST_WAIT = 0.7


class Lease:
    """We pick the id, so that a grant can be repeated, and revoked even if its reply is lost."""

    def __init__(self, ttl: float, bits: int | None = None) -> None:
        """The id is made of `bits`, or of random ones."""
        self.id = (secrets.randbits(62) if bits is None else bits % 2**62) | 1 << 62
        self.ttl = math.ceil(ttl)

    async def grant(self, connection: Connection, deadline: Deadline) -> bool:
        """False if it was there already."""
        request = rpc.LeaseGrantRequest(ID=self.id, TTL=self.ttl)
        with contextlib.suppress(LeaseExistsError):
            await connection.unary(lambda link: link.leases.LeaseGrant, request, deadline)
            return True
        return False


async def revoke(connection: Connection, lease: int, deadline: Deadline) -> None:
    request = rpc.LeaseRevokeRequest(ID=lease)
    with contextlib.suppress(LeaseGoneError):
        await connection.unary(lambda link: link.leases.LeaseRevoke, request, deadline)


async def keep_alive(
    connection: Connection,
    lease: int,
    ttl: float,
    on_lapse: Callable[[], None] = lambda: None,
    *,
    fresh: bool = True,
) -> None:
    """Renew `lease` until etcd says that it is gone. No error ends this."""
    # A quarter of the TTL between renewals and another for each try leave time to give up on
    # a frozen member, and on a second one, before the lease lapses.
    quarter = ttl / 4
    await asyncio.sleep(quarter if fresh else 0)
    while True:
        try:
            if not await renew(connection, [lease], quarter):
                return on_lapse()
        except LeaseGoneError:
            return on_lapse()
        except RendezvousError as error:
            log.warning("could not renew a lease, and will try again: %s", error)
        await asyncio.sleep(quarter)


async def renew(connection: Connection, leases: Sequence[int], patience: float) -> set[int]:
    """Renew these leases once, and return those that etcd still has. Each try gets `patience`."""
    patience = min(max(patience, _SHORTEST_WAIT), LONGEST_WAIT)
    requests = [rpc.LeaseKeepAliveRequest(ID=lease) for lease in leases]

    async def attempt(link: Link) -> set[int]:
        metadata, aside = await connection.metadata(link, patience), link.aside
        method, alive = aside.leases.LeaseKeepAlive, set()
        options = {"timeout": patience, "metadata": metadata}
        try:
            with aside.streaming(method, requests, **options) as (call, finish):
                for _ in leases:
                    if not (response := await call.read()):
                        raise RetryableError("the keep-alive stream ended without an answer")
                    connection.note_term(response)
                    if response.TTL > 0:
                        alive.add(response.ID)
                finish()  # Only now, since `etcd grpc-proxy` drops the answers that it still owes.
                await call.code()
        except NoAnswer:
            # Answers on the main link keep that one in use, and say nothing of this one.
            connection.tasks.start(link.retire(aside))
            raise
        return alive

    return await connection.retry(attempt)


async def count_keys(connection: Connection, lease: int, deadline: Deadline) -> int:
    request = rpc.LeaseTimeToLiveRequest(ID=lease, keys=True)
    reply = await connection.unary(lambda link: link.leases.LeaseTimeToLive, request, deadline)
    return len(reply.keys)
