"""Connections of their own, on which replicas travel beside training.

On the default group, a large message would hold up the collectives behind it, and would count as
this rank's progress in the watch for hung ranks. They are gloo's, between blocks of host memory,
so that no NCCL call is ever made from a second thread.
"""

import contextlib
import os
import sys
from collections.abc import Callable
from concurrent.futures import Future
from datetime import timedelta
from typing import Any, TypeVar

import torch

from asyncrdzv._rendezvous import BlockingMembership
from asyncrdzv.torch._c10d.collectives import Messages
from asyncrdzv.torch._c10d.gloo_thread import GlooThread

T = TypeVar("T")

#: A thread that is this nice gets a quarter of a core that training wants too. With less, the
#: replicas of a job that keeps all cores busy would fall far behind.
_NICENESS = 5


class BackgroundPeers:
    """The other ranks, as a job of a `BackgroundGroup` sees them."""

    def __init__(self, gloo: Any, timeout: timedelta) -> None:
        self.rank: int = gloo.rank()
        self._gloo, self._timeout = gloo, timeout

    def exchange(self, outgoing: Messages, incoming: Messages) -> None:
        works = [self._gloo.recv([each], rank, 0) for rank, each in incoming]
        works += [self._gloo.send([each], rank, 0) for rank, each in outgoing]
        for work in works:
            work.wait(self._timeout)

    def all_agree(self, own: bool) -> bool:
        """A barrier, which returns whether every rank has passed `True`."""
        objections = torch.tensor([int(not own)], device="cpu")
        self._gloo.allreduce([objections]).wait()
        return not objections.item()


class BackgroundGroup:
    """One round's. Training never waits for it to connect, which takes etcd."""

    def __init__(self, membership: BlockingMembership, timeout: timedelta) -> None:
        self._membership, self._timeout = membership, timeout
        self._thread: GlooThread | None = None
        self._connected: Future[None] = Future()

    @property
    def is_connected(self) -> bool:
        return self._connected.done() and not self._connected.exception()

    def connect(self) -> None:
        """Begin to, unless that has been done. All ranks must."""
        if not self._thread:
            self._thread = GlooThread(self._membership)
            self._thread.submit(lambda _: _give_way())  # gloo's own threads inherit it.
            self._connected = self._thread.connect("asyncrdzv/replicas", None, self._timeout)

    def submit(self, job: Callable[[BackgroundPeers], T]) -> Future[T]:
        assert self._thread
        return self._thread.submit(lambda gloo: job(BackgroundPeers(gloo, self._timeout)))

    def close(self) -> None:
        if self._thread:
            self._thread.close()


def _give_way() -> None:
    """Lower this thread's priority. Only Linux has one for each thread."""
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            os.nice(_NICENESS)
