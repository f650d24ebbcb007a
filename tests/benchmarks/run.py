"""Time asyncrdzv beside torch, torchft and aetcd, and rewrite the tables of their figures."""

import argparse
import gc
import inspect
import logging
import os
import resource
import sys
from pathlib import Path

import torch.distributed.elastic.rendezvous.c10d_rendezvous_backend
import torch.distributed.elastic.rendezvous.etcd_rendezvous
import torch.distributed.elastic.rendezvous.etcd_rendezvous_backend  # noqa: F401

import asyncrdzv.torch._torchrun.handler  # noqa: F401
from asyncrdzv._local import custom_etcd
from tests.benchmarks import (
    checkpoints,
    commits,
    goodput,
    idle,
    large,
    launching,
    links,
    page,
    pauses,
    rounds,
    scale,
    sites,
    stores,
    streams,
    tensors,
    trainers,
    training,
    watching,
)
from tests.benchmarks.figures import Bench
from tests.benchmarks.processes import now
from tests.support import ROOT

ROWS = {
    "goodput": goodput.goodput,
    "first": rounds.first,
    "regroup": rounds.regroup,
    "training": training.training,
    "launch": launching.launching,
    "pauses": pauses.pauses,
    "commit": commits.commit,
    "links": links.links,
    "watch": watching.watch,
    "checkpoint": checkpoints.checkpoint,
    "large": large.large,
    "sharded": large.sharded,
    "tensors": tensors.tensors,
    "trainers": trainers.trainers,
    "stream": streams.reading,
    "stream-resume": streams.resuming,
    "store": stores.store,
    "idle": idle.idle,
    "scale": scale.scale,
    "role": sites.role,
    "logins": sites.logins,
    "slow-link": sites.slow_link,
}


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.benchmarks", description=__doc__)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"any of {', '.join(ROWS)}")
    parser.add_argument("--ours", action="store_true", help="skip torch's backends and torchft")
    parser.add_argument("--quick", action="store_true", help="one repeat, to see that a row works")
    parser.add_argument("--root", type=Path, help="rewrite the tables in this tree, after any run")
    args = parser.parse_args()
    if unknown := [row for row in args.rows if row not in ROWS]:
        parser.error(f"there is no row {unknown[0]!r}; choose from {', '.join(ROWS)}")
    root = args.root or (None if args.ours or args.quick else ROOT)
    if root and not all((root / name).is_file() for name in page.FILES):
        parser.error(f"{root} must have {' and '.join(page.FILES)}")

    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    logging.basicConfig(filename=os.devnull)  # Nodes pay for their warnings, but show none.
    logging.disable(logging.INFO)  # torch's etcd backend has a handler of its own.
    inspect.stack()  # Fills caches that each of torch's nodes would fill in its warm-up.
    gc.freeze()  # Or each forked node's first collection would copy all of torch's objects.
    findings, start = [], now()
    with custom_etcd(flags=lambda index: ["--enable-v2=true"]) as etcd:
        bench = Bench(etcd, baselines=not args.ours, quick=args.quick)
        for row in args.rows or ROWS:
            print(f"{row} (at {now() - start:.0f} s)", file=sys.stderr, flush=True)
            findings.append(ROWS[row](bench))
    print(f"done in {now() - start:.0f} s", file=sys.stderr)
    print(page.report(findings))
    if root:
        page.write(root, findings)


if __name__ == "__main__":
    main()
