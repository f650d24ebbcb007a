"""Who gets which rank, and who watches whose lifeline."""

import functools
import heapq
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

from asyncrdzv._protocol.records import Member, RosterEntry, Round, Settings

T = TypeVar("T")

#: So many nodes try at once to become the coordinator, and so many watch one that has no rank.
FIRST_IN_LINE = 3
#: The entry of a node's `meta` with the launcher's `--node-rank`.
NODE_RANK = "asyncrdzv.node_rank"


def assign(survivors: Mapping[int, Member], newcomers: Iterable[Member], size: int) -> list[Member]:
    """The next roster, of `size` nodes. `survivors` are by old rank."""
    return place(survivors, newcomers, size, lambda member: (member.host, member.node_id))


def place(
    survivors: Mapping[int, T], newcomers: Iterable[T], size: int, turn: Callable[[T], Any]
) -> list[T]:
    """`assign` for nodes or for whole hosts. Newcomers are taken in the order of `turn`."""
    staying = sorted(survivors)[:size]
    ranked = {rank: survivors[rank] for rank in staying if rank < size}
    moving = [survivors[rank] for rank in staying if rank >= size]
    # Rank 0 is where programs look for the state, so it goes to a node that has some.
    if ranked and 0 not in ranked and not moving:
        moving.append(ranked.pop(max(ranked)))
    arriving = heapq.nsmallest(size - len(staying), newcomers, key=turn)
    filling = iter(moving + arriving)
    return [ranked[rank] if rank in ranked else next(filling) for rank in range(size)]


def by_node_rank(roster: list[Member], nodes_per_host: int) -> list[Member]:
    """Move each host to the place that its `NODE_RANK` names. The rest keep their order.

    Of two hosts that name the same place, the earlier one gets it.
    """
    hosts = [roster[at : at + nodes_per_host] for at in range(0, len(roster), nodes_per_host)]
    free = {str(place) for place in range(len(hosts))}
    placed, rest = {}, []
    for host in hosts:
        if (wanted := host[0].meta.get(NODE_RANK, "")) in free:
            free.remove(wanted)
            placed[int(wanted)] = host
        else:
            rest.append(host)
    filling = iter(rest)
    return [member for place in range(len(hosts)) for member in placed.get(place) or next(filling)]


def place_in_line(me: Member, round: Round | None, settings: Settings) -> int:
    """Its turn to become the coordinator: its rank, or else a random one behind the ranks."""
    by_chance = me.registration % settings.max_nodes
    return round.ranks.get(me.registration, len(round.roster) + by_chance) if round else by_chance


def whom_to_watch(
    me: Member, round: Round | None, coordinator: Member | None, settings: Settings
) -> set[RosterEntry]:
    """The ranks watch each other; the coordinator, who watches the rest, links the two."""
    coordinates = coordinator is not None and coordinator.registration == me.registration
    head = {coordinator.roster_entry} if coordinator and not coordinates else set()
    if round is None:
        return head if place_in_line(me, round, settings) < 2 * FIRST_IN_LINE else set()
    rank = round.ranks.get(me.registration)
    if rank is None:
        return set(round.roster[:FIRST_IN_LINE]) if coordinates else head
    if rank < FIRST_IN_LINE and coordinator and coordinator.registration not in round.ranks:
        return neighbours(round, rank) | head
    return neighbours(round, rank)


def neighbours(round: Round, rank: int) -> set[RosterEntry]:
    """Whom `rank` watches: the next two, and one that is far away, on another host if it can be."""
    entries = round.roster
    ranks = {(rank + 1) % len(entries), (rank + 2) % len(entries), _across_hosts(round)[rank]}
    return {entries[each] for each in ranks - {rank}}


@functools.lru_cache(maxsize=8)
def _across_hosts(round: Round) -> dict[int, int]:
    """With ranks grouped by host, a step as long as the largest group leaves any group.

    Half way round is as far as can be from the neighbours that may fail together with a node. On
    one host a short step is enough, and it changes for few nodes when one is lost.
    """
    hosts = [entry.lifeline.rpartition(":")[0] for entry in round.roster]
    sizes = Counter(hosts)
    place_of_host = {host: place for place, host in enumerate(sizes)}
    order = sorted(range(len(hosts)), key=lambda rank: place_of_host[hosts[rank]])
    far, largest = max(3, len(hosts) // 2), max(sizes.values())
    step = max(largest, min(far, len(hosts) - largest)) if len(sizes) > 1 else min(far, 7)
    return {rank: order[(place + step) % len(order)] for place, rank in enumerate(order)}
