"""A gloo group that only a thread of its own ever holds, since even dropping one can block."""

import atexit
import queue
import threading
import traceback
from collections.abc import Callable
from concurrent.futures import Future
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from asyncrdzv._rendezvous import BlockingMembership, Membership
from asyncrdzv._runtime.time import Deadline
from asyncrdzv.torch import _compat
from asyncrdzv.torch._c10d.abort import close_gloo
from asyncrdzv.torch._c10d.group import GroupStore, connect_timeout

T = TypeVar("T")

_EXIT_SECONDS = 1.0

_running: set["GlooThread"] = set()


class GlooThread:
    """Runs functions of the group, one after another. There is none before `connect`."""

    def __init__(self, membership: Membership | BlockingMembership) -> None:
        self._membership = membership
        self._store: GroupStore | None = None
        self._gloo: Any = None
        self._jobs: queue.SimpleQueue[tuple[Callable[[Any], Any], Future[Any]] | None] = (
            queue.SimpleQueue()
        )
        self._latest: Future[Any] | None = None
        self._threads = [threading.Thread(target=self._serve, name="asyncrdzv-gloo", daemon=True)]
        _running.add(self)
        self._threads[0].start()

    def connect(self, prefix: str, interface: str | None, timeout: timedelta) -> Future[None]:
        def start(_: None) -> None:
            rank, size = self._membership.rank, self._membership.world_size
            self._store = GroupStore.from_membership(self._membership)
            self._store.set_timeout(timeout)
            store = dist.PrefixStore(prefix, self._store)
            self._gloo = _compat.gloo_group(
                store, rank, size, connect_timeout(timeout, size), interface
            )
            _compat.set_backend_timeout(self._gloo, timeout)
            meet(self._gloo)  # A rank that closed its group at once would fail those that connect.

        return self.submit(start)

    def submit(self, job: Callable[[Any], T]) -> Future[T]:
        self._latest = outcome = Future[T]()
        outcome.set_running_or_notify_cancel()
        self._jobs.put((job, outcome))
        return outcome

    def close(self) -> None:
        """Close the connections, and fail the job that runs. It does not wait."""
        self._jobs.put(None)
        if self._latest and not self._latest.done():
            self._threads.append(threading.Thread(target=self._abort, daemon=True))
            self._threads[-1].start()
        self._latest = None

    def join(self, deadline: Deadline) -> None:
        for thread in self._threads:
            thread.join(deadline.remaining)

    def _abort(self) -> None:
        if (gloo := self._gloo) is not None and gloo.size() > 1:
            close_gloo(gloo)

    def _serve(self) -> None:
        for job, outcome in iter(self._jobs.get, None):
            try:
                outcome.set_result(job(self._gloo))
            except Exception as error:
                traceback.clear_frames(error.__traceback__)  # They hold the group.
                outcome.set_exception(error)
            del job, outcome
        self._gloo = None
        if self._store:
            self._store.close()
        for helper in self._threads[1:]:
            helper.join()
        _running.discard(self)


def meet(gloo: Any) -> None:
    """A barrier."""
    gloo.allreduce([torch.zeros(1, device="cpu")]).wait()


@atexit.register
def _end_all() -> None:
    """A thread that comes back from C++ while the interpreter shuts down aborts the process."""
    running, deadline = list(_running), Deadline(_EXIT_SECONDS)
    for each in running:
        each.close()
    for each in running:
        each.join(deadline)
