"""From SIGKILL of a node to the survivors' next training step, however it was launched."""

import contextlib
import functools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
from torch.distributed import run as torchrun
from torch.distributed.elastic.rendezvous import registry

from tests.benchmarks import worker
from tests.benchmarks.contenders import TORCH, Plan
from tests.benchmarks.figures import Findings, Table, Target, Timing, duration, size
from tests.benchmarks.processes import SETTLE, Failure, check_world, forked, now
from tests.benchmarks.worker import MAX_NODES, MIN_NODES, note

OURS, ELASTIC = "torchrun, asyncrdzv", "`run_elastic`"
LAUNCHER, ONE_WORKER = "`asyncrdzv run`", "`asyncrdzv run`, only the worker is killed"
TIGHT_C10D = "torchrun, c10d, tight"

#: Each stage in the log, and the heading for the time that leads up to it.
STAGES = {
    "joining": "Agent notices, stops its worker",
    "joined": "Rendezvous",
    "started": "Worker starts",
    "imported": "Imports",
    "stepped": "Group, checkpoint, first step",
}
_ALL_OURS = OURS, ELASTIC, LAUNCHER, ONE_WORKER
_PROCESSES = "The launcher", "Each standby", "The store's server"
_LIMIT = 70
_WORKER = [sys.executable, "-P", worker.__file__]


