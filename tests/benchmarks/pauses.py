"""How long training pauses for a fault on separate hosts, beside torchft."""

import contextlib
import itertools
import os
import signal
import statistics
import sys
import tempfile
import time
from importlib.metadata import version
from pathlib import Path

from asyncrdzv._local import custom_etcd
from tests.benchmarks.figures import Findings, Table, Target, Timing
from tests.benchmarks.processes import Failure, check_world, concurrently, forked, now, sleep_until
from tests.benchmarks.replicas import Replica, Server
from tests.hosts.journal import Journal
from tests.hosts.namespace import obstacle
from tests.hosts.network import Network

#: torchft's dependencies conflict with ours, so `make bench` installs it in a folder of its own.
TORCHFT = Path(os.environ.get("TORCHFT_DIR", Path(sys.prefix, "torchft")))

OURS, WATCHFUL, THEIRS = "asyncrdzv", "asyncrdzv, watchful", "torchft"
_SETTINGS = {OURS: {}, WATCHFUL: {"unreachable_timeout": 1, "hang_timeout": 2}}
KILL, SILENT, HANG = "A process is killed", "A host goes silent", "A rank hangs"
SILENT_FIRST, SILENT_COORDINATOR = "The same, rank 0", "The same, the coordinator"
#: Each line's fault, the victim's role, and the contenders.
_LINES = {
    KILL: ("kill", "ordinary", [OURS, THEIRS]),
    SILENT: ("unplug", "ordinary", [OURS, WATCHFUL, THEIRS]),
    SILENT_FIRST: ("unplug", "rank 0", [WATCHFUL, THEIRS]),
    SILENT_COORDINATOR: ("unplug", "coordinator", [WATCHFUL]),
    HANG: ("hang", "ordinary", [OURS, WATCHFUL, THEIRS]),
    "A node arrives": ("arrive", None, [OURS, THEIRS]),
}
_USUAL = "For scale: a whole undisturbed step"
_STEPS_BEFORE, _STEPS_AFTER, _LIMIT = 6, 4, 30


def cannot_run(bench):
    """Whether a row with separate hosts and torchft must be skipped. It says why."""
    reason = obstacle()
    if not reason and bench.baselines and not (TORCHFT / "torchft").is_dir():
        reason = f"no torchft in {TORCHFT}; `make bench` installs it"
    if reason:
        print(f"  skipped: {reason}", file=sys.stderr)
    return bool(reason)


def pauses(bench):
    if cannot_run(bench):
        return Findings([], [])
    # In a process of its own, since what it imports would change the other rows.
    [(columns, theirs)] = concurrently([lambda: _measure(bench)], limit=3600)

    def within(line, contender, times, their_line):
        other = columns[THEIRS].get(their_line, Timing())
        return Target.within(line, columns[contender][line], other, times, "torchft")

    targets = [
        within(KILL, OURS, 0.333, KILL),
        within(SILENT, WATCHFUL, 0.7, SILENT),
        within(SILENT_FIRST, WATCHFUL, 0.7, SILENT_FIRST),
        within(SILENT_COORDINATOR, WATCHFUL, 0.7, SILENT),
        within(HANG, WATCHFUL, 1, HANG),
    ]
    rows = [
        [line, *(cells.get(line, "") for cells in columns.values())] for line in [*_LINES, _USUAL]
    ]
    header = ["The longest step is longer by", OURS, WATCHFUL, theirs]
    note = "Watchful means `unreachable_timeout=1` and `hang_timeout=2`."
    return Findings(targets, [Table("Pauses in training, on separate hosts", header, rows, note)])


def _measure(bench):
    """The timings by contender and line, and torchft's name and version."""
    import torch._dynamo  # noqa: F401  Or each replica's optimizer would import it.

    theirs = THEIRS
    if bench.baselines:
        sys.path.append(str(TORCHFT))
        import torchft  # noqa: F401

        theirs += f" {version('torchft')}"
    columns = {name: {} for name in (OURS, WATCHFUL, THEIRS)}
    for line, (fault, role, contenders) in _LINES.items():
        for name in contenders:
            if name != THEIRS or bench.baselines:
                runs = _runs(name, fault, role, columns[name].setdefault(_USUAL, Timing()).samples)
                columns[name][line] = Timing.of(f"{line}: {name}", runs, bench.repeats(3))
    return columns, theirs


