"""A job as a table in a notebook, which updates itself until the run ends."""

import asyncio
import contextlib
import contextvars
import importlib
import threading
from typing import Any

from asyncrdzv._job.observer import Observer
from asyncrdzv._job.status import Status
from asyncrdzv._rendezvous import JobHandle
from asyncrdzv._rendezvous.reports import html_text
from asyncrdzv._runtime import bridge
from asyncrdzv._runtime.text import redacted

_REFRESH_SECONDS = 0.5

#: An event loop keeps only weak references to its tasks.
_tasks: set[asyncio.Task[None]] = set()


class LiveTable:
    """One output of a notebook. The background loop follows the job, and the kernel's draws it."""

    def __init__(
        self, job: JobHandle, patience: float, workers_ended: threading.Event | None
    ) -> None:
        self._observer = Observer(job, patience)
        self._workers_ended = workers_ended
        #: The last of a run, so that the table does not go blank when that ends.
        self._status = Status(run_id=job.run_id, state="absent")

    def show(self, text: str) -> None:
        """Display `text` now, and the table in its place from then on."""
        display = importlib.import_module("IPython.display").display
        try:
            loop = asyncio.get_running_loop()
        except RuntimeError:  # IPython in a terminal.
            display({"text/plain": text}, raw=True)
            return
        first = {"text/plain": text, "text/html": self._status._repr_html_()}
        output = display(first, raw=True, display_id=True)
        # In an empty context the updates belong to whichever cell runs, not to one that is done.
        task = loop.create_task(self._draw(output, first), context=contextvars.Context())
        _tasks.add(task)
        task.add_done_callback(_tasks.discard)

    async def _draw(self, output: Any, shown: dict[str, str]) -> None:
        following, note = bridge.submit(self._follow()), ""
        try:
            while not note:
                await asyncio.sleep(_REFRESH_SECONDS)
                if following.done():
                    note = redacted(str(following.exception() or "The run has ended."))
                elif self._workers_ended and self._workers_ended.is_set():
                    note = "Its workers have ended."
                html = self._status._repr_html_() + (note and html_text(note))
                if html != shown["text/html"]:
                    shown = shown | {"text/html": html}
                    output.update(shown, raw=True)
        finally:
            following.cancel()

    async def _follow(self) -> None:
        """Keep the status up to date, until the run ends. A launch's job may have several."""
        try:
            while not (self._workers_ended and self._workers_ended.is_set()):
                event = None
                with contextlib.suppress(TimeoutError):  # A report is no event.
                    async with asyncio.timeout(
                        _REFRESH_SECONDS / 2 if self._observer.status else None
                    ):
                        event = await self._observer.next()
                status = event.status if event else self._observer.status
                if status and status.state != "absent":
                    self._status = status
                if event and event.kind == "finished":
                    return
                if event and event.kind == "ended" and not self._workers_ended:
                    return
        finally:
            await self._observer.close()
