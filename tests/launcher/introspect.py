"""Writes down all that a script can see of how it was started, and then fails on its last rank."""

import json
import multiprocessing
import os
import signal
import sys
import traceback

seen = {
    "environ": dict(os.environ),
    "argv": [sys.argv, sys.orig_argv, sys.executable, os.getcwd()],
    "path": list(sys.path),
    "main": [__name__, __file__, __spec__ and __spec__.name, __package__, sorted(globals())],
    "flags": str(sys.flags),
    "signals": [str(signal.getsignal(number)) for number in sorted(signal.valid_signals())],
    "blocked": list(signal.pthread_sigmask(signal.SIG_BLOCK, [])),
    "leads_a_session": os.getsid(0) == os.getpid(),
    "descriptors": sorted(os.listdir("/dev/fd")),
    "unbuffered": sys.stdout.write_through,
    "stack": traceback.format_stack(),
    "start_method": multiprocessing.get_start_method(allow_none=True),
}


def child_sees():
    return __name__, sys.argv, os.environ["RANK"]


if __name__ == "__main__":
    warm = "torch._dynamo" in sys.modules
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        seen["child"] = pool.apply(child_sees)
    with open(f"{os.environ['RANK']}.json", "w") as file:
        json.dump([seen, warm], file)
    if "WITH_A_GROUP" in os.environ:
        import torch.distributed as dist

        dist.init_process_group("gloo")
        dist.barrier()
        dist.destroy_process_group()
    if int(os.environ["RANK"]) == int(os.environ["WORLD_SIZE"]) - 1:
        raise ValueError("as planned")
