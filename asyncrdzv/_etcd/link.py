"""One gRPC channel to one member of the cluster."""

import asyncio
import contextlib
from collections.abc import Iterator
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
    def __init__(self, cluster: Cluster, endpoint: Endpoint) -> None:
        self.endpoint = endpoint
        #: How many answers have come; tells a slow link from a dead one.
        self.answers = 0
        self._cluster = cluster
        self._calls: set[Any] = set()
        self._closed = False
        target = f"dns:///{endpoint}"
        if cluster.tls:
            files = (cluster.cacert, cluster.key, cluster.cert)
            credentials = grpc.ssl_channel_credentials(
                *(f.read_bytes() if f else None for f in files)
            )
            self._channel = rpc.secure_channel(target, credentials, _OPTIONS)
        else:
            self._channel = rpc.insecure_channel(target, _OPTIONS)
        self.kv = rpc.KVStub(self._channel)
        self.leases = rpc.LeaseStub(self._channel)
        self.watches = rpc.WatchStub(self._channel)

    @property
    def auth(self) -> Any:
        return rpc.AuthStub(self._channel)

    @contextlib.contextmanager
    def calling(self, method: Any, *args: object, **options: object) -> Iterator[Any]:
        """Start a call that ends with the block or with the link, and classify its failures."""
        if self._closed:
            raise Setback("the connection was replaced")
        task = asyncio.current_task()
        assert task
        cancels = task.cancelling()
        call = method(*args, **options)
        self._calls.add(call)
        try:
            yield call
        except rpc.AioRpcError as error:
            raise classify(self._cluster, error.code(), error.details() or "") from None
        except asyncio.CancelledError:
            if self._closed and task.cancelling() == cancels:
                raise Setback("the connection was replaced") from None
            raise
        finally:
            self._calls.discard(call)
            call.cancel()

    def close(self) -> asyncio.Task[None]:
        self._closed = True
        for call in list(self._calls):
            call.cancel()
        return _runtime.spawn(self._channel.close())
