"""The store without `await`."""

from datetime import timedelta
from typing import Self

from asyncrdzv._runtime import blocking
from asyncrdzv._runtime.time import Duration
from asyncrdzv._store.store import Store


class BlockingStore:
    """`Store` without `await`. Any number of threads may share one."""

    def __init__(self, url: str, *, prefix: str, timeout: Duration | None = 300) -> None:
        self._async = Store(url, prefix=prefix, timeout=timeout)

    @classmethod
    def _wrap(cls, store: Store) -> Self:
        twin = cls.__new__(cls)
        twin._async = store
        return twin

    def __repr__(self) -> str:
        return f"<BlockingStore {self._async._label}>"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    @property
    def timeout(self) -> timedelta | None:
        """How long a call waits."""
        return self._async.timeout

    def clone(self) -> "BlockingStore":
        """Another handle on the same keys, with a timeout of its own."""
        return BlockingStore._wrap(self._async._clone())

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