class Launcher:
    """One node: a torchrun agent, our launcher, or the parent of a run_elastic script."""

    def __init__(self, plan, log, node):
        self._plan, self._log, self._node = plan, log, node
        silence = os.open(os.devnull, os.O_WRONLY)
        os.dup2(silence, 1)
        os.dup2(silence, 2)

    def run_elastic(self):
        subprocess.run([*_WORKER, self._log, self._node, self._plan.url, self._plan.run_id])

    def asyncrdzv_run(self):
        flags = f"--url={self._plan.url}", f"--rdzv-id={self._plan.run_id}", "--max-restarts=3"
        command = sys.executable, "-m", "asyncrdzv._cli", "run", f"--nnodes={MIN_NODES}:{MAX_NODES}"
        script = worker.__file__, self._log, self._node
        os.execve(sys.executable, [*command, *flags, *script], os.environ | {"PYTHONSAFEPATH": "1"})

    def torchrun(self, backend, conf):
        if backend != "asyncrdzv":  # With a shared store, torch's own hang when the world changes.
            os.environ["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"
        if backend == "c10d":
            conf = conf | {"is_host": self._node == "0"}
        registry.get_rendezvous_handler = functools.partial(
            self._noting_rounds, registry.get_rendezvous_handler
        )
        flags = {
            "rdzv-backend": backend,
            "rdzv-endpoint": self._plan.endpoint(backend),
            "rdzv-id": self._plan.run_id,
            "rdzv-conf": ",".join(f"{key}={value}" for key, value in conf.items()),
            "nnodes": f"{MIN_NODES}:{MAX_NODES}",
            "max-restarts": 3,
            "local-addr": "127.0.0.1",
            "log-dir": self._log.with_name(self._node),
        }
        command = ["--no-python", *_WORKER, str(self._log), self._node]
        torchrun.main([*(f"--{flag}={value}" for flag, value in flags.items()), *command])

    def _noting_rounds(self, create, parameters):
        handler = create(parameters)
        next_rendezvous = handler.next_rendezvous

        def noted():
            note(self._log, self._node, "joining")
            info = next_rendezvous()
            note(self._log, self._node, "joined")
            return info

        handler.next_rendezvous = noted
        return handler


def training(bench):
    contenders = {
        ELASTIC: (("run_elastic",), 3),
        LAUNCHER: (("asyncrdzv_run",), 3),
        ONE_WORKER: (("asyncrdzv_run",), 3),
        OURS: (("torchrun", "asyncrdzv", {}), 3),
    }
    if bench.baselines:
        for name, repeats in (("c10d, tight", 3), ("etcd-v2, tight", 2), ("c10d, defaults", 1)):
            contenders[f"torchrun, {name}"] = (("torchrun", *TORCH[name]), repeats)
    timings, details, rows = {}, {}, []
    for name, (launch, repeats) in contenders.items():
        runs = details[name] = []
        kills = _runs(bench.etcd.url, launch, runs, only_worker=name == ONE_WORKER)
        timings[name] = Timing.of(name, kills, bench.repeats(repeats))
        cells = [""] * (len(STAGES) + 1)
        if runs and name != ELASTIC:
            cells = [duration(Timing([run[stage] for run in runs]).median) for stage in STAGES]
            if name in (LAUNCHER, ONE_WORKER):  # It notes nothing, so its stages count as one.
                cells[:3] = "", "", f"{cells[2]} for these three"
            cells.append(max(run["restarts"] for run in runs))
        rows.append([name, timings[name], *cells])

    work = f"SIGKILL of 1 of {MAX_NODES} to the next step"
    torch = {name: timing for name, timing in timings.items() if name not in _ALL_OURS}
    restarts = max((run["restarts"] for run in details[OURS]), default=None)
    tight = {name: torch[name] for name in torch if name == TIGHT_C10D}
    targets = [
        Target.faster(f"{work}, torchrun", timings[OURS], torch, 1.5),
        Target(f"{work}, torchrun", "no restart used up", f"{restarts} used", restarts == 0),
        Target.faster(f"{work}, {ELASTIC}", timings[ELASTIC], tight, 20),
        Target.faster(f"{work}, {LAUNCHER}", timings[LAUNCHER], tight, 10),
    ]
    table = Table("Back to training", ["", work, *STAGES.values(), "Restarts used"], rows)
    panel = {name.replace(ELASTIC, f"asyncrdzv's {ELASTIC}"): t for name, t in timings.items()}
    memory = [
        [process, *(size(statistics.median(kind)) for kind in zip(*each, strict=True))]
        for process in _PROCESSES
        if (each := [run["memory"][process] for run in details[LAUNCHER]])
    ]
    cost = Table("The launcher's memory", ["", "Its own", "With shared libraries"], memory)
    return Findings(targets, [table, cost], {work: panel})


def _runs(url, launch, runs, only_worker=False):
    """Yields each run's seconds, and adds the seconds of its stages to `runs`."""
    while True:
        with _job(url, launch) as (log, launchers):
            steps = _first_steps(log, MAX_NODES, since=0)
            # Neither rank 0 nor the host of c10d's store.
            victim = max((each for each in steps if each["node"] != "0"), key=lambda e: e["rank"])
            memory = _wait_for_standbys(launchers) if launch == ("asyncrdzv_run",) else None
            doomed = _family(launchers[int(victim["node"])])
            doomed = [each for each in doomed if not only_worker or each.pid == victim["pid"]]
            time.sleep(SETTLE)
            start = now()
            _kill(doomed)
            steps = _first_steps(log, MAX_NODES - (not only_worker), since=start)
            notes = _read(log, start)
        run, last = {"restarts": max(each["restarts"] for each in steps)}, start
        run["memory"] = memory
        for stage in STAGES:
            reached = max((each["at"] for each in notes if each["stage"] == stage), default=last)
            run[stage], last = reached - last, reached
        runs.append(run)
        yield max(each["at"] for each in steps) - start


@contextlib.contextmanager
def _job(url, launch):
    plan = Plan(url, MIN_NODES, MAX_NODES)
    with tempfile.TemporaryDirectory() as folder:
        (log := Path(folder, "log")).touch()
        with forked(Launcher, [(plan, log, str(node)) for node in range(MAX_NODES)]) as launchers:
            try:
                for launcher in launchers:
                    launcher.send(*launch)
                yield log, launchers
            finally:
                _kill([process for launcher in launchers for process in _family(launcher)])


def _family(launcher):
    """A node's processes. Workers outlive a killed agent, so each has to be killed."""
    parent = psutil.Process(launcher.pid)
    return [parent, *parent.children(recursive=True)]


def _wait_for_standbys(launchers):
    """Until each has made its imports, as between a real job's faults. Returns a node's memory."""
    deadline = now() + _LIMIT
    while now() < deadline:
        family = [process for launcher in launchers for process in _family(launcher)]
        standbys = [process for process in family if process.name() == "standby"]
        before = [each.cpu_times() for each in standbys]
        time.sleep(1)
        if len(standbys) == len(launchers) and before == [each.cpu_times() for each in standbys]:
            store = next(each for each in family if "serve_store" in each.cmdline()[-1])
            used = (each.memory_full_info() for each in (family[0], standbys[0], store))
            return {name: (each.uss, each.rss) for name, each in zip(_PROCESSES, used, strict=True)}
    raise Failure(f"no standbys in {_LIMIT} s")


def _kill(processes):
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()


def _read(log, since):
    notes = map(json.loads, log.read_text().split("\n")[:-1])
    return [each for each in notes if each["at"] > since]


def _first_steps(log, size, since):
    """Wait until `size` nodes have each made a step in a world of that size."""
    deadline = now() + _LIMIT
    while now() < deadline:
        time.sleep(0.1)
        latest = {each["node"]: each for each in _read(log, since) if each["stage"] == "stepped"}
        if [each["world_size"] for each in latest.values()] == [size] * size:
            check_world([(each["rank"], size) for each in latest.values()], size)
            return list(latest.values())
    sizes = sorted(each["world_size"] for each in latest.values())
    raise Failure(f"no world of {size} in {_LIMIT} s" + f" (nodes saw {sizes})" * bool(sizes))
