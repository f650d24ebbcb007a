"""What commits add to whole steps with 300 MB of weights, on hosts with links of 1 Gbit/s."""

import asyncio
import itertools
import statistics
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

from asyncrdzv import BlockingRendezvous, Job
from asyncrdzv.torch import ElasticState, run_elastic
from tests.benchmarks.figures import Findings, Table, Target, duration
from tests.benchmarks.processes import concurrently, now
from tests.hosts.site import Site
from tests.torch.nodes import die

_STEP_SECONDS = 0.4
#: Steps without commits; with them, but not timed; and with them.
_PLAIN, _WARM_UP, _TIMED = 12, 4, 30
_MOST_REPEATED = 8
_SHAPING = "qdisc add dev eth0 root tbf rate 1gbit burst 256kb latency 50ms"


def _model():
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Linear(1000, 1000, bias=False) for _ in range(75)))


def _node(pipe, url, case, is_victim, steps):
    """The mean steps without and with commits, and the history's count of repeated steps."""
    means, model = [], _model()

    def step(weights):
        time.sleep(_STEP_SECONDS)
        with torch.no_grad():
            for weight in weights:
                weight[0].add_(1)
        dist.all_reduce(torch.zeros(1))

    def timed(count, weights, commit):
        ends = [now()]
        for _ in range(count):
            step(weights)
            commit()
            ends.append(now())
        return statistics.mean(after - before for before, after in itertools.pairwise(ends))

    def train(membership, state):
        if membership.round > 1:
            dist.barrier()
            return
        weights = [model[0].weight]
        if case == "sharded":
            fully_shard(model, mesh=dist.init_device_mesh("cpu", (3,)))
            state.attach(model=model)
            weights = [each.detach().to_local() for each in model.parameters()]
        step(weights)
        means.append(timed(_PLAIN, weights, lambda: None))
        timed(_WARM_UP, weights, state.commit)
        store, lags = state._handle.round._context.store, []
        means.append(
            timed(
                steps, weights, lambda: (state.commit(), lags.append(state.commits - store.commits))
            )
        )
        # The worst moment for a crash is the last before a commit would be kept.
        pipe.send(max(lags) + 1)
        for _ in range(20):
            if state.commits - store.commits >= max(lags):
                break
            timed(1, weights, state.commit)
        die() if is_victim else dist.barrier()
        while True:
            timed(1, weights, state.commit)

    if case == "frozen":
        model.requires_grad_(False)[0].requires_grad_()
    state = ElasticState(**{"model": model} if case == "frozen" else {})
    rendezvous = BlockingRendezvous(url, run_id=case, min_nodes=2, max_nodes=3, last_call=60)
    run_elastic(rendezvous, train, state, linger=0)
    return *means, asyncio.run(Job(url, case).history()).rounds[0].commits_lost + 1


def _measure(case, steps):
    with Site() as site:
        hosts = site.hosts("abc")
        for host in hosts:
            host.run("tc", *_SHAPING.split())
        nodes = [site.start(h, _node, site.url, case, h is hosts[-1], steps) for h in hosts]
        worst = max(node.recv() for node in nodes)
        return *map(max, *(node.recv() for node in nodes[:-1])), worst


def links(bench):
    rows, targets = [], []
    for case, title, goal in ("frozen", "Nearly all is frozen", 0.02), ("sharded", "Sharded", 0.1):
        steps = _TIMED // (3 if bench.quick else 1)
        # In a process of its own, since this one must stay fit to fork.
        ((plain, whole, repeated, worst),) = concurrently(
            [lambda c=case, n=steps: _measure(c, n)], 100
        )
        added = whole / plain - 1
        rows.append([title, duration(plain), duration(whole), f"{added:.1%}", repeated])
        targets += [
            Target(f"{title}: what commits add", f"{goal:.0%}", f"{added:.1%}", added <= goal),
            Target(
                f"{title}: steps that a crash repeats",
                str(_MOST_REPEATED),
                f"{repeated} after a kill, and at most {worst}",
                max(repeated, worst) <= _MOST_REPEATED,
            ),
        ]
    header = [
        "300 MB of weights, 3 hosts, 1 Gbit/s",
        "Step without commits",
        "With them",
        "Added",
        "Steps repeated after a kill",
    ]
    return Findings(targets, [Table("Commits on separate hosts", header, rows)])
