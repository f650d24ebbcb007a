"""`MASTER_ADDR` and `MASTER_PORT`: the TCPStore that the agent of rank 0 serves to workers.

Every agent binds a port before it joins, and the round carries that of rank 0. So no agent has to
ask for it, and no other program can take it meanwhile.
"""

import os
import socket

from torch.distributed import TCPStore
from torch.distributed.elastic.rendezvous import RendezvousStoreInfo

from asyncrdzv._rendezvous.interfaces import is_loopback
from asyncrdzv._rendezvous.reach import Route
from asyncrdzv.errors import ConfigError

_DUAL_STACK = socket.has_dualstack_ipv6()


def is_shared() -> bool:
    """False if the user has asked, by torch's own switch, that worker 0 serve the store."""
    return os.environ.get("TORCH_DISABLE_SHARE_RDZV_TCP_STORE") != "1"


def reserve() -> socket.socket:
    """A new port on every interface, out of reach of the last round's stray workers."""
    family = socket.AF_INET6 if _DUAL_STACK else socket.AF_INET
    return socket.create_server(("", 0), family=family, dualstack_ipv6=_DUAL_STACK)


def serve(reserved: socket.socket) -> TCPStore:
    """An empty TCPStore, which takes the socket over and lives as long as the result."""
    port = reserved.getsockname()[1]
    return TCPStore(
        "127.0.0.1",
        port,
        is_master=True,
        wait_for_workers=False,
        master_listen_fd=reserved.detach(),
    )


def find(master: str, own_master: str, etcd_host: str) -> RendezvousStoreInfo:
    """How this node reaches `master`, which rank 0 has offered as this node has `own_master`."""
    if not master:
        raise ConfigError(
            "rank 0 of this job is no torchrun agent; give torchrun an --rdzv-id of its own"
        )
    (address, _, port), own_address = master.rpartition(":"), own_master.rpartition(":")[0]
    # A node that reaches etcd over loopback is on etcd's machine, and knows no better address.
    if is_loopback(address) and not is_loopback(own_address) and not is_loopback(etcd_host):
        address = etcd_host
    return RendezvousStoreInfo(address, int(port))


def reachable(master: RendezvousStoreInfo, route: Route) -> RendezvousStoreInfo:
    """The same store, on the network that reaches the peers if that is not etcd's."""
    address = (route.rank_zero or {}).get(master.master_addr, master.master_addr)
    return RendezvousStoreInfo(address, master.master_port)
