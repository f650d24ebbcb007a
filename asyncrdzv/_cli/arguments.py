"""The command line."""

import argparse
import difflib
import os
import re
from collections.abc import Callable, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any, NoReturn

from asyncrdzv._cli.run import add_flags
from asyncrdzv._runtime.text import redacted

_EXIT_CODES = (
    "exit codes: 0 done; 1 refused, or no such job or node; 2 bad input; 3 etcd did not answer"
)


class _Parser(argparse.ArgumentParser):
    """A parser whose errors show no password, and the usage of the command that they are in."""

    #: What the words go through first.
    spell_out: Callable[[Sequence[str]], list[str]] | None = None

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        words = self.spell_out(args) if self.spell_out else args
        parsed, unknown = super().parse_known_args(words, namespace)
        if unknown:
            flags = re.findall(r"--[\w-]+", self.format_help())
            nearest = difflib.get_close_matches(unknown[0].partition("=")[0], flags, n=1)
            advice = f"; the nearest flag is {nearest[0]}" if nearest else ""
            self.error(f"unrecognized arguments: {' '.join(unknown)}{advice}")
        return parsed, unknown

    def error(self, message: str) -> NoReturn:
        super().error(redacted(message))


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = _parser()
    defaults = argparse.Namespace(url=os.environ.get("ASYNCRDZV_URL", ""), json=False, timeout=10)
    args = parser.parse_args(argv, defaults)
    if args.command not in ("serve", "run", "fetch") and not args.url.strip():
        parser.error("say where etcd is: pass --url etcd://host:2379, or set ASYNCRDZV_URL")
    return args


def _parser() -> _Parser:
    # These may come before or after the command, so neither parser may write a default.
    shared = _Parser(add_help=False, argument_default=argparse.SUPPRESS)
    shared.add_argument("--url", help="where etcd is (default: $ASYNCRDZV_URL)")
    shared.add_argument("--json", action="store_true", help="print JSON")
    shared.add_argument(
        "--timeout", type=float, metavar="SECONDS", help="how long to wait for etcd (default: 10)"
    )
    parser = _Parser(
        prog="asyncrdzv",
        description="Start, look at and manage asyncrdzv's jobs.",
        epilog=_EXIT_CODES,
        parents=[shared],
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"asyncrdzv {version('asyncrdzv')}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, does: str, *parents: _Parser) -> _Parser:
        return commands.add_parser(
            name, help=does, description=does, parents=parents, allow_abbrev=False
        )

    job = _Parser(add_help=False, parents=[shared])
    job.add_argument("run_id", help="the job")

    run = command("run", "start a training script on this host, as torchrun does")
    run.spell_out = add_flags(run)
    serve = command("serve", "run an etcd for a small cluster, and print its URL")
    serve.add_argument(
        "--host",
        default="127.0.0.1",
        help="where to listen; 0.0.0.0 is every interface (default: 127.0.0.1)",
    )
    serve.add_argument("--port", type=_port, default=2379, help="0 picks one (default: 2379)")
    serve.add_argument(
        "--data-dir", type=Path, help="keep the data here, so that jobs outlast a restart"
    )
    serve.add_argument("--cert", type=Path, help="serve TLS with this certificate, as PEM")
    serve.add_argument("--key", type=Path, help="the certificate's private key, as PEM")
    fetch = command("fetch", "download the etcd program ahead of time, and print its path")
    fetch.add_argument("folder", nargs="?", type=Path, help="such as /usr/local/bin")
    status = command("status", "show all jobs, or the nodes of one", shared)
    status.add_argument("run_id", nargs="?", help="the job (default: all)")
    command("watch", "follow a job until Ctrl-C", job)
    command("history", "show a job's past rounds, and why each ended", job)
    drain = command("drain", "have nodes leave as on a SIGTERM, with no step lost", job)
    whom = drain.add_mutually_exclusive_group(required=True)
    whom.add_argument("node_id", nargs="?", help="the node")
    whom.add_argument("--host", help="all of the job's nodes on this host")
    resize = command("resize", "change the range of a live job; surplus ranks become spares", job)
    resize.add_argument("--min-nodes", type=int, metavar="N", help="(default: as it is)")
    resize.add_argument("--max-nodes", type=int, metavar="N", help="(default: as it is)")
    command("checkpoint", "save at the job's next commit, and print where", job)
    metrics = command("metrics", "serve all jobs' figures to Prometheus", shared)
    metrics.add_argument(
        "--host",
        default="127.0.0.1",
        help="where to listen; 0.0.0.0 is every interface (default: 127.0.0.1)",
    )
    metrics.add_argument("--port", type=_port, default=9379, help="0 picks one (default: 9379)")
    evict = command("evict", "remove a node for good; the others regroup", job)
    evict.add_argument("node_id", help="the node")
    finish = command("finish", "end a job's run", job)
    finish.add_argument(
        "--linger",
        type=float,
        default=0,
        metavar="SECONDS",
        help="also turn away nodes that arrive within this time (default: 0)",
    )
    reset = command("reset", "delete all that etcd has of a job", job)
    reset.add_argument("--force", action="store_true", help="even if it is live; evicts its nodes")
    return parser


def _port(text: str) -> int:
    if not re.fullmatch(r"[0-9]{1,5}", text.strip()) or int(text) > 65535:
        raise argparse.ArgumentTypeError(f"{text!r} is no port from 0 to 65535")
    return int(text)
