"""What many tests need: groups of nodes, node processes, and a look into etcd."""

import asyncio
import contextlib
import json
import logging
import re
import signal
import socket
import subprocess
import sys
import urllib.request
from pathlib import Path

from asyncrdzv import Job, Rendezvous
from asyncrdzv._etcd import Span, connect, ops, parse_url, revoke
from asyncrdzv._runtime import bridge, handle_of
from asyncrdzv._runtime.time import Deadline

#: Finds the warnings of `docs/recovery.md` in a program's output.
CHECKS = re.compile(
    "differs between|has diverged|no longer finite|same random|is a loader|may differ|"
    "not in the state"
)
ROOT = Path(__file__).parent.parent

#: A node leaves once it is dropped, so this holds a test's nodes until the test ends.
KEPT = []


def node(url, node_id, min_nodes=1, max_nodes=None, *, run_id="job", **options):
    """A node whose timers only matter where a test sets them."""
    options = {"last_call": 0, "lease_ttl": 60, "join_timeout": 120} | options
    options |= {
        "run_id": run_id,
        "node_id": node_id,
        "min_nodes": min_nodes,
        "max_nodes": max_nodes,
    }
    KEPT.append(Rendezvous(url, **options))
    return KEPT[-1]


async def join_all(nodes):
    return await asyncio.gather(*(each.join() for each in nodes))


async def form(url, names, min_nodes=None, **options):
    """Nodes and memberships of a full first round. Ranks follow the order of `names`."""
    options = {"last_call": 600} | options
    nodes = [node(url, name, min_nodes or len(names), len(names), **options) for name in names]
    return nodes, await join_all(nodes)


async def start(work):
    """A task that has begun."""
    task = asyncio.ensure_future(work)
    await asyncio.sleep(0)
    return task


async def reaches(membership, state):
    round = handle_of(membership)._round
    await bridge.call(round.changed.until(lambda: round.state == state))


async def status_when(url, holds, run_id="job"):
    async with contextlib.aclosing(Job(url, run_id).events()) as events:
        async for event in events:
            if holds(event.status):
                return event.status
    raise AssertionError("events() never ends")


def ids(nodes):
    return [each.node_id for each in nodes]


async def waiting(url, *names, run_id="job"):
    """Wait until these nodes are registered, without a rank."""
    return await status_when(url, lambda status: set(names) <= set(ids(status.spares)), run_id)


class Raw:
    """Direct access to the keys under a URL's prefix, named without `<prefix>/v1/`."""

    def __init__(self, url):
        parsed = parse_url(url)
        self.connection = connect(parsed.cluster)
        self.root = f"{parsed.prefix}/v1/".encode()

    async def _run(self, *parts):
        return await bridge.call(self.connection.read(*parts, deadline=Deadline(60)))

    async def list(self, under=""):
        reply = await self._run(ops.get(Span.under(self.root + under.encode())))
        return {key.removeprefix(self.root).decode(): kv for key, kv in reply.by_key().items()}

    async def put(self, key, value, lease=0):
        await self._run(ops.put(self.root + key.encode(), value, lease))

    async def delete(self, key):
        await self._run(ops.delete(self.root + key.encode()))

    async def lapse(self, key):
        """What etcd does when the lease of `key` runs out."""
        lease = (await self.list(key))[key].lease
        await bridge.call(revoke(self.connection, lease, Deadline(60)))

    async def call(self, service, method, request):
        def stub(link):
            return getattr(getattr(link, service), method)

        async def work():
            return await self.connection.unary(stub, request, Deadline(60))

        return await bridge.call(work())

    async def compact(self):
        from aetcd import rpc

        await self.put("tick", b"")
        await self.delete("tick")
        revision = (await self._run(ops.get(b"any"))).revision
        await self.call("kv", "Compact", rpc.CompactionRequest(revision=revision))


def _metrics_page(etcd):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(etcd.url.replace("etcd", "http", 1) + "/metrics", timeout=30) as page:
        return page.read().decode()


def leads(member):
    return "\netcd_server_is_leader 1\n" in _metrics_page(member)


def has_leader(member):
    return "\netcd_server_has_leader 1\n" in _metrics_page(member)


def watchers(etcd):
    return int(re.search(r"\netcd_debugging_mvcc_watcher_total (\d+)", _metrics_page(etcd))[1])


def metrics(etcd):
    """Counts of KV requests, watch events and keep-alives, by etcd's own /metrics."""
    text = _metrics_page(etcd)

    def total(pattern):
        return int(sum(map(float, re.findall(rf"^{pattern} (\S+)$", text, re.MULTILINE))))

    return {
        "requests": total(r'grpc_server_started_total\{.*grpc_service="etcdserverpb.KV".*\}'),
        "events": total("etcd_debugging_mvcc_events_total"),
        "renewals": total("etcd_debugging_lease_renewed_total"),
        "bytes": total("etcd_network_client_grpc_sent_bytes_total"),
    }


@contextlib.contextmanager
def counting(etcd):
    """Fills the dictionary with what the block added to the metrics."""
    before, added = metrics(etcd), {}
    yield added
    added.update({name: count - before[name] for name, count in metrics(etcd).items()})


class RemoteError(Exception):
    pass


class Process:
    """A node in a process of its own, which evaluates what it is sent: see puppet.py."""

    @classmethod
    async def start(cls, url, node_id, min_nodes=1, max_nodes=None, *, release=None, **options):
        options = {"run_id": "job", "last_call": 600, "lease_ttl": 60} | options
        options |= {"url": url, "node_id": node_id, "min_nodes": min_nodes, "max_nodes": max_nodes}
        self = cls()
        self.node_id = node_id
        root, env = (release.root, release.env) if release else (ROOT, None)
        self.process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-Werror", root / "tests/puppet.py", json.dumps(options)),
            env=env,
            stdin=asyncio.subprocess.PIPE,
            stdout=asyncio.subprocess.PIPE,
        )
        await self.process.stdout.readline()
        return self

    def send(self, expression):
        self.process.stdin.write(expression.encode() + b"\n")

    async def result(self):
        ok, value = json.loads(await self.process.stdout.readline())
        if not ok:
            raise RemoteError(value)
        return value

    async def run(self, expression):
        self.send(expression)
        return await self.result()

    async def join(self):
        """Returns [round, rank, world size]."""
        return await self.run("join()")

    def pause(self):
        self.process.send_signal(signal.SIGSTOP)

    def resume(self):
        self.process.send_signal(signal.SIGCONT)

    async def kill(self):
        if self.process.returncode is None:
            self.process.kill()
        self.process.stdin.close()
        await self.process.wait()


def python(*arguments, check=True, **options):
    result = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, **options)
    assert not (check and result.returncode), result.stdout + result.stderr
    return result


@contextlib.contextmanager
def nobody_listening():
    """An address that refuses connections, and that no other test can take meanwhile."""
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{reserved.getsockname()[1]}"


@contextlib.contextmanager
def logged(text):
    """Gives a future that is done once asyncrdzv has logged `text`."""
    loop = asyncio.get_running_loop()
    seen, logger = loop.create_future(), logging.getLogger("asyncrdzv")

    class Handler(logging.Handler):
        def emit(self, record):
            if text in (message := record.getMessage()):
                loop.call_soon_threadsafe(lambda: seen.done() or seen.set_result(message))

    handler, level = Handler(), logger.level
    handler.addFilter(logging.Filter(logger.name))
    logging.root.addHandler(handler)  # After that of `caplog`, which then has the record too.
    logger.setLevel(logging.INFO)
    try:
        yield seen
    finally:
        logging.root.removeHandler(handler)
        logger.setLevel(level)
