"""A file in which the processes of a test write down what happens to them."""

import json
import logging
import re
import time
from pathlib import Path
from types import SimpleNamespace

from tests.torch.zygote import eventually


class Journal:
    def __init__(self, path):
        self.path = Path(path)
        self.path.touch()

    def note(self, node, kind, **facts):
        entry = {"node": node, "kind": kind, "time": time.monotonic(), **facts}
        with self.path.open("a") as file:
            file.write(json.dumps(entry) + "\n")

    def note_logs(self, node):
        """From now on, what asyncrdzv logs here is noted, with its level as the kind."""
        note = self.note

        class Handler(logging.Handler):
            def emit(self, record):
                note(node, record.levelname.lower(), text=record.getMessage())

        logger = logging.getLogger("asyncrdzv")
        logger.addHandler(Handler())
        logger.setLevel(logging.INFO)

    def read(self, kind=None, since=0, matching="", **facts):
        """The entries that have these facts, and a `text` `matching` that pattern."""
        facts |= {"kind": kind} if kind else {}
        return [
            SimpleNamespace(**entry)
            for entry in map(json.loads, self.path.read_text().split("\n")[:-1])
            if entry["time"] > since
            and re.search(matching, entry.get("text", ""))
            and all(entry.get(name) == value for name, value in facts.items())
        ]

    def wait_for(self, kind, **conditions):
        """The first entry that `read` finds. Fails at once if a process has raised."""

        def found():
            assert not self.read("raised"), str(self)
            return self.read(kind, **conditions)

        return eventually(found, self.__str__)[0]

    def __str__(self):
        lines = self.path.read_text().splitlines()
        return "\n".join([line for line in lines if '"kind": "step"' not in line][-80:])
