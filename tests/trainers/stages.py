"""Runs one setup undisturbed, through restarts and through regroups, each rank in a fork.

A setup is a function `(folder, at_step, **elastic)`. It trains for 12 steps, calls `at_step` with
the count of finished steps in the middle of each, and returns what must come out the same.
"""

import importlib
import os
import signal
import tempfile
import traceback
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist

import asyncrdzv.transformers
from asyncrdzv import BlockingRendezvous, Job
from asyncrdzv._runtime import bridge
from tests.torch.zygote import eventually

#: Steps of 5, 5, 5 and 6 samples, which two and three ranks share unevenly
SAMPLES, BATCH, EPOCHS = 21, 5, 3

same = partial(torch.testing.assert_close, atol=2e-5, rtol=1e-4)


class CrashError(Exception):
    pass


def in_forks(count, work):
    """The results of `work(number)`, with `None` for a process that was killed."""
    with tempfile.TemporaryDirectory() as folder:
        children = []
        for number in range(count):
            if not (child := os.fork()):
                signal.alarm(240)  # It must not outlive a test that has failed.
                try:
                    torch.save(work(number), f"{folder}/{number}")
                except BaseException:
                    traceback.print_exc()
                    os._exit(1)
                os._exit(0)
            children.append(child)
        codes = [os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) for child in children]
        assert set(codes) <= {0, -signal.SIGKILL}, codes
        return [None if code else torch.load(f"{folder}/{n}") for n, code in enumerate(codes)]


def on_ranks(size, work):
    """The results of `work()` in workers like a launcher's."""

    def rank_main(rank):
        os.environ.update(
            **dict.fromkeys(("RANK", "LOCAL_RANK"), str(rank)),
            **dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(size)),
            MASTER_ADDR="127.0.0.1",
            MASTER_PORT="0",
        )
        dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=size)
        result = work()
        dist.barrier()
        return result

    with tempfile.TemporaryDirectory() as folder:
        return in_forks(size, rank_main)


def calm(step):
    pass


def crash_in(step, setup, folder, **elastic):
    def at_step(now):
        if now == step:
            raise CrashError

    try:
        setup(folder, at_step, **elastic)
    except CrashError:
        return
    raise AssertionError(f"it did not come to step {step}")


def undisturbed(setup, folder):
    return on_ranks(1, partial(setup, f"{folder}/undisturbed", calm))[0]


def restarted(setup, folder, sizes):
    """Every rank's result, after a crash in step 7 and a restart at the second size."""
    folder, steps = f"{folder}/restarted", []

    def go_on():
        result = setup(folder, steps.append)
        assert 4 <= steps[0] <= 7, steps
        return result

    on_ranks(sizes[0], partial(crash_in, 7, setup, folder))
    return on_ranks(sizes[1], go_on)


def regrouped(setup, folder, url):
    """A spare's result. It replaces rank 0 in step 5, and is alone from step 9 on."""

    def node(_):
        seen = []

        def at_step(step):
            seen.append(step)
            died = Path(folder, "died")
            if step == 5 and seen[0] == 0 and dist.get_rank() == 0 and not died.exists():
                eventually(lambda: bridge.block(Job(url, "job").status()).spares)
                died.touch()
                signal.raise_signal(signal.SIGKILL)
            if step == 9 and seen[0] == 0:
                signal.raise_signal(signal.SIGKILL)

        importlib.reload(asyncrdzv.transformers)
        rendezvous = BlockingRendezvous(
            url, run_id="job", min_nodes=1, max_nodes=2, last_call=60, lease_ttl=60
        )
        result = setup(f"{folder}/regrouped", at_step, rendezvous=rendezvous)
        assert seen[0] == 5, seen
        return result

    (result,) = filter(None, in_forks(3, node))
    return result


def preempted(setup, folder, name):
    """A worker of a real launcher. The host named b is preempted in step 4."""

    def at_step(step):
        with open(f"{folder}/steps-{name}", "a") as file:
            print(step, dist.get_world_size(), file=file)
        if name == "b" and step == 4 and not signal.getsignal(signal.SIGTERM).requested:
            os.kill(int(os.environ["AGENT_PID"]), signal.SIGTERM)
            eventually(lambda: signal.getsignal(signal.SIGTERM).requested)

    torch.save(setup(f"{folder}/preempted", at_step), f"{folder}/{name}.pt")


def check(setup, folder, url, ways):
    """`ways` has `"regroup"`, and pairs of the world sizes before and after a restart."""
    expected = undisturbed(setup, folder)
    for way in ways:
        if way == "regroup":
            results = [regrouped(setup, folder, url)]
        else:
            results = restarted(setup, f"{folder}/{way}", way)
        for result in results:
            same(result, expected, msg=lambda text, way=way: f"{way}: {text}")
            same(result["weights"], results[0]["weights"], atol=0, rtol=0)


def weights(model, sharded=False):
    """The whole tensors. With `sharded`, each rank must hold only its part of them."""
    whole = {}
    for name, tensor in model.state_dict().items():
        is_sharded = isinstance(tensor, dist.tensor.DTensor)
        whole[name] = tensor.full_tensor() if is_sharded else tensor
        if sharded and name in dict(model.named_parameters()):
            assert len(tensor.to_local()) <= -(-len(tensor) // dist.get_world_size()), name
    return whole


class Average:
    """State outside the model, which never forgets a step that it has missed."""

    def __init__(self):
        self.total, self.count = torch.zeros(()), 0

    def add(self, tensor):
        tensor = tensor.full_tensor() if isinstance(tensor, dist.tensor.DTensor) else tensor
        self.total, self.count = self.total + tensor.detach().mean(), self.count + 1

    def state_dict(self):
        return {"total": self.total, "count": self.count}

    def load_state_dict(self, saved):
        self.total, self.count = saved["total"], saved["count"]