def _runs(contender, fault, role, usual_steps):
    """Yields pauses. The faults strike in the middle of a step, early in it, and late."""
    for phase in itertools.cycle([3 / 6, 1 / 6, 5 / 6]):
        with _Job(contender) as job:
            names = "ac" if fault == "arrive" else "abc"
            job.start(names)
            times = [each.time for each in job.steps(names, _STEPS_BEFORE)["a"]]
            usual = statistics.median(_gaps(times[1:]))
            victim = "b" if fault == "arrive" else job.node_that_is(role)
            latest = job.steps(names, 1, since=now())["a"][0].time
            sleep_until(latest + phase * usual)
            getattr(job, fault)(victim)
            struck, survivors = now(), names.replace(victim, "")
            job.steps("abc" if fault == "arrive" else survivors, _STEPS_AFTER, since=struck)
            longest = max(job.longest_step(name, struck) for name in survivors)
        usual_steps.append(usual)
        yield max(longest - usual, 0)


def _gaps(times):
    return [later - earlier for earlier, later in itertools.pairwise(times)]


class _Job:
    """Three hosts with a replica each, and a fourth with etcd or torchft's lighthouse."""

    def __init__(self, contender):
        self._contender = contender

    def __enter__(self):
        with contextlib.ExitStack() as stack:
            enter = stack.enter_context
            self._network = network = enter(Network())
            self._journal = Journal(Path(enter(tempfile.TemporaryDirectory()), "journal"))
            # torchft hands its host's name to its peers.
            theirs = self._contender == THEIRS
            self._hosts = {name: network.host(name, named_by_address=theirs) for name in "abc"}
            replicas = enter(forked(Replica, [(h, self._journal) for h in self._hosts.values()]))
            self._replicas = dict(zip(self._hosts, replicas, strict=True))
            [self._server] = enter(forked(Server, [(network.etcd_host,)]))
            if theirs:
                port = self._server.call("lighthouse")
                self._order = "torchft", f"http://{network.etcd_host.address}:{port}"
            else:
                etcd = network.etcd_host.call(custom_etcd(host=network.etcd_host.address).start)
                stack.callback(etcd.stop)
                self._url = etcd.url
                self._order = "asyncrdzv", etcd.url, _SETTINGS[self._contender]
            for replica in replicas:
                replica.call("ready")
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_):
        self._stack.close()

    def start(self, names):
        """The last goes first, so that the coordinator is not rank 0 too."""
        self.arrive(names[-1])
        if self._contender != THEIRS:
            self._until(lambda: self._server.call("status", self._url).coordinator, "a coordinator")
        for name in names[:-1]:
            self.arrive(name)

    def arrive(self, name):
        self._replicas[name].send(*self._order)

    def kill(self, name):
        self._replicas[name].kill()

    def unplug(self, name):
        self._network.unplug(self._hosts[name])

    def hang(self, name):
        os.kill(self._replicas[name].pid, signal.SIGUSR1)

    def node_that_is(self, role):
        first = self._journal.read("step", rank=0, world=3)[-1].node
        ours = self._contender != THEIRS
        coordinator = self._server.call("status", self._url).coordinator if ours else None
        if first == coordinator:
            raise Failure("rank 0 is the coordinator")
        ordinary = min(set(self._hosts) - {first, coordinator})
        return {"rank 0": first, "coordinator": coordinator, "ordinary": ordinary}[role]

    def steps(self, names, count, since=0):
        """Wait until just these have made `count` steps together, and hold the same weights."""

        def made():
            entries = self._journal.read("step", since=since, world=len(names))
            steps = {name: [each for each in entries if each.node == name] for name in names}
            shared = set.intersection(*({each.step for each in own} for own in steps.values()))
            if len(shared) < count:
                return None
            last = [each for each in entries if each.step == max(shared) and each.node in names]
            if len({each.sum for each in last}) > 1:
                raise Failure("the weights differ")
            check_world([(each.rank, each.world) for each in last], len(names))
            return steps

        return self._until(made, f"a world of {len(names)}")

    def longest_step(self, name, struck):
        """Of those that ended after that moment."""
        times = [each.time for each in self._journal.read("step", node=name)]
        return max(_gaps(times[sum(each <= struck for each in times) - 1 :]))

    def _until(self, holds, what):
        deadline = now() + _LIMIT
        while not (result := holds()):
            if now() > deadline:
                raise Failure(f"not {what} in {_LIMIT} s")
            time.sleep(0.02)
        return result
