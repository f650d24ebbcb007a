"""The public async store."""

import math
import operator
import weakref
from collections.abc import Iterable
from datetime import timedelta
from typing import Self

import anyio

from asyncrdzv import _runtime
from asyncrdzv._etcd import Span, connect, ops, parse_url
from asyncrdzv._protocol.keys import checked_id, store_root
from asyncrdzv._runtime import on_loop
from asyncrdzv._runtime.time import Deadline, Default, Duration, timeout_seconds
from asyncrdzv._store import counters, layout, queues, values
from asyncrdzv._store.layout import Slot, Text, value_bytes
from asyncrdzv._store.scope import Standalone
from asyncrdzv._store.session import Session
from asyncrdzv.errors import ConfigError


class Store:
    """The methods of `torch.distributed.Store`, as coroutines, on etcd.

    Keys and values are `str` or `bytes`; values come back as `bytes`. Every read sees every write
    that returned before it, and each write applies once. Use it with `async with`, or without.

    Args:
        url: Where etcd is.
        prefix: Names the store. Stores of one name share their keys, which stay until `clear()`.
        timeout: How long a call waits for a key, or for etcd. `None` waits for ever.
    """

    def __init__(self, url: str, *, prefix: str, timeout: Duration | None = 300) -> None:
        parsed = parse_url(url)
        root = store_root(parsed.prefix, checked_id("prefix", prefix))
        scope = Standalone(connect(parsed.cluster), root)
        self._timeout = timeout_seconds("timeout", timeout)
        self._session = Session(scope)
        self._label = f"{prefix!r} at {parsed}"
        self._owner: object = None
        weakref.finalize(self._session, _runtime.soon, scope.close).atexit = False

    @classmethod
    def _over(cls, session: Session, timeout: float, label: str, owner: object) -> Self:
        """A store on an existing session, which keeps `owner` alive."""
        store = cls.__new__(cls)
        store._session, store._timeout, store._label, store._owner = session, timeout, label, owner
        return store

    def __repr__(self) -> str:
        return f"<Store {self._label}>"

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        with anyio.CancelScope(shield=True):
            await self.close()

    @property
    def timeout(self) -> timedelta | None:
        """How long a call waits."""
        return None if self._timeout == math.inf else timedelta(seconds=self._timeout)

    def _slot(self, key: Text) -> Slot:
        return Slot(self._session.scope.root, key)

    def _slots(self, keys: Iterable[Text]) -> list[Slot]:
        if isinstance(keys, Text):
            raise TypeError("expected a list of keys; put the one key in a list")
        return [self._slot(key) for key in keys]

    def _deadline(self, timeout: Duration | Default | None = Default.TIMEOUT) -> Deadline:
        if isinstance(timeout, Default):
            return Deadline(self._timeout)
        return Deadline(timeout_seconds("timeout", timeout))

    @on_loop
    async def set(self, key: Text, value: Text) -> None:
        """Set `key` to `value`."""
        await values.set_one(self._session, self._slot(key), value_bytes(value), self._deadline())

    @on_loop
    async def get(self, key: Text) -> bytes:
        """Wait for `key`, and return its value."""
        return await values.get_one(self._session, self._slot(key), self._deadline())

    @on_loop
    async def add(self, key: Text, value: int) -> int:
        """Add to a 64-bit counter that starts at 0, and return the new total."""
        amount = operator.index(value)
        if amount != layout.wrapped(amount):
            raise ConfigError("the amount to add must fit in a signed 64-bit integer")
        return await counters.add(self._session, self._slot(key), amount, self._deadline())

    @on_loop
    async def compare_set(self, key: Text, expected_value: Text, desired_value: Text) -> bytes:
        """Set `key` if it holds `expected_value`, and return the value that it has afterwards.

        A missing key is set if `expected_value` is empty. Otherwise it stays missing, and the
        result is `expected_value`, as with `TCPStore`.
        """
        expected, desired = value_bytes(expected_value), value_bytes(desired_value)

        def swap(old: bytes | None) -> bytes | None:
            return desired if (old or b"") == expected else None

        result = await values.update(self._session, self._slot(key), swap, self._deadline())
        return expected if result is None else result

    @on_loop
    async def append(self, key: Text, value: Text) -> None:
        """Append to the value of `key`, which starts empty."""
        tail = value_bytes(value)

        def extend(old: bytes | None) -> bytes:
            return value_bytes((old or b"") + tail)

        await values.update(self._session, self._slot(key), extend, self._deadline())

    @on_loop
    async def check(self, keys: Iterable[Text]) -> bool:
        """Whether all `keys` exist now. A queue exists while it has an item."""
        return not await values.absent(self._session, self._slots(keys), self._deadline())

    @on_loop
    async def wait(
        self, keys: Iterable[Text], timeout: Duration | Default | None = Default.TIMEOUT
    ) -> None:
        """Wait until each of `keys` has been set."""
        await values.wait(self._session, self._slots(keys), self._deadline(timeout))

    @on_loop
    async def delete_key(self, key: Text) -> bool:
        """Delete `key`, and return whether it existed."""
        return await values.delete(self._session, self._slot(key), self._deadline())

    @on_loop
    async def num_keys(self) -> int:
        """How many keys there are, queues apart."""
        return len(await values.names(self._session, self._deadline()))

    @on_loop
    async def list_keys(self) -> list[str]:
        """All keys, queues apart."""
        return await values.names(self._session, self._deadline())

    @on_loop
    async def multi_get(self, keys: Iterable[Text]) -> list[bytes]:
        """Wait for all `keys`, and return their values as of one moment."""
        return await values.get(self._session, self._slots(keys), self._deadline())

    @on_loop
    async def multi_set(self, keys: Iterable[Text], values: Iterable[Text]) -> None:
        """Set each key to its value. Up to 60 short keys with 1 MiB of values are set at once."""
        await self._set_all(self._slots(keys), [value_bytes(value) for value in values])

    async def _set_all(self, slots: list[Slot], raw: list[bytes]) -> None:
        if len(slots) != len(raw):
            raise ConfigError(f"multi_set got {len(slots)} keys and {len(raw)} values")
        await values.set_all(self._session, zip(slots, raw, strict=True), self._deadline())

    @on_loop
    async def queue_push(self, key: Text, value: Text) -> None:
        """Add an item to the end of the queue `key`."""
        await queues.push(self._session, self._slot(key), value_bytes(value), self._deadline())

    @on_loop
    async def queue_pop(self, key: Text, block: bool = True) -> bytes:
        """Take the oldest item. Waits for one, or without `block` raises `QueueEmptyError`."""
        return await queues.pop(self._session, self._slot(key), block, self._deadline())

    @on_loop
    async def queue_len(self, key: Text) -> int:
        """How many items the queue `key` has."""
        return await queues.length(self._session, self._slot(key), self._deadline())

    @on_loop
    async def barrier(
        self, key: Text, world_size: int, timeout: Duration | Default | None = Default.TIMEOUT
    ) -> None:
        """Add 1 to `key`, and wait until it reaches `world_size`. A key serves once."""
        size = operator.index(world_size)
        await counters.barrier(self._session, self._slot(key), size, self._deadline(timeout))

    @on_loop
    async def set_timeout(self, timeout: Duration | None) -> None:
        """Change how long later calls wait."""
        self._timeout = timeout_seconds("timeout", timeout)

    @on_loop
    async def has_extended_api(self) -> bool:
        """Always true: `append`, `multi_get` and `multi_set` are there."""
        return True

    async def clone(self) -> "Store":
        """Another handle on the same keys, with a timeout of its own."""
        return self._clone()

    def _clone(self) -> "Store":
        return Store._over(self._session, self._timeout, self._label, self._owner)

    @on_loop
    async def clear(self) -> None:
        """Delete every key and queue."""
        root = self._session.scope.root
        parts = [ops.delete(Span.under(root + part)) for part in (b"values/", b"pieces/")]
        await self._session.write(parts, self._deadline())

    @on_loop
    async def close(self) -> None:
        """Release the lease that a standalone store writes with. Its keys stay."""
        await self._session.scope.close()
