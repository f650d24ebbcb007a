"""The store: keys, counters, waits and queues. It is handed a fence, and knows no rounds."""

from asyncrdzv._store.blocking import BlockingStore
from asyncrdzv._store.handle import StoreHandle
from asyncrdzv._store.store import Store

__all__ = ["BlockingStore", "Store", "StoreHandle"]
