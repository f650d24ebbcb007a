"""Sorts etcd's and gRPC's failures into those to retry and those to tell the user about."""

import grpc

from asyncrdzv._etcd.url import Cluster
from asyncrdzv.errors import ConfigError, RendezvousError


class LeaseGoneError(RendezvousError):
    """The request named a lease that etcd no longer has."""


class LeaseExistsError(RendezvousError):
    """An earlier try of this grant had landed."""


class CompactedError(RendezvousError):
    """The request named a revision that etcd no longer has: it was compacted, or restored."""


class FullError(RendezvousError):
    """etcd has reached its quota."""


class RetryableError(Exception):
    """One try failed, and another may work."""

    #: Whether etcd may have carried the request out all the same.
    delivered = True


class Unreachable(RetryableError):
    """No connection was made, so nothing was sent."""

    delivered = False


class NoAnswer(RetryableError):
    """No answer came in time."""


class NotServing(RetryableError):
    """The member answered, but cannot serve: it has no leader, say."""


class Busy(RetryableError):
    """The cluster works, and asks for another try."""


class TokenExpired(RetryableError):
    """The request needs a new login."""

    delivered = False


# gRPC's status codes are too coarse, and differ between etcd's releases; its texts do not.
_BY_TEXT: dict[str, type[Exception]] = {
    "requested lease not found": LeaseGoneError,
    "lease already exists": LeaseExistsError,
    "required revision has been compacted": CompactedError,
    "required revision is a future revision": CompactedError,
    "rpc not supported for learner": NotServing,
    "etcdserver: not leader": NotServing,
    "etcdserver: not capable": NotServing,
    "failed to connect to all addresses": Unreachable,
    "errors resolving": Unreachable,
    "DNS resolution failed": Unreachable,
    "leader changed": Busy,
    "too many requests": Busy,
    "invalid auth token": TokenExpired,
    "revision of auth store is old": TokenExpired,
    "revision in header is old": TokenExpired,
}
_NO_LOGIN = "user name is empty"
_REMEDIES: dict[str, tuple[type[RendezvousError], str]] = {
    "authentication failed": (
        ConfigError,
        "refused the password of user {user!r}; check ASYNCRDZV_PASSWORD, or the login in the URL",
    ),
    _NO_LOGIN: (
        ConfigError,
        "wants a login; set ASYNCRDZV_PASSWORD, and for another user than root, put user@ before "
        "the host in the URL",
    ),
    "permission denied": (
        ConfigError,
        "denied permission; give the user a role with readwrite on the URL's prefix, or put the "
        "prefix that it has in the URL",
    ),
    "database space exceeded": (
        FullError,
        "is full; run etcdctl compact, defrag and alarm disarm, and start etcd with "
        "--auto-compaction-retention or a larger --quota-backend-bytes",
    ),
    "request is too large": (
        ConfigError,
        "refused a request as too large; leave its --max-request-bytes at 1.5 MiB or more",
    ),
    "too many operations": (
        ConfigError,
        "refused a transaction as too long; leave its --max-txn-ops at 128 or more",
    ),
}
_PASSING = {
    grpc.StatusCode.UNAVAILABLE,
    grpc.StatusCode.UNKNOWN,
    grpc.StatusCode.INTERNAL,
    grpc.StatusCode.CANCELLED,
}


def classify(cluster: Cluster, code: grpc.StatusCode | None, details: str) -> Exception:
    for text, kind in _BY_TEXT.items():
        if text in details:
            return kind(details)
    if _NO_LOGIN in details and cluster.password:
        return TokenExpired(details)
    if "permission denied" in details and not (cluster.password or cluster.cert):
        details = _NO_LOGIN  # That is how etcd refuses a watch without one.
    for text, (error, remedy) in _REMEDIES.items():
        if text in details:
            return error(f"etcd at {cluster} {remedy.format(user=cluster.login_name)}")
    if code == grpc.StatusCode.DEADLINE_EXCEEDED:
        return NoAnswer("no answer in time")
    if code == grpc.StatusCode.UNIMPLEMENTED:
        return ConfigError(f"the server at {cluster} does not speak etcd's v3 API; check the port")
    if code is None or code in _PASSING:
        return NotServing(details) if details.startswith("etcdserver:") else RetryableError(details)
    return RendezvousError(f"etcd at {cluster} refused a request: {details}")
