"""`MASTER_ADDR` and `MASTER_PORT`: the TCPStore that the agent of rank 0 serves to workers."""

import ipaddress
import json
import os

from torch.distributed import Store, TCPStore
from torch.distributed.elastic.rendezvous import RendezvousStoreInfo

_KEY = "asyncrdzv/master"


def is_shared() -> bool:
    """False if the user has asked, by torch's own switch, that worker 0 serve the store."""
    return os.environ.get("TORCH_DISABLE_SHARE_RDZV_TCP_STORE") != "1"


def serve(store: Store, address: str) -> TCPStore | None:
    """Open an empty TCPStore and publish it. It lives as long as the result.

    Each round has its own, on a new port, out of reach of the last round's stray workers.
    """
    server = TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    store.set(_KEY, json.dumps({"address": address, "port": server.port}))
    return server if is_shared() else None


def find(store: Store, own_address: str, etcd_host: str) -> RendezvousStoreInfo:
    """Wait for what rank 0 publishes."""
    master = json.loads(store.get(_KEY))
    address = master["address"]
    # A node that reaches etcd over loopback is on etcd's machine, and knows no better address.
    if _is_loopback(address) and not _is_loopback(own_address) and not _is_loopback(etcd_host):
        address = etcd_host
    return RendezvousStoreInfo(address, master["port"])


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
