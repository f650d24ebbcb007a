"""A worker of `--in-process` with trouble at commit 2: `SCENE BACKEND TIMEOUT [FOLDER]`."""

import ctypes
import math
import os
import signal
import sys
import threading
import time
from pathlib import Path

import torch.distributed as dist

from asyncrdzv import BlockingRendezvous
from asyncrdzv._rendezvous.stalls import watchdog
from asyncrdzv.torch import ElasticState, run_elastic
from asyncrdzv.torch._c10d import stuck
from tests.torch import nccl_stand_in
from tests.torch.nodes import die, total
from tests.torch.zygote import eventually


def connects_to_the_dead(membership):
    group = dist.new_group(backend=nccl_stand_in.ALONE)
    if membership.rank == membership.world_size - 1:
        group.wait_until_the_others_connect()
        die()
    total(1, group)


def holds_the_gil(membership):
    ctypes.PyDLL(None).sleep(3600)


def sleeps_beside_the_dead(membership):
    die() if membership.rank else time.sleep(3600)


def works_beside_the_dead(membership):
    if membership.rank:
        die()
    threading.Timer(8, os.kill, [os.getpid(), signal.SIGUSR1]).start()
    ended = []
    signal.signal(signal.SIGUSR1, lambda *_: ended.append(True))
    while not ended:
        pow(3, 100_000)


def idles(membership):
    if membership.rank:
        Path("idle").write_text(str(time.time()))
        time.sleep(3600)


def main(scene, backend, timeout, folder=None):
    def train(membership, state):
        print(f"pid {os.getpid()} trains from commit {state.commits}")
        while state.commits < 4:
            if (state.commits, membership.round) == (2, 1) and not Path("again").exists():
                total(1)
                Path("again").touch()
                Path(f"ready-{membership.rank}").touch()
                eventually(lambda: len([*Path().glob("ready-*")]) == membership.world_size)
                globals()[scene](membership)
            state.commit()

    stuck.STUCK_SECONDS, stuck._LOOKS = 1, 10
    watchdog._SOONEST = watchdog._LATEST = 0.3
    watchdog._IDLE_LOOKS, watchdog._BETWEEN_LOOKS = 4, 0.2
    nccl_stand_in.install()
    run_elastic(
        BlockingRendezvous.from_env(),
        train,
        ElasticState(),
        backend=backend,
        timeout=float(timeout),
        checkpoint_dir=folder,
        hang_timeout=None if scene == "idles" else math.inf,
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
