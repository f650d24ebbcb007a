"""A script by which `LocalEtcd` administers its etcd, through the members' Unix sockets.

    admin.py protect SOCKET
        Make etcd require the password, for the user root.
    admin.py sweep FOLDER BYTES ENTRIES SOCKET...
        After each BYTES of writes to the members in FOLDER, free what overwritten values hold.
        ENTRIES is how many entries of its log a member may have in memory.

The password, if there is one, is in ASYNCRDZV_PASSWORD. This is a process of its own so that it
also works while its owner is busy, and so that the owner need not load gRPC.
"""

import contextlib
import glob
import os
import signal
import sys
import time
from collections.abc import Iterator
from typing import Any

_SEGMENT_BYTES = 64_000_000
_POLL_SECONDS = 0.5
_CALL_SECONDS = 60
_AT_ONCE = 500


@contextlib.contextmanager
def _connected(socket: str) -> Iterator[tuple[Any, Any, dict[str, Any]]]:
    """aetcd's `rpc`, a channel, and the options of a call, which log in if etcd asks for that."""
    import grpc
    from aetcd import rpc

    options: dict[str, Any] = {"timeout": _CALL_SECONDS}
    settings = [("grpc.enable_http_proxy", 0), ("grpc.default_authority", "localhost")]
    with grpc.insecure_channel(f"unix:{socket}", settings) as channel:
        if password := os.environ.get("ASYNCRDZV_PASSWORD"):
            with _unless("authentication is not enabled"):
                login = rpc.AuthenticateRequest(name="root", password=password)
                token = rpc.AuthStub(channel).Authenticate(login, **options).token
                options["metadata"] = [("token", token)]
        yield rpc, channel, options


@contextlib.contextmanager
def _unless(harmless: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if harmless not in str(error):
            raise


def protect(socket: str) -> None:
    with _connected(socket) as (rpc, channel, options):
        if "metadata" in options:  # Its data is from an earlier start, with the same password.
            return
        auth, root = rpc.AuthStub(channel), {"name": "root"}
        login = root | {"password": os.environ["ASYNCRDZV_PASSWORD"]}
        with _unless("already exists"):
            auth.RoleAdd(rpc.AuthRoleAddRequest(**root), **options)
        with _unless("not found"):  # An earlier start may have been killed half way.
            auth.UserDelete(rpc.AuthUserDeleteRequest(**root), **options)
        auth.UserAdd(rpc.AuthUserAddRequest(**login), **options)
        auth.UserGrantRole(rpc.AuthUserGrantRoleRequest(user="root", role="root"), **options)
        auth.AuthEnable(rpc.AuthEnableRequest(), **options)


def keep_sweeping(folder: str, every_bytes: int, entries: int, sockets: list[str]) -> None:
    """The history of the latest `every_bytes` stays, for readers and for replies that were lost."""
    revision, swept_at = 0, _bytes_written(folder)
    while True:
        time.sleep(_POLL_SECONDS)
        if (written := _bytes_written(folder)) - swept_at >= every_bytes:
            for socket in sockets:
                with contextlib.suppress(Exception):  # That member is down.
                    revision, swept_at = _sweep(socket, revision, entries), written
                    break


def _bytes_written(folder: str) -> int:
    """The files of a member's log have one size, and their names begin with a count in hex."""
    names = glob.glob("member*/member/wal/*.wal", root_dir=folder)
    return _SEGMENT_BYTES * max((int(os.path.basename(name)[:16], 16) for name in names), default=0)


def _sweep(socket: str, revision: int, entries: int) -> int:
    """Compact the history up to `revision`, and return the present revision."""
    with _connected(socket) as (rpc, channel, options):
        kv, nothing = rpc.KVStub(channel), rpc.DeleteRangeRequest(key=b"\0asyncrdzv")
        present: int = kv.DeleteRange(nothing, **options).header.revision
        if revision:
            with _unless("has been compacted"):
                kv.Compact(rpc.CompactionRequest(revision=revision), **options)
        # Writes that change nothing push the large entries out of etcd's memory.
        for _ in range(entries // _AT_ONCE):
            for call in [kv.DeleteRange.future(nothing, **options) for _ in range(_AT_ONCE)]:
                call.result()
        return present


if __name__ == "__main__":
    # Slurm signals all of a job's processes. The guard ends this one.
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, signal.SIG_IGN)
    try:
        match sys.argv[1:]:
            case ["protect", socket]:
                protect(socket)
            case ["sweep", folder, every_bytes, entries, *sockets]:
                keep_sweeping(folder, int(every_bytes), int(entries), sockets)
    except Exception as error:
        sys.exit(error.details() if hasattr(error, "details") else str(error))
