"""The share of its steps that a job keeps while one fault follows another, in four ways to run."""

import contextlib
import itertools
import os
import random
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

import psutil

from asyncrdzv._local import custom_etcd
from tests.benchmarks import goodput_worker
from tests.benchmarks.figures import Findings, Table, Target, duration
from tests.benchmarks.pauses import TORCHFT, cannot_run
from tests.benchmarks.processes import Failure, concurrently, forked, now, sleep_until
from tests.benchmarks.replicas import Server
from tests.hosts.journal import Journal
from tests.hosts.network import Network

TORCHRUN, THEIRS = "torchrun, c10d", "torchft"
LAUNCHER, IN_PROCESS = "`asyncrdzv run`", "`asyncrdzv run --in-process`"
FAULTS = {"kill": "A kill", "preempt": "A preemption", "silence": "A silent host", "hang": "A hang"}
HOSTS, SEED = 3, 0
#: The seconds from one fault to the next, and from a fault until its replacement is started.
PERIOD, REPLACEMENT = 15, 3
_WARM_UP, _LIMIT = 14, 120

_OUR_CONF = "last_call=1,lease_ttl=2,unreachable_timeout=1,straggler_timeout=1"
_THEIR_CONF = "is_host=0,last_call_timeout=1,keep_alive_interval=1,keep_alive_max_attempt=2"


class Fault(NamedTuple):
    kind: str
    #: Counted from the first fault's period.
    at: float
    #: The victim, among the hosts from the oldest to the newest.
    seniority: int


class Curve(NamedTuple):
    """When each step was made, and the job's count of steps then. Both are 0 at the start."""

    points: list[tuple[float, int]]
    #: The same for the undisturbed job beside it.
    undisturbed: list[tuple[float, int]]

    def lost(self, start, end):
        """In seconds."""
        kept, usual = (_steps_at(each, end) - _steps_at(each, start) for each in self)
        return (end - start) * (1 - kept / usual)


def _steps_at(points, moment):
    return [count for at, count in points if at <= moment][-1]


def schedule(repeats):
    """Each kind of fault so many times, and at any point of a step or between checkpoints."""
    chance = random.Random(SEED)
    kinds = chance.sample([*FAULTS] * repeats, len(FAULTS) * repeats)
    return [
        Fault(kind, n * PERIOD + chance.random(), chance.randrange(HOSTS))
        for n, kind in enumerate(kinds)
    ]


def goodput(bench):
    if cannot_run(bench):
        return Findings([], [])
    faults = schedule(bench.repeats(2))
    end, curves = len(faults) * PERIOD, {}
    for name in [IN_PROCESS, LAUNCHER, *[THEIRS, TORCHRUN] * bench.baselines]:
        # In a process of its own, since it starts threads and this one must stay fit to fork.
        [(title, curve)] = concurrently([lambda name=name: _measure(name, faults)], end + 300)
        print(f"  {title}: {1 - curve.lost(0, end) / end:.1%}", file=sys.stderr, flush=True)
        curves[name] = title, curve

    rows, lost = [], {name: curve.lost(0, end) / end for name, (_, curve) in curves.items()}
    for name, (title, curve) in curves.items():
        losses = {kind: [] for kind in FAULTS}
        for n, fault in enumerate(faults):
            losses[fault.kind].append(curve.lost(n * PERIOD, (n + 1) * PERIOD))
        means = (f"{statistics.mean(each):.1f} s" for each in losses.values())
        step = duration(end / _steps_at(curve.undisturbed, end))
        rows.append([title, f"{1 - lost[name]:.0%}", step, *means])

    def loses(name, goal, most):
        met = None if most is None else lost[name] <= most
        return Target(f"Goodput, {name}", goal, f"loses {lost[name]:.1%}", met)

    targets = [
        loses(IN_PROCESS, "at most 10%", 0.1),
        loses(IN_PROCESS, "less than torchft", lost.get(THEIRS)),
        loses(LAUNCHER, "half of torchrun", lost[TORCHRUN] / 2 if TORCHRUN in lost else None),
    ]
    header = ["", "Goodput", "An undisturbed step", *FAULTS.values()]
    note = (
        f"{len(faults)} faults in {end} s. The last four columns are the mean time that a fault "
        "and its replacement cost."
    )
    drawing = "assets/goodput.svg", "The steps that each job has kept, against time"
    table = Table("Goodput", header, rows, note + "\n\n![{1}]({0})".format(*drawing))
    return Findings(targets, [table], drawings={drawing[0]: _draw(curves.values(), faults, end)})


def _measure(name, faults):
    title = name
    if name == THEIRS:
        sys.path.append(str(TORCHFT))
        title += f" {version('torchft')}"
    # Side by side, so that whatever slows this machine slows both.
    with _Job(name) as job, _Job(name) as undisturbed:
        job.wait_for_all()
        undisturbed.wait_for_all()
        sleep_until(start := now() + _WARM_UP)  # Standbys make their imports.
        for fault in faults:
            sleep_until(start + fault.at)
            job.strike(fault.kind, victim := job.hosts[fault.seniority])
            sleep_until(start + fault.at + REPLACEMENT)
            job.replace(fault.kind, victim)
        sleep_until(start + len(faults) * PERIOD)
        curve = Curve(job.progress(start), undisturbed.progress(start))
    if max(b - a for (a, _), (b, _) in itertools.pairwise(curve.undisturbed)) > 1:
        raise Failure("the undisturbed job stood still, so this machine is too busy")
    return title, curve


