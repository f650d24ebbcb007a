"""One gRPC channel to one member of the cluster."""

import asyncio
from typing import Any

import grpc
from aetcd import rpc

from asyncrdzv import _runtime
from asyncrdzv._etcd.failures import Setback, classify
from asyncrdzv._etcd.url import Cluster, Endpoint

_OPTIONS = (
    # Or http_proxy captures even 127.0.0.1.
    ("grpc.enable_http_proxy", 0),
    # Or a new channel inherits an old one's connection and backoff.
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.enable_retries", 0),
    ("grpc.max_receive_message_length", -1),
    # Pings find a silent server when no request does. etcd hangs up on more frequent ones.
    ("grpc.keepalive_time_ms", 6000),
    ("grpc.keepalive_timeout_ms", 2000),
    ("grpc.http2.ping_timeout_ms", 2000),
    ("grpc.http2.max_pings_without_data", 0),
)


class Link:
    def __init__(self, cluster: Cluster, endpoint: Endpoint, pems: list[bytes | None]) -> None:
        """`pems` are the CA's certificate, the key and the client's certificate."""
        self.endpoint = endpoint
        #: How many answers have come; tells a slow link from a dead one.
        self.answers = 0
        #: This machine's address on its route to the cluster, once somebody has asked.
        self.local_address: str | None = None
        self._cluster = cluster
        self._calls: set[Any] = set()
        self._closed = False
        target = f"dns:///{endpoint}"
        if cluster.tls:
            credentials = grpc.ssl_channel_credentials(*pems)
            self._channel = rpc.secure_channel(target, credentials, _OPTIONS)
        else:
            self._channel = rpc.insecure_channel(target, _OPTIONS)
        self.kv = rpc.KVStub(self._channel)
        self.leases = rpc.LeaseStub(self._channel)
        self.watches = rpc.WatchStub(self._channel)

    @property
    def auth(self) -> Any:
        return rpc.AuthStub(self._channel)

    def connect(self) -> None:
        self._channel.get_state(try_to_connect=True)

    def calling(self, method: Any, *args: object, **options: object) -> "_Calling":
        """Start a call that ends with the `with` block or with the link."""
        if self._closed:
            raise Setback("the connection was replaced")
        return _Calling(self, method(*args, **options))

    def close(self) -> asyncio.Task[None]:
        self._closed = True
        for call in list(self._calls):
            call.cancel()
        return _runtime.spawn(self._channel.close())


class _Calling:
    """Classifies a call's failures."""

    def __init__(self, link: Link, call: Any) -> None:
        self._link, self._call = link, call

    def __enter__(self) -> Any:
        self._cancels = _cancels()
        self._link._calls.add(self._call)
        return self._call

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        link = self._link
        link._calls.discard(self._call)
        self._call.cancel()
        if isinstance(error, rpc.AioRpcError):
            raise classify(link._cluster, error.code(), error.details() or "") from None
        # gRPC reports a call that `close` has cancelled as if the caller's task had been.
        if kind is asyncio.CancelledError and link._closed and _cancels() == self._cancels:
            raise Setback("the connection was replaced") from None


def _cancels() -> int:
    task = asyncio.current_task()
    return task.cancelling() if task else 0
