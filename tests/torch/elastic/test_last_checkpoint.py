"""`save_before_restart`, for a script that its launcher restarts."""

import signal

import torch.distributed as dist

from asyncrdzv.torch import save_before_restart
from tests.torch.nodes import starter


def worker(pipe, store, rank):
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    with save_before_restart(lambda: pipe.send(step)) as safe_point:
        for step in range(9):
            if (rank, step) == (1, 3):
                signal.raise_signal(signal.SIGTERM)
            safe_point()
    return "the rest of the script"


def test_one_ranks_sigterm_has_all_save_at_that_step_and_exit(tmp_path):
    with starter() as start:
        for node in [start(worker, tmp_path / "store", rank) for rank in range(2)]:
            assert node.recv() == 3
            assert repr(node.next()) == "SystemExit(143)"
