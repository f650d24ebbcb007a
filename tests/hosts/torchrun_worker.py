"""A script for torchrun that knows nothing of asyncrdzv: `JOURNAL NAME TIMEOUT`."""

import os
import signal
import sys
import time
from datetime import timedelta

import torch.distributed as dist

from tests.hosts.journal import Journal


def main(path, name, timeout):
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # If it was forked, it has the agent's handler.
    journal, kind = Journal(path), "round"
    dist.init_process_group("gloo", timeout=timedelta(seconds=float(timeout)))
    names = [None] * dist.get_world_size()
    facts = {"rank": dist.get_rank(), "interface": os.environ.get("GLOO_SOCKET_IFNAME")}
    while True:
        dist.all_gather_object(names, name)
        journal.note(name, kind, names="".join(sorted(names)), **facts)
        kind = "step"
        time.sleep(0.1)


if __name__ == "__main__":
    main(*sys.argv[1:])
