"""A worker without torch: it tells a test its environment, and exits as the test says."""

import json
import os
import signal
import socket
import sys

if "IGNORE_SIGTERM" in os.environ:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)

with socket.create_connection(("127.0.0.1", int(sys.argv[1]))) as test:
    test.sendall(json.dumps(dict(os.environ)).encode() + b"\n")
    sys.exit(int(test.recv(8) or 1))
