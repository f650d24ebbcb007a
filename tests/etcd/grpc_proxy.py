"""`etcd grpc-proxy` in front of a test's etcd."""

import contextlib
import socket
import subprocess

import psutil

from asyncrdzv._local.binary import find_etcd
from tests.torch.zygote import eventually


@contextlib.contextmanager
def grpc_proxy(etcd, folder):
    """Gives its URL."""
    with socket.socket() as reserved:
        reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reserved.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{reserved.getsockname()[1]}"
        command = [find_etcd(), "grpc-proxy", "start", f"--data-dir={folder}"]
        # It calls itself at the address that it advertises, and exits if that fails.
        command += f"--listen-addr={address}", f"--advertise-client-url={address}"
        command.append(f"--endpoints={etcd.url.partition('://')[2]}")
        with psutil.Popen(command, env={}, stderr=subprocess.DEVNULL) as process:
            try:
                eventually(lambda: "LISTEN" in [each.status for each in process.net_connections()])
                yield f"etcd://{address}"
            finally:
                process.kill()
