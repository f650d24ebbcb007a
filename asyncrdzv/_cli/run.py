"""The flags of `asyncrdzv run`, which are torchrun's and a few more."""

import argparse
import functools
import os
import re
import signal
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from asyncrdzv._cli import values
from asyncrdzv._cli.placement import ETCD_BACKENDS, STORE_BACKENDS, place
from asyncrdzv._cli.values import FromVariable, is_on, origin
from asyncrdzv._launcher.options import NUMA_BINDINGS, Options, Streams
from asyncrdzv.errors import ConfigError

#: torchrun's flags of which only some values can work here, and what to do instead of the rest.
_LIMITED = {
    "--rdzv-backend": (
        (*ETCD_BACKENDS, *STORE_BACKENDS),
        "give c10d, or leave it out and give the address of an etcd",
    ),
    "--event-log-handler": (("null",), "see `asyncrdzv history`, or set LOGLEVEL=INFO"),
    "--logs-specs": (("default",), "use --log-dir, --redirects and --tee"),
    "--print-completion": ((), "it is for torchrun's own command"),
}


def add_flags(parser: argparse.ArgumentParser) -> Callable[[Sequence[str]], list[str]]:
    """Returns the function through which the command's words must go before `parser` gets them."""
    takes_value = {"--help": False, "-h": False, "--url": True}

    def flag(name: str, does: str, *short: str, default: Any = "", **options: Any) -> None:
        """As in torchrun, the variable `PET_<NAME>` gives a flag's default."""
        variable = "PET_" + _attribute(name).upper()
        if (given := os.environ.get(variable, "")).strip() and options.get("action") != "extend":
            default = FromVariable(given, variable)
        parser.add_argument(*short, name, help=does, default=default, **options)
        takes_value.update(dict.fromkeys([name, *short], options.get("action") != "store_true"))

    def switch(name: str, does: str, *short: str) -> None:
        flag(name, does, *short, action="store_true", default=False)

    parser.add_argument("--url", default=argparse.SUPPRESS, help="etcd (default: $ASYNCRDZV_URL)")
    flag("--rdzv-endpoint", "your etcd, or with c10d a launcher's", metavar="HOST:PORT")
    flag("--rdzv-backend", "with c10d, the launcher at the endpoint serves etcd", metavar="NAME")
    flag("--rdzv-id", "the job's name", default=None, metavar="RUN_ID")
    flag("--rdzv-conf", "settings of the rendezvous", type=values.conf, metavar="KEY=VALUE,...")
    flag("--master-addr", "where the launcher with --node-rank 0 serves etcd", metavar="HOST")
    flag("--master-port", "(default: 29500)", metavar="PORT")
    flag("--node-rank", "this host's place in a job of fixed size", metavar="N")
    switch("--standalone", "run on this host alone, with a private etcd")
    flag("--nnodes", "how many hosts (default: 1)", default="1", metavar="N|MIN:MAX")
    flag(
        "--nproc-per-node",
        "workers on this host (default: 1, and with --in-process one for each GPU)",
        default=None,
        type=values.workers,
        metavar="N|gpu|cpu|auto",
    )
    flag(
        "--max-restarts",
        "after this host's own failures",
        default="0",
        type=values.count,
        metavar="N",
    )
    flag("--local-addr", "this host's address", default=None, metavar="ADDRESS")
    switch("--in-process", "for a script that uses run_elastic: replace only the workers that fail")
    switch("--module", "run the script as `python -m` does", "-m")
    switch("--no-python", "the script is a program of its own")
    switch("--run-path", "the script is a Python file, whatever -m and --no-python say")
    flag(
        "--preload",
        "what standbys import besides torch",
        default=[],
        action="extend",
        type=values.modules,
        metavar="MODULE,...",
    )
    switch("--no-standby", "keep no processes waiting")
    flag("--health-check", "before joining, and after a failure", default=None, metavar="COMMAND")
    seconds = {"type": values.seconds, "metavar": "SECONDS"}
    flag("--health-check-timeout", "(default: 60)", default="60", **seconds)
    flag("--log-dir", "for error files and redirected output", metavar="FOLDER")
    streams = {"default": "0", "type": values.streams, "metavar": "STREAMS"}
    flag("--redirects", "to files: 1 stdout, 2 stderr, 3 both, or 0:1,1:3", "-r", **streams)
    flag("--tee", "to files and to the console", "-t", **streams)
    flag("--log-line-prefix-template", "what comes before a teed line", metavar="TEMPLATE")
    flag("--local-ranks-filter", "show only these", type=values.ranks, metavar="N,...")
    for stream in ("stdout", "stderr"):
        does = f"copy teed lines with these texts to filtered_{stream}.log"
        flag(f"--duplicate-{stream}-filters", does, type=values.filters, metavar="TEXT,...")
    flag("--role", "the workers' ROLE_NAME", default="default")
    switch("--virtual-local-rank", "each worker sees only its own GPU, and has LOCAL_RANK=0")
    flag(
        "--numa-binding",
        "run each worker on the CPUs near its GPU",
        default=None,
        type=values.numa_binding,
        metavar="|".join(NUMA_BINDINGS),
    )
    flag(
        "--signals-to-handle",
        "what stops the launcher, and is passed on (default: %(default)s)",
        default="SIGTERM,SIGINT,SIGHUP,SIGQUIT",
        type=values.signals,
        metavar="SIGNAL,...",
    )
    patience = os.environ.get("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", "30")
    flag(
        "--shutdown-timeout",
        "from that signal to SIGKILL (default: 30)",
        default=patience,
        **seconds,
    )
    # These have no effect: nothing is polled, and torchrun too spawns every script.
    flag("--monitor-interval", argparse.SUPPRESS, default=None, type=values.seconds)
    flag("--start-method", argparse.SUPPRESS, default=None, choices=["spawn", "fork", "forkserver"])
    for name in sorted(_LIMITED.keys() - takes_value.keys()):
        flag(name, argparse.SUPPRESS)
    parser.add_argument("script", help="the training script")
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="its arguments")
    return functools.partial(_spelled_out, parser, takes_value)


