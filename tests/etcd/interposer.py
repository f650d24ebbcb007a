"""A gRPC server that passes calls on to a real etcd, and lets a test step in."""

import concurrent.futures
import contextlib
import itertools
import re

import grpc

from asyncrdzv._etcd import connect, parse_url

_STREAMS = ("/Watch", "/LeaseKeepAlive")


class Refusal(Exception):
    """Takes a status code and its details."""


class Interposer(grpc.GenericRpcHandler):
    """Calls `before(method, context)`, and returns `after(method, request, reply)`.

    Either may block, or raise a `Refusal`. A method is named like "Txn", and messages are bytes.
    """

    def __init__(self, url):
        self._target = parse_url(url)
        self.before = lambda method, context: None
        self.after = lambda method, request, reply: reply

    def __enter__(self):
        options = [("grpc.enable_http_proxy", 0), ("grpc.http2.max_ping_strikes", 0)]
        self._channel = grpc.insecure_channel(str(self._target.cluster), options)
        self._server = grpc.server(concurrent.futures.ThreadPoolExecutor(32), [self], None, options)
        self.address = f"127.0.0.1:{self._server.add_insecure_port('127.0.0.1:0')}"
        self.url = f"etcd://{self.address}{self._target.prefix}"
        self._server.start()
        return self

    def __exit__(self, *_):
        self._server.stop(None).wait()
        self._channel.close()

    def ahead_of(self, url):
        """`url` with this server as one more member, which this process will try first."""
        both = re.sub(r"(://(.*@)?)", rf"\g<1>{self.address},", url, count=1)
        connection = connect(parse_url(both).cluster)
        connection._endpoints = itertools.cycle(connection.cluster.endpoints)
        return both

    def service(self, details):
        path, method = details.method, details.method.rpartition("/")[2]
        metadata = [each for each in details.invocation_metadata if each.key != "user-agent"]

        def unary(request, context):
            with _passing_errors(context):
                self.before(method, context)
                reply = self._channel.unary_unary(path)(request, metadata=metadata)
                return self.after(method, request, reply)

        def stream(requests, context):
            with _passing_errors(context):
                self.before(method, context)
                call = self._channel.stream_stream(path)(_quietly(requests), metadata=metadata)
                context.add_callback(call.cancel)
                yield from call

        if path.endswith(_STREAMS):
            return grpc.stream_stream_rpc_method_handler(stream)
        return grpc.unary_unary_rpc_method_handler(unary)


@contextlib.contextmanager
def _passing_errors(context):
    try:
        yield
    except Refusal as refusal:
        context.abort(*refusal.args)
    except grpc.RpcError as error:
        context.abort(error.code(), error.details())


def _quietly(requests):
    with contextlib.suppress(grpc.RpcError):
        yield from requests
