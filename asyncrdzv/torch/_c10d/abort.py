"""Ending this process's collectives from outside, when the round cannot go on."""

import contextlib
import os
import threading
from collections.abc import Iterator
from concurrent import futures
from datetime import timedelta
from typing import Any

import anyio
import torch
import torch.distributed as dist

from asyncrdzv._rendezvous import RoundHandle
from asyncrdzv._runtime import bridge
from asyncrdzv.torch import _compat
from asyncrdzv.torch._c10d import debug, nccl

_LAST_TAG = 2**31 - 1
_AGAIN_SECONDS = 0.1


def abort_collectives() -> None:
    """Make the running and later collectives of every group fail. Any thread may call it."""
    groups = _compat.all_groups().items()
    # Aborting one NCCL group waits for the kernels of the others, so all must go at once.
    aborts = [threading.Thread(target=g.abort, daemon=True) for g, its in groups if "nccl" in its]
    for abort in aborts:
        abort.start()
    for group, names in groups:
        if "cpu:gloo" in names and group.size() > 1:
            close_gloo(group)
    for checker in debug.checkers():
        if checker.size() > 1:
            close_gloo(checker)
    for abort in aborts:
        abort.join()


def close_gloo(group: dist.ProcessGroup) -> None:
    # gloo ignores abort(). But when any receive times out, it closes all that group's connections
    # and fails what waits on them. So we touch no socket, and cannot take another's for gloo's.
    # It has a set of connections for each interface, and picks one by the tag.
    for interface in range(os.environ.get("GLOO_SOCKET_IFNAME", "").count(",") + 1):
        with contextlib.suppress(RuntimeError):
            receive = group.recv_anysource([torch.empty(1, device="cpu")], _LAST_TAG - interface)
            receive.wait(timedelta(milliseconds=1))


@contextlib.contextmanager
def abort_when_broken(round: RoundHandle, *, on_rejoin: bool) -> Iterator[futures.Future[None]]:
    """Abort all collectives if the round breaks, or NCCL fails. The future says that it has."""
    aborted: futures.Future[None] = futures.Future()
    ended: futures.Future[None] = futures.Future()
    may_use_nccl = nccl.in_use() or dist.is_nccl_available()

    async def wait_until_futile() -> None:
        if (await round.broken()).reason == "rejoined" and not on_rejoin:
            # That rank may just be done. If it is not, gloo's closed connections say so.
            await (round.wait_until_abandoned() if may_use_nccl else anyio.sleep_forever())

    broken = bridge.submit(wait_until_futile())
    # When NCCL's watchdog gives up, it aborts only its own group, and tells nobody.
    patience = _AGAIN_SECONDS if may_use_nccl else None

    def watch() -> None:
        either: list[futures.Future[Any]] = [broken, ended]
        while not futures.wait(either, patience, futures.FIRST_COMPLETED).done:
            if nccl.has_an_error():
                break
        if ended.done() or broken.cancelled():
            return
        aborted.set_result(None)
        while not ended.done():  # Again and again, for a group that was still being made.
            abort_collectives()
            futures.wait([ended], _AGAIN_SECONDS)

    watcher = threading.Thread(target=watch, name="asyncrdzv-abort", daemon=True)
    watcher.start()
    try:
        yield aborted
    finally:
        ended.set_result(None)
        broken.cancel()
        watcher.join()
