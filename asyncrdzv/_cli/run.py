"""The flags of `asyncrdzv run`, which are torchrun's and a few more."""

import argparse
import math
import os
import re
import signal
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

from asyncrdzv._launcher.options import Options, Streams
from asyncrdzv.errors import ConfigError

_MOST_WORKERS = 1024
_DEVICES = ("gpu", "xpu", "cpu", "auto")
_STATIC = "the hosts get their ranks and their master from etcd; remove it"
#: torchrun's flags that cannot work here, and what to do instead.
_REFUSED = {
    "--node-rank": _STATIC,
    "--master-addr": _STATIC,
    "--master-port": _STATIC,
    "--run-path": "a standby runs the script in a process that is ready; remove it",
    "--event-log-handler": "see `asyncrdzv history` and `asyncrdzv metrics`",
    "--logs-specs": "use --log-dir, --redirects and --tee",
    "--duplicate-stdout-filters": "use --tee, and filter its files",
    "--duplicate-stderr-filters": "use --tee, and filter its files",
    "--numa-binding": "bind in the script, or stay with torchrun",
    "--virtual-local-rank": "choose the GPU by LOCAL_RANK, or stay with torchrun",
}


class _Refuse(argparse.Action):
    """Ends the command with a message that names the flag."""

    def __call__(
        self, parser: argparse.ArgumentParser, _: object, values: object, flag: str | None = None
    ) -> NoReturn:
        parser.error(f"torchrun's {flag} is not supported: {_REFUSED[self.option_strings[0]]}")


def add_flags(parser: argparse.ArgumentParser) -> None:
    def flag(name: str, does: str, *short: str, default: Any = None, **options: Any) -> None:
        """As in torchrun, the variable `PET_<NAME>` gives a flag's default."""
        given = os.environ.get("PET_" + name[2:].replace("-", "_").upper())
        if options.get("action") == "store_true":
            default = (given or "0").strip() != "0"
        elif given is not None and "action" not in options:
            default = given
        action = parser.add_argument(*short, name, help=does, default=default, **options)
        if (other := _underscored(name)) != name:
            parser.add_argument(
                other,
                help=argparse.SUPPRESS,
                default=argparse.SUPPRESS,
                dest=action.dest,
                **options,
            )

    def switch(name: str, does: str, *short: str) -> None:
        flag(name, does, *short, action="store_true")

    parser.add_argument("--url", default=argparse.SUPPRESS, help="etcd (default: $ASYNCRDZV_URL)")
    flag("--rdzv-endpoint", "the same as --url", default="", metavar="HOST:PORT")
    flag("--rdzv-id", "the job's name", metavar="RUN_ID")
    flag(
        "--rdzv-conf", "settings of the rendezvous", default="", type=_conf, metavar="KEY=VALUE,..."
    )
    switch("--standalone", "run on this host alone, with a private etcd")
    flag("--nnodes", "how many hosts (default: 1)", default="1", metavar="N|MIN:MAX")
    flag(
        "--nproc-per-node",
        "workers on this host (default: 1, and with --in-process one for each GPU)",
        type=_workers,
        metavar="N|gpu|cpu|auto",
    )
    flag("--max-restarts", "after this host's own failures", default="0", type=_count, metavar="N")
    flag("--local-addr", "this host's address", metavar="ADDRESS")
    switch("--in-process", "for a script that uses run_elastic: replace only the workers that fail")
    switch("--module", "run the script as `python -m` does", "-m")
    switch("--no-python", "the script is a program of its own")
    flag(
        "--preload",
        "what standbys import besides torch",
        default=[],
        action="extend",
        type=_modules,
        metavar="MODULE,...",
    )
    switch("--no-standby", "keep no processes waiting")
    flag("--health-check", "run before joining and after a failure", metavar="COMMAND")
    flag("--health-check-timeout", "(default: 60)", default="60", type=_seconds, metavar="SECONDS")
    flag("--log-dir", "for error files and redirected output", metavar="FOLDER")
    streams = {"default": "0", "type": _streams, "metavar": "STREAMS"}
    flag("--redirects", "to files: 1 stdout, 2 stderr, 3 both, or 0:1,1:3", "-r", **streams)
    flag("--tee", "to files and to the console", "-t", **streams)
    flag("--local-ranks-filter", "show only these", default="", type=_ranks, metavar="N,...")
    flag("--role", "the workers' ROLE_NAME", default="default")
    flag(
        "--signals-to-handle",
        "what stops the launcher, and is passed on (default: %(default)s)",
        default="SIGTERM,SIGINT,SIGHUP,SIGQUIT",
        type=_signals,
        metavar="SIGNAL,...",
    )
    flag(
        "--shutdown-timeout",
        "from that signal to SIGKILL (default: 30)",
        default=os.environ.get("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", "30"),
        type=_seconds,
        metavar="SECONDS",
    )
    flag("--rdzv-backend", argparse.SUPPRESS, default="asyncrdzv")
    # These have no effect: nothing is polled, and torchrun too spawns every script.
    flag("--monitor-interval", argparse.SUPPRESS, type=_seconds)
    flag("--start-method", argparse.SUPPRESS, choices=["spawn", "fork", "forkserver"])
    for name in _REFUSED:
        parser.add_argument(
            name, _underscored(name), action=_Refuse, nargs="?", help=argparse.SUPPRESS
        )
    parser.add_argument("script", help="the training script")
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="its arguments")


def run(args: argparse.Namespace) -> int:
    # A container's first process ignores a signal for which it has no handler.
    for number in args.signals_to_handle:
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    from asyncrdzv._launcher.launch import launch  # It loads grpc, which takes a while.

    return launch(_options(args))


