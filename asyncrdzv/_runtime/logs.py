"""Logging that keeps the user's handlers off the background loop."""

import contextlib
import contextvars
import logging
import queue
import threading

log = logging.getLogger("asyncrdzv")

#: Ours, and those of the libraries that we call on the background loop.
_LOGGERS = ("asyncrdzv", "asyncio", "grpc._cython.cygrpc", "grpc.aio._call", "grpc.aio._channel")
_MOST_WAITING = 10_000


class LogRelay:
    """Passes what one thread logs to the filters and handlers on a thread of its own.

    So a handler may be slow, or call asyncrdzv, and no lease suffers. The records keep their order
    and their context variables. While too many wait for a handler, further ones are dropped.
    """

    def __init__(self, source: threading.Thread) -> None:
        self._source = source
        self._records: queue.SimpleQueue[tuple[logging.LogRecord, contextvars.Context] | None] = (
            queue.SimpleQueue()
        )
        self._thread = threading.Thread(target=self._emit, name="asyncrdzv-log", daemon=True)
        self._thread.start()
        for name in _LOGGERS:
            logging.getLogger(name).filters.insert(0, self._divert)

    def close(self, seconds: float) -> None:
        """Give the handlers this long for the records that still wait."""
        self._records.put(None)
        self._thread.join(seconds)

    def _divert(self, record: logging.LogRecord) -> bool:
        if threading.current_thread() is not self._source:
            return True
        if self._records.qsize() < _MOST_WAITING:
            self._records.put((record, contextvars.copy_context()))
        return False

    def _emit(self) -> None:
        for record, context in iter(self._records.get, None):
            with contextlib.suppress(Exception):  # One bad handler must not end all logging.
                context.run(logging.getLogger(record.name).handle, record)
