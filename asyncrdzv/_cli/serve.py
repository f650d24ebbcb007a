"""`asyncrdzv serve`: one etcd in the foreground."""

import contextlib
import fcntl
import ipaddress
import os
import signal
import socket
import ssl
import sys
from collections.abc import Iterator
from pathlib import Path

from asyncrdzv._local import OPEN_TO_ALL, served_etcd
from asyncrdzv._runtime import handle_of
from asyncrdzv.errors import ConfigError, RendezvousError


def serve(host: str, port: int, data_dir: Path | None, cert: Path | None, key: Path | None) -> None:
    address, tls_flags = resolve(host), _tls_flags(cert, key)
    if data_dir:
        data_dir = data_dir.expanduser().absolute()
    with (
        until_told_to_end(),
        _claimed(data_dir),
        served_etcd(
            host=str(address),
            port=port,
            data_dir=data_dir,
            tls=bool(tls_flags),
            flags=lambda _: tls_flags,
        ) as etcd,
    ):
        kept = f"its data stays in {data_dir}" if data_dir else "its data is then deleted"
        note = f"asyncrdzv: etcd serves until Ctrl-C; {kept}"
        if os.environ.get("ASYNCRDZV_PASSWORD"):
            note += ". Its clients need the same ASYNCRDZV_PASSWORD"
        elif not address.is_loopback:
            note += f". {OPEN_TO_ALL}"
        print(note, file=sys.stderr)
        # A certificate lists the name that the user knows, and seldom the address behind it.
        by_name = tls_flags and ":" not in host
        url = etcd.url.replace(str(address), host.strip(), 1) if by_name else etcd.url
        print(reachable(url, address), flush=True)
        raise handle_of(etcd.members[0]).wait_for_exit()


def _tls_flags(cert: Path | None, key: Path | None) -> list[str]:
    if cert is None and key is None:
        return []
    if cert is None or key is None:
        raise ConfigError("--cert and --key go together; give both")
    cert, key = cert.expanduser().absolute(), key.expanduser().absolute()
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(cert, key, password="")
    except OSError as error:
        raise ConfigError(
            "--cert and --key must be PEM files, with a key that is not encrypted and belongs to "
            f"the certificate: {error.strerror}"
        ) from None
    return [f"--cert-file={cert}", f"--key-file={key}"]


def reachable(url: str, address: ipaddress.IPv4Address | ipaddress.IPv6Address) -> str:
    """Other machines cannot connect to 'every interface', so give them this one's name."""
    if address.is_unspecified:
        return f"{url.partition(':')[0]}://{socket.gethostname()}:{url.rpartition(':')[2]}"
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
