"""A node's arguments, checked before anything is sent."""

import math
import os
import secrets
import socket
from collections.abc import Mapping
from numbers import Integral

from attrs import frozen

from asyncrdzv._protocol.keys import checked_id
from asyncrdzv._protocol.records import RosterEntry, Settings, encode
from asyncrdzv._runtime.time import Duration, seconds, timeout_seconds
from asyncrdzv.errors import ConfigError

HOST_ID = "ASYNCRDZV_HOST_ID"
MAX_NODES = 16_384
MAX_META_BYTES = 4096
_MAX_ROSTER_BYTES = 1_500_000  # etcd takes 1.5 MiB in a request.
LEAST_TTL = 2  # etcd raises a smaller one without a word.
_MOST_TTL = 86_400
_LEAST_SILENCE = 0.5  # TCP waits 0.2 s before it sends a lost packet again.


@frozen(kw_only=True)
class Config:
    """One node's checked arguments. Durations are in seconds, and may be infinite."""

    settings: Settings
    last_call: float
    lease_ttl: float
    straggler_timeout: float
    join_timeout: float
    store_timeout: float
    node_id: str
    host: str
    #: As in `Member`.
    host_id: str
    local_rank: int | None
    meta: Mapping[str, str]
    #: 0 for any port, `None` for no lifeline.
    lifeline_port: int | None
    unreachable_timeout: float | None


def checked_settings(
    min_nodes: int, max_nodes: int | None, node_unit: int, nodes_per_host: int | None
) -> Settings:
    low = checked_count("min_nodes", min_nodes)
    high = low if max_nodes is None else checked_count("max_nodes", max_nodes)
    unit = checked_count("node_unit", node_unit)
    if low > high:
        raise ConfigError(f"min_nodes ({low}) is above max_nodes ({high})")
    per_host = None if nodes_per_host is None else checked_count("nodes_per_host", nodes_per_host)
    for name, step in ("node_unit", unit), ("nodes_per_host", per_host):
        if step and (low % step or high % step):
            raise ConfigError(
                f"min_nodes ({low}) and max_nodes ({high}) must be multiples of {name} ({step})"
            )
    return Settings(low, high, unit, per_host)


def place_on_host(nodes_per_host: int | None) -> tuple[str, int | None]:
    """This process's launcher and local rank, as far as they matter and the environment says."""
    if not nodes_per_host:
        return "", None
    host_id, text = (os.environ.get(name, "").strip() for name in (HOST_ID, "LOCAL_RANK"))
    if text and not (text.isdecimal() and len(text) < 10 and int(text) < nodes_per_host):
        raise ConfigError(
            f"with nodes_per_host={nodes_per_host}, the variable LOCAL_RANK must be from 0 to "
            f"{nodes_per_host - 1}, not {text!r}"
        )
    return host_id and checked_id(HOST_ID, host_id), int(text) if text else None


def checked_count(name: str, value: object) -> int:
    if (
        isinstance(value, bool)
        or not isinstance(value, Integral)
        or not 0 < int(value) <= MAX_NODES
    ):
        raise ConfigError(f"{name} must be an integer from 1 to {MAX_NODES:,}, not {value!r}")
    return int(value)


def checked_ttl(value: Duration) -> float:
    if not LEAST_TTL <= (ttl := seconds("lease_ttl", value)) <= _MOST_TTL:
        raise ConfigError(
            f"lease_ttl must be from {LEAST_TTL} s, the least that etcd grants, to "
            f"{_MOST_TTL:,} s, not {ttl:g}"
        )
    return ttl


def checked_names(node_id: str | None, host: str | None) -> tuple[str, str]:
    host = socket.gethostname() if host is None else checked_id("host", host)
    if node_id is None:
        node_id = f"{socket.gethostname().partition('.')[0][:24]}-{secrets.token_hex(6)}"
    return checked_id("node_id", node_id), host


def checked_meta(meta: Mapping[str, str] | None) -> dict[str, str]:
    if meta is None:
        return {}
    if not isinstance(meta, Mapping) or not all(
        isinstance(text, str) for pair in meta.items() for text in pair
    ):
        raise ConfigError("meta must map strings to strings; convert other values with str()")
    try:
        size = len(encode(dict(meta)))
    except UnicodeEncodeError:
        raise ConfigError("meta must be valid Unicode") from None
    if size > MAX_META_BYTES:
        raise ConfigError(
            f"meta may have {MAX_META_BYTES:,} bytes as JSON, and this has {size:,}; share more "
            "through the store"
        )
    return dict(meta)


def checked_port(lifeline: bool | int) -> int | None:
    if isinstance(lifeline, bool):
        return 0 if lifeline else None
    if not isinstance(lifeline, int) or not 0 < lifeline < 65536:
        raise ConfigError(
            f"lifeline must be True, False or a port from 1 to 65535, not {lifeline!r}"
        )
    return lifeline


def checked_silence(value: Duration | None, lifeline: bool | int) -> float | None:
    if (timeout := timeout_seconds("unreachable_timeout", value)) == math.inf:
        return None
    if timeout < _LEAST_SILENCE:
        raise ConfigError(
            f"unreachable_timeout must be at least {_LEAST_SILENCE} s, or None, not {timeout:g}; "
            "a shorter silence may be one lost packet"
        )
    if not lifeline:
        raise ConfigError("unreachable_timeout works through the lifeline; remove lifeline=False")
    return min(timeout, _MOST_TTL)


def roster_excess(entry: RosterEntry, settings: Settings) -> int:
    """If each node keeps to its share, every roster fits in one request."""
    return len(encode(entry.dump())) + 1 - _MAX_ROSTER_BYTES // settings.max_nodes


def check_fits_roster(entry: RosterEntry, settings: Settings) -> None:
    excess = roster_excess(entry, settings)
    if excess > 0:
        raise ConfigError(
            f"with max_nodes={settings.max_nodes}, this node_id is {excess} bytes too long for the "
            "roster to fit in one etcd request; shorten it, or lower max_nodes"
        )
