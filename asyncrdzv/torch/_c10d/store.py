"""`EtcdStore`: a `torch.distributed.Store` whose work runs on the background loop."""

import functools
import os
from collections import deque
from collections.abc import Callable, Iterable
from datetime import timedelta
from typing import Concatenate, ParamSpec, Self, TypeVar

import torch.distributed as dist

from asyncrdzv._rendezvous import BlockingMembership, Membership
from asyncrdzv._runtime import facade_over, handle_of
from asyncrdzv._runtime.time import Default, Duration
from asyncrdzv._store import BlockingStore, StoreHandle
from asyncrdzv._store.layout import Text
from asyncrdzv.errors import RendezvousError
from asyncrdzv.torch._c10d.errors import for_torch

P = ParamSpec("P")
T = TypeVar("T")

# With this, gloo fetches its peers' addresses in one multi_get, not a wait and a get for each.
# putenv leaves os.environ alone, so torchrun does not pass it on to its workers.
if "GLOO_ENABLE_STORE_V2_API" not in os.environ:
    os.putenv("GLOO_ENABLE_STORE_V2_API", "1")

_FOREVER = timedelta(days=36_500)


class _Pins:
    """Keeps stores alive. torch's C++ holds no reference to a Python store, and fails without it.

    Each stays until it is closed or its round is over, and the last few for longer, so that a
    late call still gets an answer.
    """

    def __init__(self) -> None:
        #: Each store, with its handle and the store that it is a clone of.
        self._pinned: dict[EtcdStore, tuple[StoreHandle, EtcdStore | None]] = {}
        self._released: deque[EtcdStore] = deque(maxlen=8)

    def pin(self, store: "EtcdStore", handle: StoreHandle, original: "EtcdStore | None") -> None:
        for other, (others_handle, _) in list(self._pinned.items()):
            if others_handle.over:
                self.release(other)
        self._pinned[store] = handle, original

    def release(self, store: "EtcdStore") -> None:
        """Its clones go with it."""
        if pinned := self._pinned.pop(store, None):
            pinned[0].owner = None
            self._released.append(store)
        for clone, (_, original) in list(self._pinned.items()):
            if original is store:
                self.release(clone)


_pins = _Pins()


def _for_torch(
    method: Callable[Concatenate[BlockingStore, P], T],
) -> Callable[Concatenate["EtcdStore", P], T]:
    @functools.wraps(method)
    def facade(self: "EtcdStore", /, *args: P.args, **kwargs: P.kwargs) -> T:
        # C++ sets the timeout without telling us.
        handle_of(self._store).timeout = self.timeout.total_seconds()
        try:
            return method(self._store, *args, **kwargs)
        except RendezvousError as error:
            raise for_torch(error) from None

    return facade


class EtcdStore(dist.Store):
    """A `torch.distributed.Store` on etcd, with the methods and the arguments of `Store`.

    Its errors are both asyncrdzv's and torch's: `DistStoreError`, `DistNetworkError` or
    `QueueEmptyError`. It stays usable from torch's C++ until `close()`, or the end of its round,
    even if the program drops it.
    """

    timeout: timedelta

    def __init__(self, url: str, *, prefix: str, timeout: Duration | None = 300) -> None:
        self._adopt(StoreHandle.standalone(url, prefix, timeout), None)

    @classmethod
    def from_membership(cls, membership: Membership | BlockingMembership) -> Self:
        """The store of a membership's round."""
        return cls._of(handle_of(membership).store, None)

    @classmethod
    def _of(cls, handle: StoreHandle, original: "EtcdStore | None") -> Self:
        store = cls.__new__(cls)
        cls._adopt(store, handle.clone(), original)
        return store

    def _adopt(self, handle: StoreHandle, original: "EtcdStore | None") -> None:
        dist.Store.__init__(self)
        self._store = facade_over(BlockingStore, handle)
        timeout = handle.timeout_as_given
        self.set_timeout(_FOREVER if timeout is None else timeout)
        _pins.pin(self, handle, original)

    def __repr__(self) -> str:
        return f"<EtcdStore {handle_of(self._store).label}>"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def close(self) -> None:
        """Let this store and its clones be collected, once torch has done with them."""
        _pins.release(self)
        self._store.close()

    def clone(self) -> Self:
        """Another handle on the same keys, with a timeout of its own."""
        clone = self._of(handle_of(self._store), self)
        clone.set_timeout(self.timeout)
        return clone

    def has_extended_api(self) -> bool:
        """Always true."""
        return True

    def wait(self, keys: Iterable[Text], timeout: Duration | None = None) -> None:
        """Wait until each of `keys` has been set; without `timeout`, for the store's own."""
        self._wait(keys, Default.TIMEOUT if timeout is None else timeout)

    def barrier(self, key: Text, world_size: int, timeout: Duration | None = None) -> None:
        """Add 1 to `key`, and wait until it reaches `world_size`."""
        self._barrier(key, world_size, Default.TIMEOUT if timeout is None else timeout)

    _wait = _for_torch(BlockingStore.wait)
    _barrier = _for_torch(BlockingStore.barrier)
    set = _for_torch(BlockingStore.set)
    get = _for_torch(BlockingStore.get)
    add = _for_torch(BlockingStore.add)
    compare_set = _for_torch(BlockingStore.compare_set)
    append = _for_torch(BlockingStore.append)
    check = _for_torch(BlockingStore.check)
    multi_get = _for_torch(BlockingStore.multi_get)
    multi_set = _for_torch(BlockingStore.multi_set)
    list_keys = _for_torch(BlockingStore.list_keys)
    queue_push = _for_torch(BlockingStore.queue_push)
    queue_pop = _for_torch(BlockingStore.queue_pop)
    queue_len = _for_torch(BlockingStore.queue_len)
    clear = _for_torch(BlockingStore.clear)
    # torch's C++ looks these two up under other names.
    delete_key = deleteKey = _for_torch(BlockingStore.delete_key)
    num_keys = getNumKeys = _for_torch(BlockingStore.num_keys)
