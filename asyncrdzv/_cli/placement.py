"""Decides from torchrun's flags where a job's etcd is, who serves it, and this host's rank."""

import argparse
import re
from typing import NamedTuple
from urllib.parse import urlsplit

from asyncrdzv._cli.values import FromVariable, is_on, origin
from asyncrdzv._launcher.options import SharedEtcd
from asyncrdzv.errors import ConfigError

#: An endpoint is an etcd of the user's with these, and a launcher serves it with the others.
ETCD_BACKENDS = "asyncrdzv", "etcd", "etcd-v2"
STORE_BACKENDS = "c10d", "static"
_C10D_PORT, _STATIC_PORT = 29400, 29500


class Placement(NamedTuple):
    """The fields of `Options` with these names."""

    endpoint: str = ""
    shared_etcd: SharedEtcd | None = None
    node_rank: int | None = None
    static: bool = False


def place(args: argparse.Namespace, hosts: tuple[int, int], default_url: str) -> Placement:
    """`default_url` is `ASYNCRDZV_URL`, which `args.url` equals unless `--url` was given."""
    if is_on(args.standalone):
        if hosts[1] > 1:
            raise ConfigError(
                f"--standalone{origin(args.standalone)} is for one host; remove it, or "
                f"--nnodes{origin(args.nnodes)}"
            )
        return Placement()
    backend, endpoint = args.rdzv_backend.strip().lower(), args.rdzv_endpoint.strip()
    url, node_rank = args.url.strip(), _node_rank(args.node_rank)
    if url != default_url:
        if endpoint not in ("", url) and _is_typed(args.rdzv_endpoint):
            raise ConfigError("both --url and --rdzv-endpoint say where etcd is; keep one")
        backend, endpoint = "asyncrdzv", url
    typed_master = _is_typed(args.master_addr) or _is_typed(args.master_port)
    # PET_MASTER_ADDR gives way to ASYNCRDZV_URL. With no address, torchrun takes this machine's.
    needs_one = hosts[1] > 1 and not url
    if endpoint and (backend not in STORE_BACKENDS or "://" in endpoint):
        found = Placement(endpoint)
    elif endpoint and backend == "c10d":
        conf = {key.lower().replace("-", "_"): text for key, text in args.rdzv_conf.items()}
        is_mine = is_on(conf["is_host"]) if "is_host" in conf else None
        found = _shared(*_address("--rdzv-endpoint", args.rdzv_endpoint, _C10D_PORT), is_mine)
    elif endpoint or typed_master or (needs_one and (args.master_addr or args.node_rank)):
        found = _static(args, hosts, node_rank)
    elif needs_one and backend == "c10d":
        found = _shared("localhost", _C10D_PORT, None)
    else:
        found = Placement(url)
    if hosts[0] != hosts[1] or node_rank is None or hosts[1] == 1:
        return found
    if node_rank >= hosts[1] and found.static:
        raise ConfigError(
            f"--node-rank {node_rank}{origin(args.node_rank)} needs more hosts than --nnodes "
            f"{hosts[1]}; the first host has 0"
        )
    return found._replace(node_rank=node_rank if node_rank < hosts[1] else None)


def _static(args: argparse.Namespace, hosts: tuple[int, int], node_rank: int | None) -> Placement:
    if args.rdzv_endpoint.strip():
        host, port = _address("--rdzv-endpoint", args.rdzv_endpoint, _STATIC_PORT)
    else:
        host, port = _address("--master-addr", args.master_addr or "127.0.0.1", _STATIC_PORT)
        port = _number("--master-port", args.master_port, 65535) if args.master_port else port
    if hosts[1] == 1:  # No other host needs to reach it.
        return _shared("127.0.0.1", port, True)
    return _shared(host, port, None if node_rank is None else node_rank == 0)._replace(static=True)


def _shared(host: str, port: int, is_mine: bool | None) -> Placement:
    if not port:  # That is how torchrun is told to take any port, on one host.
        return Placement()
    endpoint = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
    return Placement(endpoint, SharedEtcd(host=host, port=port, is_mine=is_mine))


def _address(flag: str, given: str, default_port: int) -> tuple[str, int]:
    text = given.strip().rstrip("/")
    is_bare_ipv6 = text.count(":") > 1 and not text.startswith("[")
    try:
        parts = urlsplit(f"//[{text}]" if is_bare_ipv6 else f"//{text}")
        if parts.hostname and re.fullmatch(r"[\w.:%\[\]-]+", text):
            return parts.hostname, default_port if parts.port is None else parts.port
    except ValueError:
        pass
    raise ConfigError(
        f"{flag} must be one host's name or address, with an optional port, not "
        f"{given!r}{origin(given)}; for an etcd of your own, give --rdzv-endpoint etcd://HOST"
    )


def _node_rank(given: str) -> int | None:
    return _number("--node-rank", given, 16_383) if given else None


def _number(flag: str, given: str, most: int) -> int:
    if not re.fullmatch(r"[0-9]{1,5}", given.strip()) or int(given) > most:
        raise ConfigError(f"{flag} must be from 0 to {most}, not {given!r}{origin(given)}")
    return int(given)


def _is_typed(value: str) -> bool:
    return bool(value) and not isinstance(value, FromVariable)
