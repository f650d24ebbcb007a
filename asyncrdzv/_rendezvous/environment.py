"""The variables by which `asyncrdzv run --in-process` and `launch` configure their workers."""

import json
import re
import socket
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from asyncrdzv._rendezvous.handles import NodeHandle
from asyncrdzv._runtime import Facade, handle_of
from asyncrdzv.errors import ConfigError

F = TypeVar("F", bound=Facade[NodeHandle])

URL, RUN_ID, HOSTS = "ASYNCRDZV_URL", "ASYNCRDZV_RUN_ID", "ASYNCRDZV_NNODES"
PER_HOST, HOST_ID = "ASYNCRDZV_NODES_PER_HOST", "ASYNCRDZV_HOST_ID"
#: More arguments of `Rendezvous`, as a JSON object.
OPTIONS = "ASYNCRDZV_OPTIONS"
#: The path of the socket on which the launcher listens for this process's node.
HEARTBEAT_SOCKET = "ASYNCRDZV_PULSE"
#: How many nodes the first round waits for.
FIRST_ROUND = "ASYNCRDZV_FIRST_ROUND"

_REQUIRED = {"url": URL, "run_id": RUN_ID, "min_nodes": HOSTS}


def variables(
    url: str,
    run_id: str,
    *,
    hosts: tuple[int, int],
    nodes_per_host: int,
    host_id: str,
    options: Mapping[str, Any],
) -> dict[str, str]:
    """All but `LOCAL_RANK` and `HEARTBEAT_SOCKET`, which differ among a host's workers."""
    return {
        URL: url,
        RUN_ID: run_id,
        HOSTS: f"{hosts[0]}:{hosts[1]}",
        PER_HOST: str(nodes_per_host),
        HOST_ID: host_id,
        OPTIONS: json.dumps(dict(options)),
        "LOCAL_WORLD_SIZE": str(nodes_per_host),
    }


def build(kind: Callable[..., F], env: Mapping[str, str], overrides: Mapping[str, Any]) -> F:
    """A rendezvous with the settings in `env`."""
    env = {name: value for name, value in env.items() if value.strip()}
    if missing := [v for name, v in _REQUIRED.items() if v not in env and name not in overrides]:
        raise ConfigError(
            f"from_env() needs {', '.join(missing)} in the environment; start this script with "
            "`asyncrdzv run --in-process`, or set them, or pass url, run_id and min_nodes"
        )
    given = _arguments(env)
    arguments = {**given, **overrides}
    if "meta" in given and isinstance(meta := arguments["meta"] or {}, Mapping):
        arguments["meta"] = {**given["meta"], **meta}  # The launcher's has `--node-rank`.
    rendezvous = kind(**arguments)
    if HEARTBEAT_SOCKET in env:
        handle_of(rendezvous).send_heartbeat_to(env[HEARTBEAT_SOCKET], arguments["url"])
    if FIRST_ROUND in env and arguments["run_id"] == env.get(RUN_ID):
        handle_of(rendezvous).expect_in_first_round(_number(env, FIRST_ROUND, 0))
    return rendezvous


def parse_hosts(name: str, text: str) -> tuple[int, int]:
    match = re.fullmatch(r"\s*([0-9]{1,9})\s*(?::\s*([0-9]{1,9})\s*)?", text)
    if not match or not 0 < int(match[1]) <= int(match[2] or match[1]):
        raise ConfigError(f"{name} must be N or MIN:MAX, with 1 <= MIN <= MAX, not {text!r}")
    return int(match[1]), int(match[2] or match[1])


def _arguments(env: Mapping[str, str]) -> dict[str, Any]:
    """The variables count hosts, and a rendezvous counts nodes."""
    try:
        arguments = dict(json.loads(env.get(OPTIONS, "{}")))
    except (ValueError, TypeError):
        raise ConfigError(f"{OPTIONS} must be a JSON object of Rendezvous's arguments") from None
    arguments |= {name: env[v] for name, v in (("url", URL), ("run_id", RUN_ID)) if v in env}
    per_host = _number(env, PER_HOST, 1)
    if HOSTS in env:
        low, high = parse_hosts(HOSTS, env[HOSTS])
        arguments |= {"min_nodes": low * per_host, "max_nodes": high * per_host}
    if PER_HOST not in env:
        return arguments

    local_rank = _number(env, "LOCAL_RANK", 0)
    arguments["nodes_per_host"] = per_host
    if "node_unit" in arguments:
        arguments["node_unit"] *= per_host
    if not isinstance(port := arguments.get("lifeline", True), bool):
        arguments["lifeline"] = port + local_rank
    # A replacement has the name of the process that it replaces, which is then out at once.
    if name := arguments.get("node_id"):
        arguments["node_id"] = f"{name}-{local_rank}"
    elif HOST_ID in env:
        machine = socket.gethostname().partition(".")[0][:24]
        arguments["node_id"] = f"{machine}-{env[HOST_ID]}-{local_rank}"
    return arguments


def _number(env: Mapping[str, str], name: str, default: int) -> int:
    try:
        return int(env.get(name, default))
    except ValueError:
        raise ConfigError(f"{name} must be a whole number, not {env[name]!r}") from None
