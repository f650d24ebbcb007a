"""The store without `await`."""

from collections.abc import Iterator
from datetime import timedelta
from typing import Self

from asyncrdzv._runtime import Facade, blocking, bridge, facade_over
from asyncrdzv._runtime.time import Duration
from asyncrdzv._store.handle import StoreHandle
from asyncrdzv._store.layout import Text
from asyncrdzv._store.store import Store


class BlockingStore(Facade[StoreHandle]):
    """`Store` without `await`. Any number of threads may share one."""

    def __init__(self, url: str, *, prefix: str, timeout: Duration | None = 300) -> None:
        self._handle = StoreHandle.standalone(url, prefix, timeout)

    def __repr__(self) -> str:
        return f"<BlockingStore {self._handle.label}>"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    @property
    def timeout(self) -> timedelta | None:
        """How long a call waits."""
        return self._handle.timeout_as_given

    def clone(self) -> "BlockingStore":
        """Another handle on the same keys, with a timeout of its own."""
        return facade_over(BlockingStore, self._handle.clone())

    def watch(self, key: Text) -> Iterator[bytes]:
        """As `Store.watch`, for a plain `for` loop."""
        values = facade_over(Store, self._handle).watch(key)
        while True:
            yield bridge.drive(anext(values))

    set = blocking(Store.set)
    get = blocking(Store.get)
    add = blocking(Store.add)
    compare_set = blocking(Store.compare_set)
    append = blocking(Store.append)
    check = blocking(Store.check)
    wait = blocking(Store.wait)
    delete_key = blocking(Store.delete_key)
    num_keys = blocking(Store.num_keys)
    list_keys = blocking(Store.list_keys)
    multi_get = blocking(Store.multi_get)
    multi_set = blocking(Store.multi_set)
    queue_push = blocking(Store.queue_push)
    queue_pop = blocking(Store.queue_pop)
    queue_len = blocking(Store.queue_len)
    barrier = blocking(Store.barrier)
    set_timeout = blocking(Store.set_timeout)
    has_extended_api = blocking(Store.has_extended_api)
    clear = blocking(Store.clear)
    close = blocking(Store.close)
