"""TCP connections between nodes, by which the kernel reports a dead process at once.

A listener greets each caller with its registration. A watcher calls a node dead only if it has had
that greeting, the connection has closed, and a new one is refused or greeted by another
registration. A node that has set `unreachable_timeout` also gets heartbeats, and is challenged
through etcd if its kernel stops acknowledging them. Anything else is left to the lease.
"""

from asyncrdzv._rendezvous.lifeline.lifeline import Lifeline

__all__ = ["Lifeline"]
