"""`MASTER_ADDR` and `MASTER_PORT`: the TCPStore that the agent of rank 0 serves to workers.

Every agent binds a port before it joins, and the round carries that of rank 0. So no agent has to
ask for it, and no other program can take it meanwhile.
"""

import os
import socket
from typing import NamedTuple

from asyncrdzv._etcd import FullError
from asyncrdzv._rendezvous.interfaces import is_loopback
from asyncrdzv._rendezvous.reach import Route
from asyncrdzv.errors import (
    ConfigError,
    EtcdConnectionError,
    OutcomeUnknownError,
    StaleRoundError,
    StoreTimeoutError,
)

#: The barrier at which a round's agents test their connections.
JOINED = "asyncrdzv/joined"
#: The errors before a round's workers have started, after which an agent joins again.
REJOIN_ERRORS = (
    StaleRoundError,
    StoreTimeoutError,
    OutcomeUnknownError,
    EtcdConnectionError,
    FullError,
)

_DUAL_STACK = socket.has_dualstack_ipv6()


class Address(NamedTuple):
    """Where this node's workers find the store."""

    master_addr: str
    master_port: int


def is_shared() -> bool:
    """False if the user has asked, by torch's own switch, that worker 0 serve the store."""
    return os.environ.get("TORCH_DISABLE_SHARE_RDZV_TCP_STORE") != "1"


def reserve() -> socket.socket:
    """A new port on every interface, out of reach of the last round's stray workers."""
    family = socket.AF_INET6 if _DUAL_STACK else socket.AF_INET
    return socket.create_server(("", 0), family=family, dualstack_ipv6=_DUAL_STACK)


def find(master: str, own_master: str, etcd_host: str) -> Address:
    """How this node reaches `master`, which rank 0 has offered as this node has `own_master`."""
    if not master:
        raise ConfigError(
            "rank 0 of this job is no torchrun agent or launcher; use an --rdzv-id of its own"
        )
    (address, _, port), own_address = master.rpartition(":"), own_master.rpartition(":")[0]
    # A node that reaches etcd over loopback is on etcd's machine, and knows no better address.
    if is_loopback(address) and not is_loopback(own_address) and not is_loopback(etcd_host):
        address = etcd_host
    return Address(address, int(port))


def reachable(master: Address, route: Route) -> Address:
    """The same store, on the network that reaches the peers if that is not etcd's."""
    address = (route.rank_zero or {}).get(master.master_addr, master.master_addr)
    return Address(address, master.master_port)
