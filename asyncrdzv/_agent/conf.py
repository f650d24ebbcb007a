"""Turns `--rdzv-endpoint` and `--rdzv-conf` into the arguments of a rendezvous."""

import difflib
import math
from collections.abc import Callable, Mapping
from datetime import timedelta
from typing import Any
from urllib.parse import parse_qsl, quote, urlencode

import attrs

from asyncrdzv._etcd import Url
from asyncrdzv._rendezvous.config import LEAST_TTL
from asyncrdzv._runtime import log
from asyncrdzv.errors import ConfigError

#: Tells an agent's workers `MIN:MAX`. `ASYNCRDZV_NNODES` would change what `from_env` gives them.
NNODES_VARIABLE = "ASYNCRDZV_AGENT_NNODES"


def _seconds(text: str) -> float:
    if not 0 <= (value := float(text)) < math.inf:
        raise ValueError(text)
    return value


def _timeout(text: str) -> float | None:
    return None if text.lower() in ("none", "inf") else _seconds(text)


def _count(text: str) -> int:
    if (value := int(text)) < 1:
        raise ValueError(text)
    return value


def _lifeline(text: str) -> bool | int:
    if text.lower() in ("1", "true", "t", "yes", "y", "on"):
        return True
    if text.lower() in ("0", "false", "f", "no", "n", "off"):
        return False
    return _count(text)


def _scheme(text: str) -> str:
    if text.lower() not in ("http", "https"):
        raise ValueError(text)
    return "etcds" if text.lower() == "https" else "etcd"


_EXPECTED: dict[Callable[[str], Any], str] = {
    _seconds: "0 or more seconds, as a plain number",
    _timeout: "0 or more seconds, as a plain number, or none",
    _count: "a whole number above 0",
    _lifeline: "true, false or a port",
    _scheme: "http or https",
}
_KEYS: dict[str, Callable[[str], Any]] = {
    "join_timeout": _timeout,
    "last_call": _seconds,
    "lease_ttl": _seconds,
    "straggler_timeout": _timeout,
    "store_timeout": _timeout,
    "unreachable_timeout": _timeout,
    "node_unit": _count,
    "node_id": str,
    "host": str,
    "lifeline": _lifeline,
    "linger": _seconds,
    "close_timeout": _seconds,
    "timeout": _timeout,
    "keep_alive_interval": _seconds,
    "keep_alive_max_attempt": _count,
    "protocol": _scheme,
    "etcd_prefix": str,
    "cacert": str,
    "cert": str,
    "key": str,
}
_ALIASES = {
    "last_call_timeout": "last_call",
    "read_timeout": "store_timeout",
    "ca_cert": "cacert",
    "ssl_cert": "cert",
    "ssl_cert_key": "key",
}
#: Keys of torch's backends that have nothing to set here.
_IGNORED = ("heartbeat", "heartbeat_timeout", "is_host", "rank", "store_type", "use_libuv")


@attrs.frozen
class Conf:
    """What the user asked of the backend."""

    #: None asks for a private etcd.
    url: str | None = attrs.field(repr=False)
    #: Keyword arguments of `Rendezvous`.
    options: dict[str, Any]
    linger: float
    close_timeout: float


def read_conf(endpoint: str, config: Mapping[str, object]) -> Conf:
    values = _read_values(config)
    # torchrun always injects `timeout`, so it cannot count as a clash with `join_timeout`.
    if "timeout" in values:
        values.setdefault("join_timeout", values.pop("timeout"))
    if values.keys() & {"keep_alive_interval", "keep_alive_max_attempt"}:
        silence = values.pop("keep_alive_interval", 5) * values.pop("keep_alive_max_attempt", 3)
        values.setdefault("lease_ttl", max(silence, LEAST_TTL))
    url = _url(
        endpoint.strip(),
        scheme=values.pop("protocol", None),
        prefix=values.pop("etcd_prefix", None),
        files={name: values.pop(name) for name in ("cacert", "cert", "key") if name in values},
    )
    linger, close_timeout = values.pop("linger", 0.0), values.pop("close_timeout", 30.0)
    return Conf(url, values, linger, close_timeout)


def check_private_etcd(max_nodes: int) -> None:
    if max_nodes > 1:
        raise ConfigError(
            f"a job of up to {max_nodes} nodes needs an etcd that all of them reach; give "
            "--rdzv-endpoint HOST:PORT (`asyncrdzv serve` starts one), or give `asyncrdzv run` "
            "--master-addr and --node-rank"
        )


def warn_of_no_id(url: Url) -> None:
    log.warning(
        "no --rdzv-id was given, so this node will join any other job on %s that has none; "
        "give each job its own id",
        url,
    )


def _read_values(config: Mapping[str, object]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    spelled: dict[str, str] = {}
    for given, raw in config.items():
        name = given.strip().lower().replace("-", "_")
        name = _ALIASES.get(name, name)
        if name in _IGNORED:
            continue
        if name not in _KEYS:
            raise ConfigError(f"--rdzv-conf has no key {given!r}; {_advice(name)}")
        text = str(raw.total_seconds() if isinstance(raw, timedelta) else raw).strip()
        try:
            value = _KEYS[name](text)
        except ValueError:
            raise ConfigError(
                f"--rdzv-conf {given} must be {_EXPECTED[_KEYS[name]]}, not {text!r}"
            ) from None
        if values.setdefault(name, value) != value and given != "timeout":
            raise ConfigError(
                f"--rdzv-conf {spelled[name]} and {given} set the same thing to different values; "
                "keep one"
            )
        spelled[name] = given
    return values


def _advice(unknown: str) -> str:
    if unknown in ("user", "username", "password"):
        return (
            "torchrun logs its flags, so give --rdzv-endpoint etcd://USER@HOST and put the "
            "password in ASYNCRDZV_PASSWORD"
        )
    [nearest] = difflib.get_close_matches(unknown, [*_KEYS, *_ALIASES, *_IGNORED], n=1, cutoff=0)
    return f"the nearest is {nearest!r}"


def _url(
    endpoint: str, *, scheme: str | None, prefix: str | None, files: dict[str, str]
) -> str | None:
    """The endpoint, completed with the parts that torch's etcd backends take as keys."""
    # Port 0 is how c10d is told to serve this one node on any port.
    if endpoint.lower() in ("", "localhost:0", "127.0.0.1:0"):
        return None
    if not (scheme or prefix or files):
        return endpoint

    address, _, query = endpoint.partition("?")
    own_scheme, separator, rest = address.partition("://")
    if not separator:
        address = f"{scheme or 'etcd'}://{address}"
    elif scheme and (scheme == "etcds") != (own_scheme.lower() in ("etcds", "https")):
        raise _clash("protocol")
    if prefix:
        last_host = (rest or address).rpartition(",")[2].rpartition("://")[2]
        if last_host.partition("/")[2].strip("/"):
            raise _clash("etcd_prefix")
        address = f"{address.rstrip('/')}/{quote(prefix.strip('/'))}"
    for name, _ in parse_qsl(query):
        if name in files:
            raise _clash(name)
    query = "&".join(filter(None, [query, urlencode(files, quote_via=quote)]))
    return f"{address}?{query}" if query else address


def _clash(key: str) -> ConfigError:
    return ConfigError(f"both --rdzv-endpoint and --rdzv-conf set {key}; keep one")
