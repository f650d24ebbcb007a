"""How one key of a store lies in etcd.

    values/<key>#queue/<id>      an item of its queue; the oldest goes first
    values/<key>#value           `int:<text>`, `raw:<bytes>`, or `split:<pieces> <id>`
    values/<key>#value+<amount>  an empty key, written once for each add of that amount
    values/<key>#woken           written when a barrier on it opens
    values/<key>#~<id>/<n>       a piece of a split value
    pieces/<id>/<n>              a piece of a split item

The order makes whatever a call reads or deletes one range.
"""

import re
import secrets
from collections.abc import Sequence

from asyncrdzv._etcd import KeyValue, Span
from asyncrdzv._protocol.keys import escape_store_key, unescape
from asyncrdzv._protocol.records import DamagedError
from asyncrdzv.errors import ConfigError

MAX_KEY_BYTES = 8191
MAX_VALUE_BYTES = 16 << 20
PIECE_BYTES = 1 << 20

#: Every tag but `int:` sorts after this, so that a transaction can refuse to add to text.
ABOVE_INTEGERS = b"j"

Text = str | bytes | bytearray | memoryview

_LEADING_INTEGER = re.compile(rb"\s*([+-]?)0*(\d{1,19})(?!\d)")
_MANIFEST = re.compile(rb"split:(\d+) ([0-9a-f]+)")


def key_text(key: Text) -> str:
    raw = _bytes("key", key)
    if len(raw) > MAX_KEY_BYTES:
        raise ConfigError(f"a key may have {MAX_KEY_BYTES:,} bytes, and this has {len(raw):,}")
    return raw.decode(errors="surrogateescape")


def value_bytes(value: Text, limit: int = MAX_VALUE_BYTES) -> bytes:
    raw = _bytes("value", value)
    if len(raw) > limit:
        raise ConfigError(
            f"a value may have {limit >> 20} MiB, and this has {len(raw):,} bytes; send large "
            "data through a collective or shared storage"
        )
    return raw


def _bytes(what: str, given: Text) -> bytes:
    if not isinstance(given, Text):
        raise TypeError(f"a {what} is str or bytes, not {type(given).__name__}")
    return given.encode(errors="surrogateescape") if isinstance(given, str) else bytes(given)


def integer(value: bytes) -> int | None:
    """What `add` reads in a value. Like TCPStore, it takes the leading 64-bit integer."""
    match = _LEADING_INTEGER.match(value)
    number = int(match[1] + match[2]) if match else None
    return number if number is not None and number == wrapped(number) else None


def wrapped(number: int) -> int:
    return (number + 2**63) % 2**64 - 2**63


def inline(value: bytes) -> bytes:
    return (b"raw:" if integer(value) is None else b"int:") + value


def unique() -> bytes:
    return secrets.token_hex(8).encode()


def manifest(count: int, id: bytes) -> bytes:
    return b"split:%d %s" % (count, id)


def unpack(kv: KeyValue) -> bytes | tuple[int, bytes]:
    """The value, or the count and id of its pieces."""
    stored = kv.value
    if stored.startswith((b"raw:", b"int:")):
        return stored[4:]
    if match := _MANIFEST.fullmatch(stored):
        return int(match[1]), match[2]
    raise damaged(kv.key)


def damaged(key: bytes) -> DamagedError:
    return DamagedError(
        f"{key.decode(errors='replace')!r} in etcd is damaged, or another program or a newer "
        "asyncrdzv wrote it; set or delete the key, upgrade, or use another prefix"
    )


def stem_of(etcd_key: bytes) -> bytes:
    return etcd_key[: etcd_key.rfind(b"#") + 1]


def is_content(etcd_key: bytes) -> bool:
    """Whether this makes its key exist: an item, a value or an amount."""
    return etcd_key < stem_of(etcd_key) + b"w"


def listed_key(root: bytes, etcd_key: bytes) -> str | None:
    """The user's key, if this is its value or an amount."""
    name, _, part = etcd_key.removeprefix(root + b"values/").rpartition(b"#")
    return unescape(name) if part.startswith(b"value") else None


class KeyLayout:
    """The etcd keys of one key."""

    __slots__ = ("base", "name", "stem")

    def __init__(self, root: bytes, key: Text) -> None:
        self.name = key_text(key)
        self.stem = b"%svalues/%s#" % (root, escape_store_key(self.name))
        self.base = self.stem + b"value"

    def amount(self, amount: int) -> bytes:
        return b"%s+%d" % (self.base, amount)

    @property
    def queue(self) -> bytes:
        return self.stem + b"queue/"

    @property
    def woken(self) -> bytes:
        return self.stem + b"woken"

    @property
    def pieces(self) -> bytes:
        return self.stem + b"~"

    @property
    def value(self) -> Span:
        """The value and its amounts."""
        return Span(self.base, self.stem + b"w")

    @property
    def content(self) -> Span:
        """Those and the queue."""
        return Span(self.stem, self.stem + b"w")

    @property
    def trail(self) -> Span:
        """All that a new value replaces, but for the value itself."""
        return Span(self.base + b"\0", Span.under(self.stem).end)

    def total(self, kvs: Sequence[KeyValue]) -> int:
        """The sum of a value and its amounts."""
        try:
            return wrapped(sum(map(self._term, kvs)))
        except ValueError:
            raise damaged(self.base) from None

    def _term(self, kv: KeyValue) -> int:
        if kv.key != self.base:
            return int(kv.key[len(self.base) + 1 :]) * kv.version
        number = integer(kv.value[4:]) if kv.value.startswith(b"int:") else None
        if number is None:
            raise ValueError
        return number