def _spelled_out(
    parser: argparse.ArgumentParser, takes_value: Mapping[str, bool], words: Sequence[str]
) -> list[str]:
    """Give the flags before the script their full names, with hyphens.

    argparse's own abbreviations would also apply to the script's arguments.
    """
    rest, spelled = list(words), []
    while rest and rest[0].startswith("-") and rest[0] != "--":
        name, equals, value = rest.pop(0).partition("=")
        if name.startswith("--"):
            start = name.replace("_", "-")
            fits = [each for each in takes_value if each.startswith(start)]
            if len(fits) > 1 and start not in fits:
                parser.error(f"{name} could be {' or '.join(fits)}")
            name = min(fits, key=len, default=name)
        spelled.append(name + equals + value)
        if takes_value.get(name) and not equals and rest:
            spelled.append(rest.pop(0))
    return spelled + rest


def run(args: argparse.Namespace) -> int:
    # A container's first process ignores a signal for which it has no handler.
    for number in args.signals_to_handle:
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    from asyncrdzv._launcher.launch import launch  # It loads grpc, which takes a while.

    return launch(_options(args))


def _options(args: argparse.Namespace) -> Options:
    from asyncrdzv._rendezvous.environment import parse_hosts

    if refusals := list(_refusals(args)):
        raise ConfigError("\n  ".join(["these flags of torchrun cannot work here:", *refusals]))
    in_process, standby = is_on(args.in_process), not is_on(args.no_standby)
    module, no_python = (
        is_on(x) and not is_on(args.run_path) for x in (args.module, args.no_python)
    )
    if module and no_python:
        raise ConfigError(
            f"-m{origin(args.module)} and --no-python{origin(args.no_python)} do not go together; "
            "keep one"
        )
    if args.preload and not standby:
        raise ConfigError("--preload is for standbys, and --no-standby turns them off; keep one")
    if not (module or no_python or os.path.exists(args.script)):
        is_python = re.fullmatch(r"python[\d.]*", args.script)
        advice = "leave that word out" if is_python else "for a module, give -m"
        raise ConfigError(f"there is no script {args.script!r}; {advice}")
    if args.health_check is not None and not args.health_check.strip():
        raise ConfigError("--health-check needs a command")
    nnodes = parse_hosts(f"--nnodes{origin(args.nnodes)}", args.nnodes)
    placement = place(args, nnodes, os.environ.get("ASYNCRDZV_URL", "").strip())
    return Options(
        script=args.script,
        arguments=tuple(args.arguments),
        module=module,
        no_python=no_python,
        in_process=in_process,
        nnodes=nnodes,
        nproc_per_node=args.nproc_per_node or ("default" if in_process else 1),
        **placement._asdict(),
        run_id=args.rdzv_id and str(args.rdzv_id),
        conf=args.rdzv_conf,
        local_addr=args.local_addr and str(args.local_addr),
        max_restarts=args.max_restarts,
        role=str(args.role),
        standby=standby,
        preload=tuple(args.preload),
        health_check=args.health_check,
        health_check_timeout=args.health_check_timeout,
        log_dir=Path(args.log_dir).expanduser() if args.log_dir else None,
        redirects=args.redirects,
        tee=args.tee,
        shown=args.local_ranks_filter,
        line_prefix=args.log_line_prefix_template,
        filters={
            Streams.OUT: args.duplicate_stdout_filters,
            Streams.ERR: args.duplicate_stderr_filters,
        },
        virtual_local_rank=is_on(args.virtual_local_rank),
        numa_binding=args.numa_binding,
        signals=args.signals_to_handle,
        shutdown_timeout=args.shutdown_timeout,
    )


def _refusals(args: argparse.Namespace) -> Iterator[str]:
    for name, (allowed, advice) in _LIMITED.items():
        if (value := getattr(args, _attribute(name))).strip().lower() not in ("", *allowed):
            yield f"{name} {value!r}{origin(value)}: {advice}"
    if is_on(switch := args.virtual_local_rank) and is_on(args.in_process):
        yield f"--virtual-local-rank{origin(switch)}: with --in-process, a worker needs LOCAL_RANK"


def _attribute(name: str) -> str:
    return name[2:].replace("-", "_")
