"""One gRPC channel to one member of the cluster."""

import asyncio
import contextlib
from collections.abc import Coroutine, Iterator
from typing import Any

import grpc
from aetcd import rpc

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
    """A channel and its calls. Each call fails with a `Setback` or with an error for the user."""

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

    @contextlib.contextmanager
    def calling(self, method: Any, *args: object, **options: object) -> Iterator[Any]:
        """Start a call that ends with the `with` block or with the link."""
        if self._closed:
            raise Setback("the connection was replaced")
        call, cancels = method(*args, **options), _cancels()
        self._calls.add(call)
        try:
            yield call
        except rpc.AioRpcError as error:
            raise classify(self._cluster, error.code(), error.details() or "") from None
        except asyncio.CancelledError:
            # gRPC reports a call that `close` has cancelled as if the caller's task had been.
            if self._closed and _cancels() == cancels:
                raise Setback("the connection was replaced") from None
            raise
        finally:
            self._calls.discard(call)
            call.cancel()

    def close(self) -> Coroutine[Any, Any, None]:
        """End all calls now. Awaiting the result frees the channel."""
        self._closed = True
        for call in list(self._calls):
            call.cancel()
        closing: Coroutine[Any, Any, None] = self._channel.close()
        return closing


def _cancels() -> int:
    task = asyncio.current_task()
    return task.cancelling() if task else 0
