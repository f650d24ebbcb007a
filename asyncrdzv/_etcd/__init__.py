"""etcd v3 for the background loop: URLs, requests that retry, leases, and watches that resume."""

import os

# With gRPC's fork handlers on, forked DataLoader workers crash. gRPC reads this on import.
os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")

from asyncrdzv._etcd.connection import Connection, UnansweredError, connect
from asyncrdzv._etcd.failures import CompactedError, FullError, LeaseGoneError
from asyncrdzv._etcd.lease import Lease, count_keys, keep_alive, renew, revoke
from asyncrdzv._etcd.ops import KeyValue, Reply, Span
from asyncrdzv._etcd.races import laps
from asyncrdzv._etcd.url import Url, parse_url
from asyncrdzv._etcd.watch import Update, Watch

__all__ = [
    "CompactedError",
    "Connection",
    "FullError",
    "KeyValue",
    "Lease",
    "LeaseGoneError",
    "Reply",
    "Span",
    "UnansweredError",
    "Update",
    "Url",
    "Watch",
    "connect",
    "count_keys",
    "keep_alive",
    "laps",
    "parse_url",
    "renew",
    "revoke",
]
