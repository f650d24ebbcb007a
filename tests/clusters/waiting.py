"""Waiting for a scheduler, and for what the workers of `train.py` note."""

import json
import time
from types import SimpleNamespace


def wait_until(condition, seconds, what):
    """A scheduler is slow, and each look at it starts a process."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"waited {seconds} s in vain for {what}"
        time.sleep(0.5)
    return result


class Notes:
    """The journal of `train.py` in a folder."""

    def __init__(self, folder):
        self._path = folder / "journal"

    def read(self, what, since=0):
        lines = self._path.read_text().splitlines() if self._path.exists() else []
        notes = (SimpleNamespace(**json.loads(line)) for line in lines)
        return [note for note in notes if note.what == what and note.at > since]

    def wait_for(self, what, since=0, size=8, seconds=120):
        """The latest note of each node, once a whole world of that size has made one."""

        def found():
            latest = {note.node: note for note in self.read(what, since) if note.size == size}
            return len(latest) >= size and list(latest.values())

        return wait_until(found, seconds, f"{size} nodes to note {what!r}")
