"""A worker without torch: it tells a test its environment, and then runs the lines that it gets."""

import json
import os
import signal  # noqa: F401
import socket
import subprocess  # noqa: F401
import sys
import time  # noqa: F401


def join(**overrides):
    """What a script under --in-process does."""
    global node, membership
    from asyncrdzv import BlockingRendezvous

    node = globals().get("node") or BlockingRendezvous.from_env(**overrides)
    membership = node.join()
    return membership.rank, membership.world_size


def fail(text):
    raise RuntimeError(text)


with socket.socket(socket.AF_UNIX) as test:
    test.connect(f"\0{sys.argv[1]}")
    test.sendall(json.dumps([os.getpid(), dict(os.environ)]).encode() + b"\n")
    for line in test.makefile():
        test.sendall(json.dumps(eval(line), default=repr).encode() + b"\n")
