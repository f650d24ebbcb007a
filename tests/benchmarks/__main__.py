"""Starts run.py as a plain script, in the environment that the measurements need.

c10d and etcd-v2 call `inspect.stack()` at each step of a join. Under `python -m`, runpy's frames
make that many times slower, which would be unfair to them.
"""

import os
import sys
from pathlib import Path

from asyncrdzv._local.binary import find_etcd

if __name__ == "__main__":
    here = Path(__file__).resolve().parent
    os.environ |= {
        "ASYNCRDZV_ETCD": find_etcd(),  # A download needs DNS, which is turned off below.
        "PYTHONPATH": str(here.parent.parent),
        "GRPC_ENABLE_FORK_SUPPORT": "0",
        "GLOO_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": "1",
        # TCPStore looks up the name of each loopback peer in DNS, where a lost query costs 5 s.
        "RES_OPTIONS": "attempts:0",
        "TORCH_CPP_LOG_LEVEL": "ERROR",
    }
    os.execv(sys.executable, [sys.executable, "-P", str(here / "run.py"), *sys.argv[1:]])
