"""Members of a real cluster die, freeze and come back."""

import asyncio
import itertools
from pathlib import Path

import pytest

from asyncrdzv import LocalEtcd, StaleRoundError
from asyncrdzv._etcd import connect, parse_url
from tests.support import form, join_all, leads, logged, python, reaches, start, status_when


@pytest.fixture
async def cluster():
    async with LocalEtcd(members=3) as etcd:
        yield etcd


def pinned_to(cluster, member):
    """The cluster's URL, with this process's connection about to try `member` first."""
    connection = connect(parse_url(cluster.url).cluster)
    order = sorted(connection.cluster.endpoints, key=lambda each: str(each) not in member.url)
    connection._endpoints = itertools.cycle(order)
    return cluster.url


async def undisturbed(members, seconds):
    assert await members[0].changed(seconds) is None
    await asyncio.gather(*(m.barrier("alive") for m in members))


@pytest.mark.slow
async def test_a_frozen_member_costs_no_lease_and_no_event(cluster):
    follower = next(each for each in cluster.members if not leads(each))
    (_, b), members = await form(pinned_to(cluster, follower), "ab", lease_ttl=6)
    with logged(f"cannot reach etcd at {follower.url.removeprefix('etcd://')}") as noticed:
        follower.pause()
        await undisturbed(members, 7)
        await noticed
    await b.leave()
    await reaches(members[0], "outdated")


@pytest.mark.slow
async def test_counts_stay_exact_while_the_leader_dies(cluster):
    leader = next(filter(leads, cluster.members))
    _, members = await form(pinned_to(cluster, leader), "ab")

    async def count(m):
        return [await m.store.add("n", 1) for _ in range(100)]

    counting = await start(asyncio.gather(*map(count, members * 2)))
    await members[0].store.wait(["n"])
    leader.kill()
    assert sorted(itertools.chain(*await counting)) == list(range(1, 401))
    await undisturbed(members, 0)


async def test_a_member_without_a_leader_does_not_keep_a_silent_watch(cluster):
    first, *others = cluster.members
    _, members = await form(pinned_to(cluster, first), "ab", lease_ttl=3600)
    with logged("no leader") as noticed:
        for each in others:
            each.kill()
        await noticed
    for each in others:
        await asyncio.to_thread(each.restart)
    await undisturbed(members, 0)


@pytest.mark.slow
async def test_a_full_restart_changes_no_round(cluster):
    _, members = await form(cluster.url, "ab", lease_ttl=5)
    for each in cluster.members:
        each.kill()
    adding = await start(members[0].store.add("n", 1))
    assert await members[0].changed(6) is None
    await asyncio.gather(*(asyncio.to_thread(each.restart) for each in cluster.members))
    assert await adding == 1
    await undisturbed(members, 6)


async def test_when_a_stalled_etcd_drops_every_lease_the_nodes_regroup(etcd, proxy_to):
    proxy = await proxy_to(etcd.url)
    nodes, old = await form(proxy.url, "abc", lease_ttl=3)
    etcd.members[0].pause()
    proxy.refusing = True  # Or a renewal that waited in a socket might beat the expiry.
    proxy.cut()
    assert await old[0].changed(4) is None
    etcd.members[0].resume()
    await status_when(etcd.url, lambda status: status.state == "abandoned")
    proxy.refusing = False
    for each in old:
        await reaches(each, "over")
    with pytest.raises(StaleRoundError):
        await old[0].store.get("k")
    assert [(m.round, m.rank) for m in await join_all(nodes)] == [(2, 0), (2, 1), (2, 2)]


@pytest.mark.slow
def test_gloo_trains_on_while_etcd_is_down_for_three_leases():
    lines = python(Path(__file__).with_name("outage.py")).stdout.splitlines()
    assert sorted(line for line in lines if line.startswith("rank")) == [
        f"rank {rank}: trained through the outage: round 1, current" for rank in (0, 1)
    ]
