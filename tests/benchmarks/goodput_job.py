"""A job on separate hosts under one of the systems that goodput.py compares, and its faults."""

import contextlib
import os
import signal
import tempfile
import time
from pathlib import Path

import psutil
import torch.distributed.run

from asyncrdzv._local import custom_etcd
from tests.benchmarks import goodput_worker
from tests.benchmarks.goodput_worker import BEST, HOSTS, Training
from tests.benchmarks.processes import Failure, Remote, forked, now
from tests.benchmarks.replicas import OnHost, Server
from tests.hosts.journal import Journal
from tests.hosts.network import Network

OURS, TORCHFT, TORCHRUN = "asyncrdzv", "torchft", "torchrun"
#: DDP with no protection, which all are compared with.
PLAIN = "plain DDP"

_TORCHRUNS_BEST = ",last_call_timeout=1,keep_alive_interval=1,keep_alive_max_attempt=2"
_LIMIT = 180


class _Host(OnHost):
    """The process that a host starts with. It is forked, so it has torch imported."""

    def __init__(self, host, setting, folder):
        super().__init__(host)
        os.dup2(os.open(folder / f"{host.hostname}.log", os.O_WRONLY | os.O_CREAT), 2)
        os.environ["GLOO_SOCKET_IFNAME"] = "eth0"
        self._setting, self._folder = setting, folder

    def train(self, way, *args):
        getattr(Training(self._setting, self._folder), way)(*args)

    def torchrun(self, endpoint):
        # With a shared store, c10d hangs when the world changes.
        os.environ |= {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1", "PYTHONSAFEPATH": "1"}
        flags = (
            f"--nnodes=2:{HOSTS} --nproc-per-node=1 --max-restarts=100 --rdzv-id=job "
            f"--rdzv-backend=c10d --rdzv-endpoint={endpoint} "
            f"--rdzv-conf=is_host=0{_TORCHRUNS_BEST if self._setting == BEST else ''}"
        )
        script = goodput_worker.__file__, self._setting, str(self._folder)
        torch.distributed.run.main([*flags.split(), *script])


class Job:
    """Hosts with a worker each, and one more with etcd, the lighthouse or c10d's store.

    With `in_turns`, it makes a step on all hosts only when it is told to.
    """

    def __init__(self, system, setting, *, in_turns=False):
        self._system, self._setting, self._in_turns = system, setting, in_turns
        self._processes = {}

    @property
    def hosts(self):
        """From the oldest to the newest."""
        return list(self._processes)

    def __enter__(self):
        with contextlib.ExitStack() as stack:
            enter = stack.enter_context
            self._folder = Path(enter(tempfile.TemporaryDirectory()))
            self._network = enter(Network())
            self._journal = Journal(self._folder / "journal")
            if self._in_turns:
                os.mkfifo(fifo := self._folder / "turns")
                self._turns = enter(fifo.open("r+b", buffering=0))
            self._work = self._serve(stack)
            stack.callback(lambda: [self._kill(host) for host in self.hosts])
            for _ in range(HOSTS):
                self._add_host()
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_):
        self._stack.close()

    def step(self):
        """Let it make one step. Returns the seconds until all hosts are ready for the next."""

        def all_ready(since):
            ready = self._until(lambda: self._journal.read("ready", since)[HOSTS - 1 :], deadline)
            if not ready:
                raise Failure(f"no step in {_LIMIT} s")
            return max(each.time for each in ready)

        deadline = now() + _LIMIT
        all_ready(0)
        start = now()
        self._turns.write(b"." * HOSTS)
        time.sleep(goodput_worker.SLEEP)
        return all_ready(start) - start

    def latest(self):
        return self._steps(0)[-1]

    def next_step(self, deadline):
        """Wait for one. Returns `None` if the deadline comes first."""
        since = now()
        return next(iter(self._until(lambda: self._steps(since), deadline)), None)

    def whole_for(self, count, deadline=None):
        """Wait for so many steps in a row on all hosts. With no deadline, it must happen."""
        since = now()

        def steps():
            last = self._steps(since)[-count:]
            return last if [each.size for each in last] == [HOSTS] * count else []

        found = self._until(steps, deadline or since + _LIMIT)
        if not (found or deadline):
            raise Failure(f"no world of {HOSTS} in {_LIMIT} s")
        return found

    def has_trained(self, host, since):
        return bool(self._journal.read("step", since=since, node=host.hostname))

    def wait_for_hang(self, host, deadline):
        """Wait until it has begun, and the peers have noted the step before."""
        self._until(lambda: not self._order(host).exists(), deadline)
        time.sleep(goodput_worker.SLEEP)

    def strike(self, kind, host):
        if kind == "hang":
            self._order(host).touch()
        elif kind == "preempt":
            os.kill(self._processes[host].pid, signal.SIGTERM)
        else:
            if kind == "silence":
                self._network.unplug(host)
            self._kill(host)

    def replace(self, host):
        self._kill(host)
        self._add_host()

    def _order(self, host):
        return self._folder / f"hang-{host.hostname}"

    def _steps(self, since):
        """The first note of each step that was made after that moment."""
        steps = []
        for each in self._journal.read("step"):
            if not steps or each.samples != steps[-1].samples:
                steps.append(each)
            elif each.sum != steps[-1].sum and each.time - steps[-1].time < goodput_worker.SLEEP:
                raise Failure("the weights differ")
        return [each for each in steps if each.time > since]

    def _until(self, find, deadline):
        while not (found := find()) and now() < deadline:
            time.sleep(0.05)
        return found

    def _serve(self, stack):
        """Start what the hosts meet at. Returns the method of `_Host` that each of them runs."""
        central = self._network.etcd_host
        if self._system == PLAIN:
            return "train", "plain"
        if self._system == OURS:
            etcd = central.call(custom_etcd(host=central.address).start)
            stack.callback(etcd.stop)
            return "train", "asyncrdzv", etcd.url
        [server] = stack.enter_context(forked(Server, [(central,)]))
        if self._system == TORCHRUN:
            return "torchrun", f"{central.address}:{server.call('tcp_store')}"
        port = server.call("lighthouse", self._setting == BEST)
        return "train", "torchft", f"http://{central.address}:{port}"

    def _add_host(self):
        # torchft and c10d hand their host's name to their peers.
        host = self._network.host("host", named_by_address=True)
        rank = [len(self._processes)] if self._system == PLAIN else []
        self._processes[host] = Remote(_Host, host, self._setting, self._folder)
        self._processes[host].send(*self._work, *rank)

    def _kill(self, host):
        if process := self._processes.pop(host, None):
            parent = psutil.Process(process.pid)
            for each in [parent, *parent.children(recursive=True)]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    each.kill()
            process.reap()
