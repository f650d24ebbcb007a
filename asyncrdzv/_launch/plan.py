"""The arguments of `launch`, checked before anything starts."""

import difflib
import inspect
import json
import os
import secrets
import socket
from collections.abc import Callable, Mapping, Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any

from asyncrdzv._launch import call
from asyncrdzv._launcher.options import Options, Streams
from asyncrdzv._rendezvous import Rendezvous, environment
from asyncrdzv._rendezvous.config import checked_count
from asyncrdzv._runtime import handle_of
from asyncrdzv.errors import ConfigError

Target = Callable[[], object] | Sequence[str | os.PathLike[str]]

#: How long a worker may take to end after SIGTERM, as in `asyncrdzv run`.
_SHUTDOWN_SECONDS = 30.0
#: Stands in for the private etcd, which has no port yet, while the options are checked.
_ANY_URL = "etcd://127.0.0.1"


class LaunchPlan:
    """What to start, and with which variables."""

    def __init__(
        self,
        target: Target,
        nodes: int,
        min_nodes: int,
        max_nodes: int | None,
        url: str | None,
        run_id: str | None,
        max_restarts: int,
        options: Mapping[str, Any],
    ) -> None:
        if type(max_restarts) is not int or max_restarts < 0:
            raise ConfigError(f"max_restarts must be a whole number from 0, not {max_restarts!r}")
        _check_names(options)
        self.function = _checked_function(target) if callable(target) else None
        script, *arguments = [call.__name__] if callable(target) else _checked_command(target)
        self.url, self.run_id = url, f"launch-{secrets.token_hex(4)}" if run_id is None else run_id
        #: The job's maximum is the number of workers.
        self.max_follows = max_nodes is None
        self.nodes = checked_count("nodes", nodes)
        self._host_id = secrets.token_hex(6)
        self._options = dict(options)
        node = Rendezvous(
            _ANY_URL if url is None else url,
            run_id=self.run_id,
            min_nodes=min_nodes,
            max_nodes=max(self.nodes, checked_count("min_nodes", min_nodes))
            if max_nodes is None
            else max_nodes,
            **options,
        )
        self._settings = handle_of(node).config.settings
        self.checked_size(nodes)
        self.launcher_options = Options(
            script=script,
            # The launcher would fill in `$local_rank`.
            arguments=tuple(each.replace("$", "$$") for each in arguments),
            module=callable(target),
            cwd=Path.cwd(),
            in_process=True,
            nproc_per_node=self.nodes,
            max_restarts=max_restarts,
            role="worker ",
            preload=("asyncrdzv._launch.preload",),
            log_dir=Path(os.devnull),
            # Only what goes through `sys.stdout` reaches a notebook on every platform.
            tee={None: Streams.OUT | Streams.ERR},
            shutdown_timeout=_SHUTDOWN_SECONDS,
        )

    def checked_size(self, nodes: int) -> int:
        """Check a number of workers."""
        nodes, settings = checked_count("nodes", nodes), self._settings
        if nodes < settings.min_nodes and (self.max_follows or self.url is None):
            raise ConfigError(
                f"nodes ({nodes}) is below min_nodes ({settings.min_nodes}); if other hosts bring "
                "the rest, give url and max_nodes"
            )
        if nodes > settings.max_nodes and not self.max_follows:
            raise ConfigError(f"nodes ({nodes}) is above max_nodes ({settings.max_nodes})")
        if nodes % settings.node_unit and self.max_follows:
            raise ConfigError(f"nodes ({nodes}) is no multiple of node_unit ({settings.node_unit})")
        if settings.nodes_per_host not in (None, nodes):
            raise ConfigError(f"nodes ({nodes}) must be nodes_per_host ({settings.nodes_per_host})")
        return nodes

    def shared_variables(self, url: str, folder: Path) -> dict[str, str]:
        """Those that standbys start with."""
        return {
            environment.URL: url,
            environment.RUN_ID: self.run_id,
            # Without a number of nodes for each host, this counts nodes.
            environment.HOSTS: f"{self._settings.min_nodes}:{self._settings.max_nodes}",
            environment.PER_HOST: "",
            environment.HOST_ID: self._host_id,
            # Even one worker may soon be several, which would each take all cores.
            "OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", "1"),
            **({call.FOLDER: str(folder)} if self.function else {}),
        }

    def variables_of(self, local_rank: int, nodes: int) -> dict[str, str]:
        """Those of one of `nodes` workers."""
        options, machine = dict(self._options), socket.gethostname().partition(".")[0][:24]
        # A replacement has the name of the process that it replaces, which is then out at once.
        name = options.get("node_id") or f"{machine}-{self._host_id}"
        options["node_id"] = f"{name}-{local_rank}"
        if not isinstance(port := options.get("lifeline", True), bool):
            options["lifeline"] = port + local_rank
        return {
            environment.OPTIONS: json.dumps(options, default=_as_json),
            environment.FIRST_ROUND: str(nodes),
            "LOCAL_WORLD_SIZE": str(nodes),
        }


def _as_json(value: Any) -> object:
    """For what `Rendezvous` takes and JSON does not: a duration, a mapping or numpy's numbers."""
    if isinstance(value, timedelta):
        return value.total_seconds()
    return dict(value) if isinstance(value, Mapping) else value.item()


def _check_names(options: Mapping[str, Any]) -> None:
    known = [*inspect.signature(Rendezvous).parameters, "nodes", "max_restarts"]
    if options.keys() & {"args", "kwargs"}:
        raise ConfigError("launch calls its function without arguments; use functools.partial")
    for name in sorted(options.keys() - known):
        [nearest] = difflib.get_close_matches(name, known, n=1, cutoff=0)
        raise ConfigError(f"launch has no argument {name!r}; the nearest is {nearest!r}")


def _checked_function(function: Callable[[], object]) -> Callable[[], object]:
    try:
        inspect.signature(function).bind()
    except TypeError as error:
        raise ConfigError(
            f"launch calls its function with no arguments ({error}); use functools.partial"
        ) from None
    except ValueError:  # A built-in function may have no signature.
        pass
    return function


def _checked_command(target: object) -> list[str]:
    words = target if isinstance(target, list | tuple) else ()
    wrong = [each for each in words if not isinstance(each, str | os.PathLike)]
    if wrong or not words:
        which = f" with {wrong[0]!r} in it" if wrong else ""
        raise ConfigError(
            "launch takes a function, or a list of strings with a Python script and its arguments, "
            f"such as ['train.py', '--lr=0.1']; it got a {type(target).__name__}{which}"
        )
    script, *arguments = map(os.fspath, words)
    if Path(script).name.startswith("python") and not script.endswith(".py"):
        raise ConfigError(f"launch runs the script with this Python, so leave out {script!r}")
    if not os.path.exists(script := os.path.expanduser(script)):
        raise ConfigError(f"there is no script {script!r} in {os.getcwd()}")
    return [script, *arguments]
