"""One gRPC channel to one member of the cluster."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable, Coroutine, Iterable, Iterator
from typing import Any

import grpc
from aetcd import rpc
from grpc.aio import Metadata

from asyncrdzv._etcd.failures import RetryableError, classify
from asyncrdzv._etcd.url import Cluster, Endpoint
from asyncrdzv._runtime.time import Signal
from asyncrdzv.errors import RendezvousError

#: Makes a member that is cut off from its leader fail, where it would keep a silent watch open.
NEEDS_LEADER = Metadata(("hasleader", "true"))

_OPTIONS = (
    # Or http_proxy captures even 127.0.0.1.
    ("grpc.enable_http_proxy", 0),
    # Or a new channel inherits an old one's connection and backoff.
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.enable_retries", 0),
    ("grpc.max_receive_message_length", -1),
    # One name may stand for several members, and gRPC would pick the first every time.
    ("grpc.service_config", '{"loadBalancingConfig":[{"pick_first":{"shuffleAddressList":true}}]}'),
    # gRPC measures the bandwidth with pings, which time out behind a large reply on a slow link.
    ("grpc.http2.bdp_probe", 0),
)
# A ping goes out once nothing has arrived for a while, so it finds a silent server and spares a
# slow one. etcd hangs up on more frequent ones.
_IMPATIENT = (
    ("grpc.keepalive_time_ms", 6000),
    ("grpc.keepalive_timeout_ms", 2000),
    ("grpc.http2.ping_timeout_ms", 2000),
    ("grpc.http2.max_pings_without_data", 0),
    # Despite its name, this is how long connecting may take.
    ("grpc.min_reconnect_backoff_ms", 8000),
)


class Link:
    """A channel and its calls. A call fails with a `RetryableError` or an error for the user.

    It connects at its first call. Unless it is `patient`, 8 s of silence end all of its calls.
    """

    def __init__(
        self,
        cluster: Cluster,
        endpoint: Endpoint,
        pems: list[bytes | None],
        *,
        patient: bool = False,
    ) -> None:
        """`pems` are the CA's certificate, the key and the client's certificate."""
        self.endpoint = endpoint
        #: How many answers have come, here or aside; tells a slow link from a dead one.
        self.answers = 0
        #: This machine's address on its route to the cluster, once somebody has asked.
        self.local_address: str | None = None
        self._cluster, self._pems = cluster, pems
        self._calls: set[Any] = set()
        self._call_ended = Signal()
        self._closed = False
        self._aside: Link | None = None
        target, options = f"dns:///{endpoint}", _OPTIONS + (() if patient else _IMPATIENT)
        if cluster.tls:
            credentials = grpc.ssl_channel_credentials(*pems)
            self._channel = rpc.secure_channel(target, credentials, options)
        else:
            self._channel = rpc.insecure_channel(target, options)
        self.kv = rpc.KVStub(self._channel)
        self.leases = rpc.LeaseStub(self._channel)
        self.watches = rpc.WatchStub(self._channel)

    @property
    def auth(self) -> Any:
        return rpc.AuthStub(self._channel)

    @property
    def aside(self) -> "Link":
        """A second link to the endpoint, for small calls that must not queue behind large ones."""
        self._check_open()
        self._aside = self._aside or self.twin()
        return self._aside

    def twin(self, *, patient: bool = False) -> "Link":
        """Another link to the same endpoint, which the caller must close."""
        return Link(self._cluster, self.endpoint, self._pems, patient=patient)

    async def retire(self, aside: "Link") -> None:
        """Later calls get a new `aside`. The old one is closed once its calls have ended."""
        if aside is self._aside:
            self._aside = None
            await aside.close_when_quiet()

    def connect(self) -> None:
        self._channel.get_state(try_to_connect=True)

    @contextlib.contextmanager
    def calling(self, method: Any, *args: object, **options: object) -> Iterator[Any]:
        """Start a call that ends with the `with` block or with the link."""
        self._check_open()
        call, cancels = method(*args, **options), _cancels()
        self._calls.add(call)
        try:
            yield call
        except rpc.AioRpcError as error:
            raise classify(self._cluster, error.code(), error.details() or "") from None
        except asyncio.CancelledError:
            # gRPC reports a call that `close` has cancelled as if the caller's task had been.
            if self._closed and _cancels() == cancels:
                raise RetryableError("the connection was replaced") from None
            raise
        finally:
            self._calls.discard(call)
            self._call_ended.notify()
            call.cancel()

    @contextlib.contextmanager
    def streaming(
        self, method: Any, requests: Iterable[object], **options: object
    ) -> Iterator[tuple[Any, Callable[[], None]]]:
        """Like `calling`, and also gives a function that closes the stream of requests.

        gRPC's own `write` waits for ever if its call is cancelled while the channel connects.
        """
        finished = asyncio.Event()

        async def held_open() -> AsyncIterator[object]:
            for request in requests:
                yield request
            await finished.wait()

        try:
            with self.calling(method, held_open(), **options) as call:
                yield call, finished.set
        finally:
            finished.set()

    async def probe(self, metadata: Metadata, seconds: float) -> Any:
        """Raise a `RetryableError` unless the member can serve a read. A refusal gives `None`."""
        request = rpc.RangeRequest(key=b"asyncrdzv", count_only=True)
        with (
            contextlib.suppress(RendezvousError),
            self.calling(self.kv.Range, request, timeout=seconds, metadata=metadata) as call,
        ):
            return await call
        return None

    def close(self) -> Coroutine[Any, Any, None]:
        """End all calls now. Awaiting the result frees the channel."""
        self.end_calls()
        return self._free()

    def end_calls(self) -> None:
        self._closed = True
        for call in list(self._calls):
            call.cancel()
        if self._aside:
            self._aside.end_calls()

    async def close_when_quiet(self) -> None:
        try:
            await self._call_ended.until(lambda: not self._calls)
        finally:
            await self.close()

    async def _free(self) -> None:
        await self._channel.close()
        if self._aside:
            await self._aside.close()

    def _check_open(self) -> None:
        if self._closed:
            raise RetryableError("the connection was replaced")


def _cancels() -> int:
    task = asyncio.current_task()
    return task.cancelling() if task else 0
