"""Runs one command, and turns its outcome into an exit code."""

import asyncio
import os
import signal
import sys
from collections.abc import Sequence

from asyncrdzv._cli.arguments import parse
from asyncrdzv._cli.run import run
from asyncrdzv._cli.serve import serve
from asyncrdzv._local.binary import fetch_etcd
from asyncrdzv._runtime.text import redacted
from asyncrdzv.errors import ConfigError, EtcdConnectionError, OutcomeUnknownError, RendezvousError

REFUSED, BAD_INPUT, NO_ANSWER = 1, 2, 3


def main(argv: Sequence[str] | None = None) -> int:
    args = parse(argv)
    try:
        if args.command == "run":
            return run(args)
        if args.command == "serve":
            serve(args.host, args.port, args.data_dir, args.cert, args.key)
        elif args.command == "fetch":
            print(fetch_etcd(args.folder))
        elif args.command == "metrics":
            from asyncrdzv._cli.metrics import serve_metrics

            serve_metrics(args.url, args.host, args.port, args.timeout)
        else:
            from asyncrdzv._cli import commands  # It loads grpc, which --help and serve do without.

            asyncio.run(getattr(commands, args.command)(args))
    except RendezvousError as error:
        print(f"asyncrdzv: {redacted(str(error))}", file=sys.stderr)
        if isinstance(error, EtcdConnectionError | OutcomeUnknownError):
            return NO_ANSWER
        return BAD_INPUT if isinstance(error, ConfigError) else REFUSED
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes at exit.
        return 128 + signal.SIGPIPE
    return 0
