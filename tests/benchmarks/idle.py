"""What a node costs while nothing happens. Its processes are fresh, and import no torch."""

import contextlib
import subprocess
import sys
import time

import psutil

from tests.benchmarks.contenders import Plan
from tests.benchmarks.figures import Findings, Table, Target, number, size
from tests.benchmarks.processes import SETTLE, check_world, end_with_parent, now
from tests.support import counting

NODES, SECONDS = 4, 10

_NODE = """
import sys, time
from asyncrdzv import BlockingRendezvous

url, run_id, nodes = sys.argv[1:]
with BlockingRendezvous(url, run_id=run_id, min_nodes=int(nodes), join_timeout=60) as rendezvous:
    membership = rendezvous.join()
    print(membership.rank, membership.world_size, flush=True)
    for _ in sys.stdin:
        assert membership.state == "current" and "torch" not in sys.modules
        print(time.process_time(), flush=True)
"""


def idle(bench):
    plan = Plan(bench.etcd.url, NODES, NODES)
    command = [sys.executable, "-c", _NODE, plan.url, plan.run_id, str(NODES)]
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "preexec_fn": end_with_parent}
    with contextlib.ExitStack() as stack:
        nodes = [stack.enter_context(subprocess.Popen(command, **options)) for _ in range(NODES)]
        check_world([tuple(map(int, node.stdout.readline().split())) for node in nodes], NODES)
        time.sleep(SETTLE)
        with counting(bench.etcd) as counts:
            start, before = now(), [_cpu_seconds(node) for node in nodes]
            time.sleep(SECONDS)
            used = max(_cpu_seconds(node) - then for node, then in zip(nodes, before, strict=True))
            percent = 100 * used / (now() - start)
        memory = max(psutil.Process(node.pid).memory_info().rss for node in nodes)
    work = "An idle node"
    sent = f"{counts['requests']}, and {counts['renewals']} renewals, from {NODES} in {SECONDS} s"
    targets = [
        Target(work, "no KV requests", sent, counts["requests"] == 0),
        Target(work, "under 0.5% of a core", f"{number(percent)}%, the busiest", percent < 0.5),
        Target(work, "under 80 MB without torch", f"{size(memory)}, the largest", memory < 80e6),
    ]
    rows = [
        [f"KV requests from {NODES} nodes in {SECONDS} s", counts["requests"]],
        ["Renewals of their leases", counts["renewals"]],
        ["Share of a core, of the busiest", f"{number(percent)}%"],
        ["Memory without torch, of the largest", size(memory)],
    ]
    return Findings(targets, [Table(work, ["", "Measured"], rows)])


def _cpu_seconds(node):
    node.stdin.write(b"\n")
    node.stdin.flush()
    return float(node.stdout.readline())
