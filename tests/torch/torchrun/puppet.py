"""A worker without torch: it tells a test its environment, and exits as the test says."""

import json
import os
import signal
import socket
import sys

if "IGNORE_SIGTERM" in os.environ:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)

with socket.socket(socket.AF_UNIX) as test:
    test.connect(f"\0{sys.argv[1]}")
    test.sendall(json.dumps(dict(os.environ)).encode() + b"\n")
    sys.exit(int(test.recv(8) or 1))
