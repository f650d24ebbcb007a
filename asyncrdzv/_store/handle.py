"""What `Store`, `BlockingStore` and torch's `EtcdStore` have in common."""

import math
import weakref
from collections.abc import Iterable
from datetime import timedelta
from typing import Self

import attrs

from asyncrdzv._etcd import connect, parse_url
from asyncrdzv._protocol.keys import checked_id, store_root
from asyncrdzv._runtime import bridge
from asyncrdzv._runtime.time import Deadline, Default, Duration, timeout_seconds
from asyncrdzv._store.layout import KeyLayout, Text
from asyncrdzv._store.scope import Standalone
from asyncrdzv._store.session import Session


@attrs.define(eq=False)
class StoreHandle:
    """One user's access to a store. Its clones share the session, and so the keys."""

    session: Session
    #: In seconds, and perhaps infinite.
    timeout: float
    label: str
    #: Kept alive for as long as the store is in use: the node whose round it belongs to.
    owner: object = None

    @classmethod
    def standalone(cls, url: str, prefix: str, timeout: Duration | None) -> Self:
        parsed = parse_url(url)
        root = store_root(parsed.prefix, checked_id("prefix", prefix))
        scope = Standalone(connect(parsed.cluster), root)
        handle = cls(Session(scope), timeout_seconds("timeout", timeout), f"{prefix!r} at {parsed}")
        weakref.finalize(handle.session, bridge.soon, scope.close).atexit = False
        return handle

    @property
    def over(self) -> bool:
        """Whether it belongs to a round that is over."""
        return self.session.scope.over

    @property
    def timeout_as_given(self) -> timedelta | None:
        return None if self.timeout == math.inf else timedelta(seconds=self.timeout)

    def clone(self) -> Self:
        return attrs.evolve(self)

    def slot(self, key: Text) -> KeyLayout:
        return KeyLayout(self.session.scope.root, key)

    def slots(self, keys: Iterable[Text]) -> list[KeyLayout]:
        if isinstance(keys, Text):
            raise TypeError("expected a list of keys; put the one key in a list")
        return [self.slot(key) for key in keys]

    def deadline(self, timeout: Duration | Default | None = Default.TIMEOUT) -> Deadline:
        if isinstance(timeout, Default):
            return Deadline(self.timeout)
        return Deadline(timeout_seconds("timeout", timeout))
