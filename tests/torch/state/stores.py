"""A snapshot store without a job around it."""

from types import SimpleNamespace

from asyncrdzv._runtime import handle_of
from asyncrdzv.torch._snapshot.store import SnapshotStore

ALONE = SimpleNamespace(rank=0)


def store_of(state, **options):
    return SnapshotStore(handle_of(state).registry, {}, **options)


def commit(store):
    store.prepare()
    store.publish()


def kept(store):
    return store.snapshot.packed.tree()


def load(store, packed):
    with store.loading(packed.layout, dict(enumerate(packed.blocks)), own=False):
        pass
