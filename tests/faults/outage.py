"""Two ranks train with gloo, while their etcd is down for three lease TTLs and comes back."""

import multiprocessing
import time

import torch
import torch._dynamo  # Or DDP imports it in the round, which can cost so short a lease.
import torch.distributed as dist

from asyncrdzv import BlockingRendezvous, LocalEtcd
from asyncrdzv.torch import process_group

TTL = 3


def train(pipe, phases, reports):
    with BlockingRendezvous(pipe.get(), run_id="job", min_nodes=2, lease_ttl=TTL) as rendezvous:
        membership = rendezvous.join()
        with process_group(membership, "gloo"):
            model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
            optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
            for seconds in (0, 3 * TTL, TTL + 1):  # Before, during and after the outage.
                end, go_on = time.monotonic() + seconds, torch.ones(1)
                while go_on:
                    optimizer.zero_grad()
                    model(torch.ones(4)).square().sum().backward()
                    optimizer.step()
                    assert membership.changed(0.05) is None
                    go_on[0] = time.monotonic() < end
                    dist.all_reduce(go_on, dist.ReduceOp.MIN)
                phases.wait()
                phases.wait()
        membership.barrier("etcd is back")
        state = membership.state
        membership.barrier("all have looked")
        reports.put(
            f"rank {membership.rank}: trained through the outage: round {membership.round}, {state}"
        )


if __name__ == "__main__":
    context = multiprocessing.get_context("fork")
    urls, phases, reports = shared = (
        context.Queue(),
        context.Barrier(3, timeout=120),
        context.Queue(),
    )
    ranks = [context.Process(target=train, args=shared, daemon=True) for _ in range(2)]
    for rank in ranks:
        rank.start()
    with LocalEtcd() as etcd:
        for _ in ranks:
            urls.put(etcd.url)
        for between in (etcd.members[0].kill, etcd.members[0].restart, lambda: None):
            phases.wait()
            between()
            phases.wait()
        for _ in ranks:  # Only this process prints, since two could mix their lines.
            print(reports.get(timeout=120))
        for rank in ranks:
            rank.join()
