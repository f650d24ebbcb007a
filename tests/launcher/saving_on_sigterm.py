"""A script for restarts on NCCL's stand-in, whose rank 1 crashes once."""

import os
from pathlib import Path

import torch.distributed as dist

from asyncrdzv.torch import save_before_restart
from tests.torch import nccl_stand_in
from tests.torch.nodes import die, total

nccl_stand_in.install()
dist.init_process_group(nccl_stand_in.ALONE)
with save_before_restart(lambda: print("saved")) as safe_point:
    for step in range(4):
        total(1)
        if (step, os.environ["RANK"]) == (2, "1") and not Path("again").exists():
            Path("again").touch()
            die()
        safe_point()
print("done")
os._exit(0)
