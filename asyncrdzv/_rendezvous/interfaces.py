"""This machine's network interfaces, as far as another machine could use them."""

import asyncio
import contextlib
import errno
import functools
import ipaddress
import socket
from collections.abc import Iterable
from typing import NamedTuple

import psutil

_LOOK_UP_SECONDS = 0.5


class Interface(NamedTuple):
    """An interface that is up, and neither a loopback nor limited to its link."""

    name: str
    #: The one that gloo binds when it is given the name: the first, and IPv4 before IPv6.
    address: str
    all_addresses: tuple[str, ...]


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def usable_interfaces() -> list[Interface]:
    down = {name for name, stats in psutil.net_if_stats().items() if not stats.isup}
    found = []
    for name, entries in psutil.net_if_addrs().items():
        addresses = tuple(
            entry.address
            for family in (socket.AF_INET, socket.AF_INET6)
            for entry in entries
            if entry.family == family
        )
        if addresses and name not in down:
            first = ipaddress.ip_address(addresses[0])
            if not (first.is_loopback or (first.is_link_local and first.version == 6)):
                found.append(Interface(name, addresses[0], addresses))
    return found


def is_served_on(interface: Interface, port: int) -> bool:
    """Whether a server of this machine listens on that port of the interface. Sends nothing."""
    with socket.socket(socket.AF_INET6 if ":" in interface.address else socket.AF_INET) as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind((interface.address, port))
        except OSError as error:
            return error.errno == errno.EADDRINUSE
    return False


def owners(interfaces: list[Interface], addresses: Iterable[str | None]) -> list[Interface]:
    """Those of the interfaces that have these addresses, in the addresses' order."""
    found = (each for address in addresses for each in interfaces if address in each.all_addresses)
    return list(dict.fromkeys(found))


async def addresses_of_own_name() -> tuple[str, ...]:
    """What this machine's name resolves to, if that is known soon."""
    try:
        async with asyncio.timeout(_LOOK_UP_SECONDS):
            return await asyncio.to_thread(_resolve, socket.gethostname())
    except TimeoutError:
        return ()


@functools.cache
def _resolve(name: str) -> tuple[str, ...]:
    with contextlib.suppress(OSError, UnicodeError):
        found = socket.getaddrinfo(name, None, type=socket.SOCK_STREAM)
        return tuple(str(info[4][0]) for info in found)
    return ()
