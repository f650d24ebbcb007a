"""Prints a thread's stack once no Python thread has run for a while, as when it holds the GIL.

`faulthandler.dump_traceback_later` would do, but it has one timer, which may be the user's, and it
can crash if other threads run. So a timer of Linux's sends that thread a signal.
"""

import contextlib
import ctypes
import faulthandler
import signal
import struct
import threading
from collections.abc import Iterator

import anyio

from asyncrdzv._runtime import bridge

_CLOCK_MONOTONIC, _SIGEV_THREAD_ID, _STANDARD_ERROR = 1, 4, 2


@contextlib.contextmanager
def gil_alarm(thread: threading.Thread, seconds: float) -> Iterator[None]:
    try:
        number, system, timer = signal.SIGRTMAX - 3, ctypes.CDLL("librt.so.1"), ctypes.c_void_p()
        event = struct.pack("Piii", 0, number, _SIGEV_THREAD_ID, thread.native_id).ljust(64, b"\0")
        works = not system.timer_create(_CLOCK_MONOTONIC, event, ctypes.byref(timer))
    except (AttributeError, OSError):  # This is not Linux.
        works = False
    if not works:
        yield
        return
    faulthandler.register(number, _STANDARD_ERROR, all_threads=False)

    async def put_off() -> None:
        once = struct.pack("llll", 0, 0, int(seconds), int(seconds % 1 * 1e9))
        while True:
            system.timer_settime(timer, 0, once, None)
            await anyio.sleep(seconds / 10)

    task = bridge.submit(put_off())
    try:
        yield
    finally:
        task.cancel()
        system.timer_delete(timer)
