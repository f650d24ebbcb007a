"""The public async store."""

import operator
from collections.abc import AsyncGenerator, Iterable
from datetime import timedelta
from typing import Self

import anyio

from asyncrdzv._runtime import Facade, bridge, facade_over
from asyncrdzv._runtime.time import Default, Duration, timeout_seconds
from asyncrdzv._store import counters, layout, queues, values
from asyncrdzv._store.handle import StoreHandle
from asyncrdzv._store.layout import Text, value_bytes
from asyncrdzv._store.values import set_all
from asyncrdzv.errors import ConfigError


class Store(Facade[StoreHandle]):
    """The methods of `torch.distributed.Store`, as coroutines, on etcd.

    Keys and values are `str` or `bytes`; values come back as `bytes`. Every read sees every write
    that returned before it, and each write applies once. Use it with `async with`, or without.

    Args:
        url: Where etcd is.
        prefix: Names the store. Stores of one name share their keys, which stay until `clear()`.
        timeout: How long a call waits for a key, or for etcd. `None` waits for ever.
    """

    def __init__(self, url: str, *, prefix: str, timeout: Duration | None = 300) -> None:
        self._handle = StoreHandle.standalone(url, prefix, timeout)

    def __repr__(self) -> str:
        return f"<Store {self._handle.label}>"

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        with anyio.CancelScope(shield=True):
            await self.close()

    @property
    def timeout(self) -> timedelta | None:
        """How long a call waits."""
        return self._handle.timeout_as_given

    async def set(self, key: Text, value: Text) -> None:
        """Set `key` to `value`."""
        store = self._handle
        await bridge.call(
            values.set_one(store.session, store.slot(key), value_bytes(value), store.deadline())
        )

    async def get(self, key: Text) -> bytes:
        """Wait for `key`, and return its value."""
        store = self._handle
        return await bridge.call(values.get_one(store.session, store.slot(key), store.deadline()))

    async def watch(self, key: Text) -> AsyncGenerator[bytes, None]:
        """Wait for `key` as `get` does, and yield its value and then each new one.

        Only the first value has a timeout, so it outlasts any reconnect. A reader that falls behind
        skips to the latest value, and a deletion yields nothing. In a round's store it raises
        `StaleRoundError` once the round is broken.
        """
        store = self._handle
        slot, seen, deadline = store.slot(key), 0, store.deadline()
        while True:
            value, seen = await bridge.call(
                values.next_version(store.session, slot, seen, deadline)
            )
            deadline = store.deadline(None)
            yield value

    async def add(self, key: Text, value: int) -> int:
        """Add to a 64-bit counter that starts at 0, and return the new total."""
        store = self._handle
        amount = operator.index(value)
        if amount != layout.wrapped(amount):
            raise ConfigError("the amount to add must fit in a signed 64-bit integer")
        return await bridge.call(
            counters.add(store.session, store.slot(key), amount, store.deadline())
        )

    async def compare_set(self, key: Text, expected_value: Text, desired_value: Text) -> bytes:
        """Set `key` if it holds `expected_value`, and return the value that it has afterwards.

        A missing key is set if `expected_value` is empty. Otherwise it stays missing, and the
        result is `expected_value`, as with `TCPStore`.
        """
        store = self._handle
        expected, desired = value_bytes(expected_value), value_bytes(desired_value)

        def swap(old: bytes | None) -> bytes | None:
            return desired if (old or b"") == expected else None

        result = await bridge.call(
            values.update(store.session, store.slot(key), swap, store.deadline())
        )
        return expected if result is None else result

    async def append(self, key: Text, value: Text) -> None:
        """Append to the value of `key`, which starts empty."""
        store = self._handle
        tail = value_bytes(value)

        def extend(old: bytes | None) -> bytes:
            return value_bytes((old or b"") + tail)

        await bridge.call(values.update(store.session, store.slot(key), extend, store.deadline()))

    async def check(self, keys: Iterable[Text]) -> bool:
        """Whether all `keys` exist now. A queue exists while it has an item."""
        store = self._handle
        return not await bridge.call(
            values.absent(store.session, store.slots(keys), store.deadline())
        )

    async def wait(
        self, keys: Iterable[Text], timeout: Duration | Default | None = Default.TIMEOUT
    ) -> None:
        """Wait until each of `keys` has been set."""
        store = self._handle
        await bridge.call(values.wait(store.session, store.slots(keys), store.deadline(timeout)))

    async def delete_key(self, key: Text) -> bool:
        """Delete `key`, and return whether it existed."""
        store = self._handle
        return await bridge.call(values.delete(store.session, store.slot(key), store.deadline()))

    async def num_keys(self) -> int:
        """How many keys there are, queues apart."""
        store = self._handle
        return len(await bridge.call(values.names(store.session, store.deadline())))

    async def list_keys(self) -> list[str]:
        """All keys, queues apart."""
        store = self._handle
        return await bridge.call(values.names(store.session, store.deadline()))

    async def multi_get(self, keys: Iterable[Text]) -> list[bytes]:
        """Wait for all `keys`, and return their values as of one moment."""
        store = self._handle
        return await bridge.call(values.get(store.session, store.slots(keys), store.deadline()))

    async def multi_set(self, keys: Iterable[Text], values: Iterable[Text]) -> None:
        """Set each key to its value. Up to 60 short keys with 1 MiB of values are set at once."""
        store = self._handle
        slots, raw = store.slots(keys), [value_bytes(value) for value in values]
        if len(slots) != len(raw):
            raise ConfigError(f"multi_set got {len(slots)} keys and {len(raw)} values")
        await bridge.call(set_all(store.session, zip(slots, raw, strict=True), store.deadline()))

    async def queue_push(self, key: Text, value: Text) -> None:
        """Add an item to the end of the queue `key`."""
        store = self._handle
        await bridge.call(
            queues.push(store.session, store.slot(key), value_bytes(value), store.deadline())
        )

    async def queue_pop(self, key: Text, block: bool = True) -> bytes:
        """Take the oldest item. Waits for one, or without `block` raises `QueueEmptyError`."""
        store = self._handle
        return await bridge.call(
            queues.pop(store.session, store.slot(key), block, store.deadline())
        )

    async def queue_len(self, key: Text) -> int:
        """How many items the queue `key` has."""
        store = self._handle
        return await bridge.call(queues.length(store.session, store.slot(key), store.deadline()))

    async def barrier(
        self, key: Text, world_size: int, timeout: Duration | Default | None = Default.TIMEOUT
    ) -> None:
        """Add 1 to `key`, and wait until it reaches `world_size`. A key serves once."""
        store = self._handle
        size = operator.index(world_size)
        await bridge.call(
            counters.barrier(store.session, store.slot(key), size, store.deadline(timeout))
        )

    async def set_timeout(self, timeout: Duration | None) -> None:
        """Change how long later calls wait."""
        self._handle.timeout = timeout_seconds("timeout", timeout)

    async def has_extended_api(self) -> bool:
        """Always true: `append`, `multi_get` and `multi_set` are there."""
        return True

    async def clone(self) -> "Store":
        """Another handle on the same keys, with a timeout of its own."""
        return facade_over(Store, self._handle.clone())

    async def clear(self) -> None:
        """Delete every key and queue."""
        store = self._handle
        await bridge.call(values.clear(store.session, store.deadline()))

    async def close(self) -> None:
        """Release the lease that a standalone store writes with. Its keys stay."""
        await bridge.call(self._handle.session.scope.close())
