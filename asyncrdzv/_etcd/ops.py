"""The parts of a transaction, and its reply. Every KV request of ours is one transaction."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias

from aetcd import rpc

# Dictionaries of a message's fields. protobuf builds a request from them in place, where it would
# copy each nested message.
Op: TypeAlias = dict[str, Any]
Compare: TypeAlias = dict[str, Any]

_EQUAL, _GREATER, _LESS = rpc.Compare.EQUAL, rpc.Compare.GREATER, rpc.Compare.LESS
_CREATE, _MOD, _VERSION = rpc.Compare.CREATE, rpc.Compare.MOD, rpc.Compare.VERSION
_LEASE, _VALUE = rpc.Compare.LEASE, rpc.Compare.VALUE


class KeyValue(Protocol):
    key: bytes
    value: bytes
    lease: int
    version: int
    create_revision: int
    mod_revision: int


class Found(Protocol):
    """The result of one `get`."""

    kvs: Sequence[KeyValue]
    count: int


class Span(NamedTuple):
    """The keys from `start` up to `end`, or the one key `start`."""

    start: bytes
    end: bytes = b""

    @classmethod
    def under(cls, prefix: bytes) -> "Span":
        return cls(prefix, prefix[:-1] + bytes([prefix[-1] + 1]))


class Reply:
    """What a transaction did: each `get` and each nested `when` that it reached, in order."""

    def __init__(self, response: Any) -> None:
        self._response = response
        self.revision: int = response.header.revision
        self.succeeded: bool = response.succeeded
        self._found: list[Found] | None = None

    @property
    def found(self) -> list[Found]:
        if self._found is None:
            self._found = _reached(self._response, "response_range")
        return self._found

    @property
    def nested(self) -> list[bool]:
        return [each.succeeded for each in _reached(self._response, "response_txn")]

    def by_key(self) -> dict[bytes, KeyValue]:
        return {kv.key: kv for found in self.found for kv in found.kvs}


def _reached(response: Any, wanted: str) -> list[Any]:
    results = []
    for each in response.responses:
        kind = each.WhichOneof("response")
        if kind == wanted:
            results.append(getattr(each, kind))
        if kind == "response_txn":
            results += _reached(each.response_txn, wanted)
    return results


def _span(where: bytes | Span) -> dict[str, Any]:
    return {"key": where} if isinstance(where, bytes) else {"key": where[0], "range_end": where[1]}


def get(where: bytes | Span, *, oldest_first: int = False, **options: int) -> Op:
    """`options` are those of etcd's range: `revision`, `limit`, `keys_only`, `count_only`.

    From etcd 3.7 on, `keys_only` leaves out each key's lease as well as its value.
    """
    if oldest_first:
        options.update(sort_target=rpc.RangeRequest.CREATE, sort_order=rpc.RangeRequest.ASCEND)
    return {"request_range": _span(where) | options}


def put(key: bytes, value: bytes, lease: int) -> Op:
    return {"request_put": {"key": key, "value": value, "lease": lease}}


def delete(where: bytes | Span) -> Op:
    return {"request_delete_range": _span(where)}


def when(compares: Iterable[Compare], then: Iterable[Op], otherwise: Iterable[Op] = ()) -> Op:
    """A nested transaction. Its compares see the state from before the outermost one."""
    return {"request_txn": {"compare": [*compares], "success": [*then], "failure": [*otherwise]}}


def puts(parts: Iterable[Op]) -> Iterator[dict[str, Any]]:
    """The `key`, `value` and `lease` of each put, nested ones too, to read or to change."""
    for part in parts:
        if "request_put" in part:
            yield part["request_put"]
        elif nested := part.get("request_txn"):
            yield from puts(nested["success"] + nested["failure"])


def size(parts: Iterable[Op]) -> int:
    return int(rpc.TxnRequest(success=parts).ByteSize())


def _compare(where: bytes | Span, target: int, result: int, **operand: int | bytes) -> Compare:
    return {**_span(where), "target": target, "result": result, **operand}


def absent(where: bytes | Span) -> Compare:
    return created_at(where, 0)


def exists(key: bytes) -> Compare:
    return _compare(key, _CREATE, _GREATER, create_revision=0)


def created_at(where: bytes | Span, revision: int) -> Compare:
    return _compare(where, _CREATE, _EQUAL, create_revision=revision)


def written_at(key: bytes, revision: int) -> Compare:
    """The key was last written at `revision`; 0 says that it is absent."""
    return _compare(key, _MOD, _EQUAL, mod_revision=revision)


def unwritten_since(where: Span, revision: int) -> Compare:
    """No key that is there now was written after `revision`. Blind to deletions."""
    return _compare(where, _MOD, _LESS, mod_revision=revision + 1)


def written_times(key: bytes, count: int) -> Compare:
    return _compare(key, _VERSION, _EQUAL, version=count)


def held_by(key: bytes, lease: int) -> Compare:
    return _compare(key, _LEASE, _EQUAL, lease=lease)


def value_is(key: bytes, value: bytes) -> Compare:
    return _compare(key, _VALUE, _EQUAL, value=value)


def value_above(key: bytes, value: bytes) -> Compare:
    """The key exists, and its value sorts after `value`."""
    return _compare(key, _VALUE, _GREATER, value=value)


def pin(gets: Iterable[Op], revision: int) -> None:
    """Make these reads see the keys as they were at `revision`."""
    for each in gets:
        each["request_range"]["revision"] = revision
