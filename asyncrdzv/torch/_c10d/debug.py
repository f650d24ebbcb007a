"""The hidden groups that torch adds under `TORCH_DISTRIBUTED_DEBUG=DETAIL`.

There each collective is first checked over a second gloo group. torch gives no way to reach that
one, so it would keep the short timeout of the start, and no abort would end a wait in it.
"""

import contextlib
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from asyncrdzv.torch._compat import DEBUG_FACTORY, DEBUG_WRAPPER, set_backend_timeout

#: For each group that is being checked: its own backend, and the one that checks.
_pairs: list[tuple[Any, Any]] = []


def checkers() -> list[Any]:
    return [checker for _, checker in list(_pairs)]


def set_timeout(timeout: timedelta) -> None:
    for pair in _pairs:
        for backend in pair:
            set_backend_timeout(backend, timeout)


@contextlib.contextmanager
def noting_checkers() -> Iterator[None]:
    """Take note of those that are made in this block."""
    c10d = vars(dist.distributed_c10d)
    if (
        dist.get_debug_level() != dist.DebugLevel.DETAIL
        or not {DEBUG_FACTORY, DEBUG_WRAPPER} <= c10d.keys()
    ):
        yield
        return
    factory, wrapper = c10d[DEBUG_FACTORY], c10d[DEBUG_WRAPPER]

    def wrap(backend: Any, checker: Any) -> Any:
        _pairs.append((backend, checker))
        return wrapper(backend, checker)

    def create(*args: Any, **kwargs: Any) -> Any:
        c10d[DEBUG_WRAPPER] = wrap  # Only for a moment, since torch needs the class elsewhere.
        try:
            return factory(*args, **kwargs)
        finally:
            c10d[DEBUG_WRAPPER] = wrapper

    c10d[DEBUG_FACTORY] = create
    try:
        yield
    finally:
        c10d[DEBUG_FACTORY] = factory
        _pairs.clear()