class _Job:
    """Hosts with a worker each, and one more with etcd, the lighthouse or c10d's store."""

    def __init__(self, contender):
        self._contender, self._processes, self.hosts = contender, {}, []

    def __enter__(self):
        with contextlib.ExitStack() as stack:
            enter = stack.enter_context
            self._folder = Path(enter(tempfile.TemporaryDirectory()))
            self._network = enter(Network())
            self.journal = Journal(self._folder / "journal")
            [server] = enter(forked(Server, [(self._network.etcd_host,)]))
            self._command = self._serve(server, stack)
            stack.callback(lambda: [self._kill(host) for host in list(self._processes)])
            for _ in range(HOSTS):
                self._add_host()
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_):
        self._stack.close()

    def wait_for_all(self):
        deadline = now() + _LIMIT
        while len({each.node for each in self.journal.read("step", size=HOSTS)}) < HOSTS:
            if now() > deadline:
                raise Failure(f"no world of {HOSTS} in {_LIMIT} s")
            time.sleep(0.5)

    def progress(self, start):
        steps = self.journal.read("step")
        if len({each.sum for each in steps[-2 * HOSTS :] if each.step == steps[-1].step}) > 1:
            raise Failure("the weights differ")
        first = [each.step for each in steps if each.time <= start][-1]
        return [(0, 0), *((s.time - start, s.step - first) for s in steps if s.time > start)]

    def strike(self, kind, host):
        if kind == "hang":
            (self._folder / f"hang-{host.hostname}").touch()
        elif kind == "preempt":
            self._processes[host].send_signal(signal.SIGTERM)
        else:
            if kind == "silence":
                self._network.unplug(host)
            self._kill(host)

    def replace(self, kind, host):
        """A launcher replaces a worker that hangs by itself."""
        if kind != "hang" or self._contender == THEIRS:
            self._kill(host)
            (self._folder / f"hang-{host.hostname}").unlink(missing_ok=True)
            self.hosts.remove(host)
            self._add_host()

    def _serve(self, server, stack):
        """Start what the hosts meet at. Returns the command that each of them runs."""
        central, script = self._network.etcd_host, goodput_worker.__file__
        flags = f"--nnodes=2:{HOSTS}", "--nproc-per-node=1", "--rdzv-id=job", "--max-restarts=100"
        if self._contender == THEIRS:
            lighthouse = f"http://{central.address}:{server.call('lighthouse')}"
            return script, "torchft", self._folder, lighthouse
        if self._contender == TORCHRUN:
            endpoint = f"--rdzv-endpoint={central.address}:{server.call('tcp_store')}"
            flags += "--rdzv-backend=c10d", endpoint, f"--rdzv-conf={_THEIR_CONF}"
            return "-m", "torch.distributed.run", *flags, script, "restarts", self._folder
        etcd = central.call(custom_etcd(host=central.address).start)
        stack.callback(etcd.stop)
        flags += f"--url={etcd.url}", f"--rdzv-conf={_OUR_CONF}"
        way = "restarts"
        if self._contender == IN_PROCESS:
            flags, way = (*flags, "--in-process", "--preload=asyncrdzv.torch"), "in_process"
        return "-m", "asyncrdzv._cli", "run", *flags, script, way, self._folder

    def _add_host(self):
        # torchft and c10d hand their host's name to their peers.
        host = self._network.host("host", named_by_address=True)
        env = os.environ | {"GLOO_SOCKET_IFNAME": "eth0", "PYTHONSAFEPATH": "1"}
        if self._contender == THEIRS:
            env["PYTHONPATH"] += os.pathsep + str(TORCHFT)
        if self._contender == TORCHRUN:  # With a shared store, c10d hangs when the world changes.
            env["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"
        with (self._folder / f"{host.hostname}.log").open("w") as log:
            command = host.command(sys.executable, *self._command)
            self._processes[host] = subprocess.Popen(command, env=env, stdout=log, stderr=log)
        self.hosts.append(host)

    def _kill(self, host):
        if process := self._processes.pop(host, None):
            with contextlib.suppress(psutil.NoSuchProcess):
                parent = psutil.Process(process.pid)
                for each in [parent, *parent.children(recursive=True)]:
                    with contextlib.suppress(psutil.NoSuchProcess):
                        each.kill()
            process.wait()


def _draw(curves, faults, end):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 4.5), layout="constrained")
    axes = figure.subplots()
    colors = "#1f6feb", "#7fb2ff", "#e8702a", "#8a4a22"
    for (title, curve), color in zip(curves, colors, strict=False):
        axes.plot(*zip(*curve.points, strict=True), label=title.replace("`", ""), color=color)
    most = max(_steps_at(curve.undisturbed, end) for _, curve in curves)
    axes.plot([0, end], [0, most], ":", color="#555555", label="undisturbed")
    axes.set(xlabel="Seconds", ylabel="Steps kept", xlim=(0, end))
    above = axes.secondary_xaxis("top")
    above.set_xticks([each.at for each in faults], [each.kind for each in faults], fontsize=8)
    axes.legend(frameon=False)
    axes.spines[["right"]].set_visible(False)
    return figure
