"""The real launchers, with a worker that need not import the frameworks again.

Their command is a stub, which has a process that was forked beforehand fork the worker. The stub
passes on the environment and SIGTERM, and the worker's status.
"""

import json
import os
import signal
import sys
import threading

from torch.distributed.run import main as torchrun

from asyncrdzv._cli import main as asyncrdzv
from tests.torch.zygote import private_listener
from tests.trainers.exits import run_and_exit

STUB = """
import json, os, signal, socket, sys
connection = socket.socket(socket.AF_UNIX)
connection.connect("\\0" + sys.argv[1])
connection.sendall(json.dumps({**os.environ, "AGENT_PID": str(os.getppid())}).encode() + b"\\n")
stream = connection.makefile()
worker = int(stream.readline())
signal.signal(signal.SIGTERM, lambda *_: os.killpg(worker, signal.SIGTERM))
sys.exit(int(stream.readline()) % 256)
"""


def agent(way, url, least, most, last_call, code):
    listener, address = private_listener()
    alive, keep_alive = os.pipe()
    if not os.fork():
        os.close(keep_alive)
        return _serve(listener, alive, code)
    flags = [
        *("--rdzv-backend=asyncrdzv", f"--rdzv-endpoint={url}", "--rdzv-id=job"),
        *(f"--nnodes={least}:{most}", f"--rdzv-conf=last_call={last_call},lease_ttl=60"),
        "--nproc-per-node=1",  # Counting the GPUs would import torch.
        *("--no-python", sys.executable, "-ISc", STUB, address),
    ]
    if way == "torchrun":
        return torchrun(flags)
    # A server of its own for the workers' store would import torch.
    os.environ["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"
    sys.exit(asyncrdzv([*way.split(), *flags]))


def _serve(listener, alive, code):
    """Returns only in a worker. Everything ends with the agent, as if its machine had gone."""
    worker = 0

    def end_with_the_agent():
        os.read(alive, 1)
        if worker:
            os.killpg(worker, signal.SIGKILL)
        os._exit(0)

    threading.Thread(target=end_with_the_agent, daemon=True).start()
    while True:
        connection, _ = listener.accept()
        with connection, connection.makefile("rw") as stream:
            env = json.loads(stream.readline())
            if not (worker := os.fork()):
                os.setpgid(0, 0)
                break
            print(worker, file=stream, flush=True)
            status, worker = os.waitstatus_to_exitcode(os.waitpid(worker, 0)[1]), 0
            print(status, file=stream, flush=True)
    os.environ.update(env)
    run_and_exit(code)
