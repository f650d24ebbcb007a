"""The workers' ranks and the exit barrier, by the keys that torchrun's agents use for them.

So launchers and torchrun agents can share a job, and hosts may differ in their number of workers.
"""

import json
import os
from collections import Counter
from typing import NamedTuple

from asyncrdzv._agent.ending import EXIT_BARRIER, EXIT_BARRIER_KEY
from asyncrdzv._rendezvous import Membership

_OFFERED, _ASSIGNED = "torchelastic/role_info/", "torchelastic/assigned_ranks/"
_EXIT_BARRIER_SECONDS = 300


class Ranks(NamedTuple):
    """Those of a host's first worker: among all workers, and among those of its role."""

    rank: int
    world_size: int
    role_rank: int
    role_world_size: int


async def assign_ranks(membership: Membership, role: str, workers: int) -> Ranks:
    store, me, hosts = membership.store, membership.rank, range(membership.world_size)
    if os.environ.get("TORCH_ELASTIC_WORKER_IDENTICAL") == "1":
        return Ranks(*(me * workers, len(hosts) * workers) * 2)
    offer = {"role": role, "rank": me, "local_world_size": workers}
    await store.set(f"{_OFFERED}{me}", json.dumps(offer))
    if me == 0:
        offers = map(json.loads, await store.multi_get([f"{_OFFERED}{host}" for host in hosts]))
        counts: Counter[str] = Counter()
        firsts = []
        for each in offers:
            firsts.append((counts.total(), counts[each["role"]], each["role"]))
            counts[each["role"]] += each["local_world_size"]
        assigned = [Ranks(rank, counts.total(), own, counts[role]) for rank, own, role in firsts]
        await store.multi_set([f"{_ASSIGNED}{host}" for host in hosts], map(json.dumps, assigned))
    return Ranks(*json.loads(await store.get(f"{_ASSIGNED}{me}")))


async def pass_exit_barrier(membership: Membership) -> None:
    store = membership.store
    if await store.add(f"{EXIT_BARRIER}/num_members", 1) == membership.world_size:
        await store.set(EXIT_BARRIER_KEY, b"")
    await store.wait([EXIT_BARRIER_KEY], _EXIT_BARRIER_SECONDS)
