"""Serves the workers' `TCPStore`, as torchrun's agent does.

Its standard input is a socket. It sends one byte there once it is ready, which says whether it has
torch. Each "." that it gets ends the last store, and a listening socket beside it starts the next.
It answers "?" with whether the workers have written to the store.
"""

import gc
import signal
import socket


def main() -> None:
    # Slurm signals all of a job's processes, and the workers may need the store until they end.
    for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, signal.SIG_IGN)
    launcher = socket.socket(fileno=0)
    gc.disable()  # It slows the import down, and nothing after that makes a cycle.
    try:
        from torch.distributed import TCPStore
    except ImportError:
        launcher.send(b"0")
        return
    launcher.send(b"1")
    stores: list[TCPStore] = []
    while (received := socket.recv_fds(launcher, 1, 1))[0]:
        if received[0] == b"?":
            launcher.send(b"%d" % any(store.num_keys() for store in stores))
            continue
        stores.clear()
        for descriptor in received[1]:
            listener = socket.socket(fileno=descriptor)
            port = listener.getsockname()[1]
            stores.append(
                TCPStore(
                    "127.0.0.1",
                    port,
                    is_master=True,
                    wait_for_workers=False,
                    master_listen_fd=listener.detach(),
                )
            )


if __name__ == "__main__":
    main()
