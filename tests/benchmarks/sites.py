"""The etcd that a site runs: with users, short of CPU, or at the end of a slow link."""

import asyncio
import contextlib
import functools
import os
import signal
import threading
import time

import psutil

from asyncrdzv import BlockingRendezvous, Job, LocalEtcd
from tests.benchmarks.figures import TIMES, Findings, Table, Target, duration, number, size
from tests.benchmarks.processes import concurrently, now, sleep_until
from tests.etcd.auth import as_user, enable_auth
from tests.etcd.relay import Relay, Wire, dial
from tests.support import form

KEYS, RANKS, LOGINS = 20_000, 256, 96
MIB = 1 << 20


def _apart(work, *args, limit=600):
    """In a process of its own, since this one must stay fit to fork."""
    return concurrently([lambda: asyncio.run(work(*args))], limit)[0]


def role(bench):
    """It shows a difference only on releases that check a lease's keys, such as 3.5.30."""
    costs = {}
    for user in ("root", "trainer"):
        with LocalEtcd() as etcd:
            _apart(enable_auth, etcd.url)
            url, pid = as_user(etcd.url, user), etcd.members[0].pid
            costs[user] = _apart(_write, url, pid, KEYS // (10 if bench.quick else 1))
    rows, targets = [], []
    for work, root in costs["root"].items():
        ours = costs["trainer"][work]
        ratio = f"{number(ours / root)}{TIMES}"
        rows.append([work, duration(root), duration(ours), ratio])
        targets.append(Target(work, f"within 2{TIMES} of root", ratio, ours <= 2 * root))
    header = ["etcd's CPU time, in one round", "As root", "With a role for one prefix", "Ratio"]
    return Findings(targets, [Table("Writes of a user who is not root", header, rows)])


async def _write(url, pid, keys):
    etcd, costs = psutil.Process(pid), {}

    @contextlib.contextmanager
    def cost(work):
        before = sum(etcd.cpu_times()[:2])
        yield
        costs[work] = sum(etcd.cpu_times()[:2]) - before

    nodes, members = await form(url, [f"{rank:03}" for rank in range(RANKS)], lifeline=False)
    store = members[0].store
    with cost(f"`multi_set` of {keys:,} keys"):
        await store.multi_set([f"many/{i}" for i in range(keys)], ["value"] * keys)
    with cost(f"Then {keys // 10:,} calls of `set`"):
        for i in range(keys // 10):
            await store.set(f"single/{i}", "value")
    with cost(f"Then 3 barriers of {RANKS} ranks"):
        for i in range(3):
            await asyncio.gather(*(m.barrier(f"barrier {i}") for m in members))
    with cost(f"Then 3 all-gathers of {RANKS} ranks"):
        for i in range(3):
            await asyncio.gather(*(m.all_gather(f"gather {i}", "value") for m in members))
    await asyncio.gather(*(node.leave() for node in nodes))
    return costs


def logins(bench):
    with LocalEtcd() as etcd:
        _apart(enable_auth, etcd.url)
        start = now() + 5
        crowd = [functools.partial(_log_in, as_user(etcd.url), start)] * LOGINS
        with _half_a_core(etcd.members[0].pid):
            times = [each for each in concurrently(crowd, 200) if each is not None]
    work = f"{LOGINS} processes log in at once, and etcd has half a core"
    measured = f"{len(times)} got in" + (
        f", the last after {duration(max(times))}" if times else ""
    )
    table = Table("A crowd of logins", ["", "Measured"], [[work, measured]])
    return Findings([Target(work, "all get in", measured, len(times) == LOGINS)], [table])


def _log_in(url, start):
    job = Job(url, "job", timeout=120)
    sleep_until(start)
    try:
        asyncio.run(job.status())
    except ConnectionError:
        return None
    return now() - start


@contextlib.contextmanager
def _half_a_core(pid):
    """As a container's quota does it: one core, for 50 ms in each 100."""
    core, over = {min(os.sched_getaffinity(0))}, threading.Event()
    for thread in psutil.Process(pid).threads():
        os.sched_setaffinity(thread.id, core)

    def throttle():
        while not over.wait(0.05):
            os.kill(pid, signal.SIGSTOP)
            time.sleep(0.05)
            os.kill(pid, signal.SIGCONT)

    throttling = threading.Thread(target=throttle)
    throttling.start()
    try:
        yield
    finally:
        over.set()
        throttling.join()


def slow_link(bench):
    seconds, carried = _apart(_gather_slowly, bench.etcd.url)
    work = "An `all_gather` of 1 MiB from each of 8 nodes, which share 20 Mbit/s"
    measured = f"{duration(seconds)}, with {size(carried)} read for {size(64 * MIB)} of values"
    table = Table("A slow link", ["", "Measured"], [[work, measured]])
    return Findings([Target(work, "no read starts over", measured, carried < 65 * MIB)], [table])


async def _gather_slowly(url):
    up, down = Wire(20_000_000), Wire(20_000_000)
    async with Relay(lambda _: dial(url), up, down).listening() as link:
        ranks = [functools.partial(_rank, link.url, rank) for rank in range(8)]
        times = await asyncio.to_thread(concurrently, ranks, 300)
    return max(times), down.carried


def _rank(url, rank):
    with BlockingRendezvous(url, run_id="slow link", node_id=str(rank), min_nodes=8) as rendezvous:
        membership, start = rendezvous.join(), now()
        gathered = membership.all_gather("large", bytes([rank]) * MIB)
        seconds = now() - start
        assert gathered == [bytes([each]) * MIB for each in range(8)]
        membership.barrier("nobody has lost its lease")
        return seconds