def _options(args: argparse.Namespace) -> Options:
    from asyncrdzv._rendezvous.environment import parse_hosts

    if args.module and args.no_python:
        raise ConfigError("-m and --no-python do not go together; keep one")
    if args.preload and args.no_standby:
        raise ConfigError("--preload is for standbys, and --no-standby turns them off; keep one")
    if not (args.module or args.no_python or os.path.exists(args.script)):
        is_python = re.fullmatch(r"python[\d.]*", args.script)
        advice = "leave that word out" if is_python else "for a module, give -m"
        raise ConfigError(f"there is no script {args.script!r}; {advice}")
    if args.health_check is not None and not args.health_check.strip():
        raise ConfigError("--health-check needs a command")
    nnodes, endpoint = parse_hosts("--nnodes", args.nnodes), _endpoint(args)
    if args.standalone and nnodes[1] > 1:
        raise ConfigError("--standalone is for one host; remove it, or --nnodes")
    backend = args.rdzv_backend.strip().lower()
    if backend != "asyncrdzv" and endpoint.lower() not in ("", "localhost:0", "127.0.0.1:0"):
        raise ConfigError(
            f"--rdzv-backend {backend} is not supported: remove it, and give etcd's address as "
            "--rdzv-endpoint (`asyncrdzv serve` starts one)"
        )
    return Options(
        script=args.script,
        arguments=tuple(args.arguments),
        module=args.module,
        no_python=args.no_python,
        in_process=args.in_process,
        nnodes=nnodes,
        nproc_per_node=args.nproc_per_node or ("default" if args.in_process else 1),
        endpoint=endpoint,
        run_id=args.rdzv_id,
        conf=args.rdzv_conf,
        local_addr=args.local_addr,
        max_restarts=args.max_restarts,
        role=args.role,
        standby=not args.no_standby,
        preload=tuple(args.preload),
        health_check=args.health_check,
        health_check_timeout=args.health_check_timeout,
        log_dir=Path(args.log_dir).expanduser() if args.log_dir else None,
        redirects=args.redirects,
        tee=args.tee,
        shown=args.local_ranks_filter,
        signals=args.signals_to_handle,
        shutdown_timeout=args.shutdown_timeout,
    )


def _endpoint(args: argparse.Namespace) -> str:
    endpoint, url = str(args.rdzv_endpoint).strip(), str(args.url).strip()
    if endpoint and url not in (endpoint, os.environ.get("ASYNCRDZV_URL", "").strip()):
        raise ConfigError("both --url and --rdzv-endpoint say where etcd is; keep one")
    return "" if args.standalone else endpoint or url


def _underscored(name: str) -> str:
    return "--" + name[2:].replace("-", "_")


def _expecting(what: str) -> Callable[[Callable[[str], Any]], Callable[[str], Any]]:
    """Makes a flag's type of a function that raises `ValueError` or `KeyError`."""

    def decorate(parse: Callable[[str], Any]) -> Callable[[str], Any]:
        def checked(text: str) -> Any:
            try:
                return parse(text.strip())
            except (ValueError, KeyError):
                raise argparse.ArgumentTypeError(f"must be {what}, not {text!r}") from None

        return checked

    return decorate


def _items(text: str) -> list[str]:
    return [item for item in re.split(r"[,\s]+", text) if item]


def _within(number: Any, low: float, high: float = math.inf) -> Any:
    if not low <= number < high:
        raise ValueError(number)
    return number


@_expecting("a whole number, 0 or more")
def _count(text: str) -> int:
    return int(_within(int(text), 0))


@_expecting("0 or more seconds, as a plain number")
def _seconds(text: str) -> float:
    return float(_within(float(text), 0))


@_expecting(f"a number from 1 to {_MOST_WORKERS}, or one of {', '.join(_DEVICES)}")
def _workers(text: str) -> int | str:
    return text.lower() if text.lower() in _DEVICES else _within(int(text), 1, _MOST_WORKERS + 1)


@_expecting("local ranks, such as 0,1")
def _ranks(text: str) -> frozenset[int]:
    return frozenset(_within(int(item), 0) for item in _items(text))


@_expecting("names of modules, such as transformers,torch.nn.parallel")
def _modules(text: str) -> list[str]:
    if not all(part.isidentifier() for name in _items(text) for part in name.split(".")):
        raise ValueError(text)
    return _items(text)


@_expecting("0, 1, 2 or 3, or one of those for each local rank, such as 0:1,1:3")
def _streams(text: str) -> dict[int | None, Streams]:
    pairs = (item.rpartition(":") for item in text.split(","))
    return {int(rank) if rank else None: Streams(_within(int(n), 0, 4)) for rank, _, n in pairs}


@_expecting("signals that can be caught, such as SIGTERM,SIGUSR1")
def _signals(text: str) -> tuple[signal.Signals, ...]:
    found = [signal.Signals["SIG" + name.removeprefix("SIG")] for name in _items(text.upper())]
    if not found or {signal.SIGKILL, signal.SIGSTOP, signal.SIGCHLD} & set(found):
        raise ValueError(text)
    return tuple(dict.fromkeys(found))


def _conf(text: str) -> dict[str, str]:
    conf = {}
    for item in filter(str.strip, text.split(",")):
        key, _, value = (part.strip() for part in item.partition("="))
        if not (key and value):
            raise argparse.ArgumentTypeError(f"must be KEY=VALUE,..., and {key!r} has no value")
        conf[key] = value
    return conf
