"""`asyncrdzv serve`: one etcd in the foreground."""

import contextlib
import fcntl
import ipaddress
import signal
import socket
import sys
from collections.abc import Iterator
from pathlib import Path

from asyncrdzv._local import custom_etcd
from asyncrdzv._runtime import handle_of
from asyncrdzv.errors import ConfigError, RendezvousError


def serve(host: str, port: int, data_dir: Path | None) -> None:
    address = resolve(host)
    if data_dir:
        data_dir = data_dir.expanduser().absolute()
    with (
        until_told_to_end(),
        _claimed(data_dir),
        custom_etcd(host=str(address), port=port, data_dir=data_dir) as etcd,
    ):
        kept = f"its data stays in {data_dir}" if data_dir else "its data is then deleted"
        note = f"asyncrdzv: etcd serves until Ctrl-C; {kept}"
        if not address.is_loopback:
            note += ". Anyone who can reach its port can read and change every job"
        print(note, file=sys.stderr)
        print(reachable(etcd.url, address), flush=True)
        raise handle_of(etcd.members[0]).wait_for_exit()


def reachable(url: str, address: ipaddress.IPv4Address | ipaddress.IPv6Address) -> str:
    """Other machines cannot connect to 'every interface', so give them this one's name."""
    if address.is_unspecified:
        return f"etcd://{socket.gethostname()}:{url.rpartition(':')[2]}"
    return url


def resolve(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address:
    """etcd listens on addresses only, not on names."""
    name = host.strip().removeprefix("[").removesuffix("]")
    if "/" in name or name.count(":") == 1 or not name:
        raise ConfigError("--host takes a name or an address alone; the port goes in --port")
    try:
        found = socket.getaddrinfo(name, None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise ConfigError(f"--host {name!r} is no address of this machine: {error}") from None
    return ipaddress.ip_address(min(found, key=lambda info: info[0] != socket.AF_INET)[4][0])


@contextlib.contextmanager
def until_told_to_end() -> Iterator[None]:
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with contextlib.suppress(KeyboardInterrupt):
            yield
    finally:
        signal.signal(signal.SIGTERM, before)


@contextlib.contextmanager
def _claimed(data_dir: Path | None) -> Iterator[None]:
    """A second etcd on the same data would wait for it in silence."""
    with contextlib.ExitStack() as stack:
        if data_dir:
            try:
                data_dir.mkdir(parents=True, exist_ok=True)
                lock = stack.enter_context((data_dir / "serve.lock").open("a"))
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise RendezvousError(
                    f"another `asyncrdzv serve` uses {data_dir}; stop it, or choose another folder"
                ) from None
            except OSError as error:
                raise ConfigError(f"--data-dir is no folder that can be written: {error}") from None
        yield
