"""Leases: granted, kept alive through every failure, and revoked."""

import asyncio
import contextlib
import functools
import math
import secrets
from collections.abc import Callable

from aetcd import rpc

from asyncrdzv._etcd.connection import LONGEST_TRY, Connection
from asyncrdzv._etcd.failures import LeaseExistsError, LeaseGoneError, Setback
from asyncrdzv._etcd.link import Link
from asyncrdzv._runtime import log
from asyncrdzv._runtime.time import Deadline
from asyncrdzv.errors import RendezvousError


class Lease:
    """We pick the id, so that a grant can be repeated, and revoked even if its reply is lost."""

    def __init__(self, ttl: float) -> None:
        self.id = secrets.randbits(62) | 1 << 62
        self.ttl = math.ceil(ttl)

    async def grant(self, connection: Connection, deadline: Deadline) -> None:
        request = rpc.LeaseGrantRequest(ID=self.id, TTL=self.ttl)
        with contextlib.suppress(LeaseExistsError):
            await connection.unary(lambda link: link.leases.LeaseGrant, request, deadline)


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
    renew = functools.partial(_renew, connection, lease, min(quarter, LONGEST_TRY))
    await asyncio.sleep(quarter if fresh else 0)
    while True:
        try:
            if await connection.retry(renew) <= 0:
                return on_lapse()
        except LeaseGoneError:
            return on_lapse()
        except RendezvousError as error:
            log.warning("could not renew a lease, and will try again: %s", error)
        await asyncio.sleep(quarter)


async def _renew(connection: Connection, lease: int, patience: float, link: Link) -> int:
    requests = [rpc.LeaseKeepAliveRequest(ID=lease)]
    method, metadata = link.leases.LeaseKeepAlive, await connection.metadata(link)
    with link.calling(method, requests, timeout=patience, metadata=metadata) as call:
        ttls: list[int] = [response.TTL async for response in call]
    if not ttls:
        raise Setback("the keep-alive stream ended without an answer")
    return ttls[0]
