"""What the recipes train. It counts steps, saves them on SIGTERM, and notes all in a journal.

It ends once the file `stop` is there, and has a bug while the file `typo` is.
"""

import json
import os
import signal
import socket
import time
from pathlib import Path

checkpoint, stopping = Path("checkpoint"), []
step = int(checkpoint.read_text()) if checkpoint.exists() else 0
rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])


def note(what):
    facts = {"what": what, "node": socket.gethostname(), "launcher": os.getppid()}
    with open("journal", "a") as journal:
        journal.write(json.dumps(facts | {"step": step, "size": size, "at": time.time()}) + "\n")


signal.signal(signal.SIGTERM, lambda *_: stopping.append(True))
note("start")
if Path("typo").exists():
    print(stpe)  # noqa: F821
while not (stopping or Path("stop").exists()):
    time.sleep(0.25)
    step += 1
if stopping:
    time.sleep(float(Path("seconds_to_save").read_text()))
    if rank == 0:
        Path("partial").write_text(str(step))
        Path("partial").replace(checkpoint)
    note("saved")
    raise SystemExit(143)
note("done")
