"""Who gets which rank, and who watches whose lifeline."""

import functools
import heapq
from collections import Counter
from collections.abc import Iterable, Mapping

from asyncrdzv._protocol.records import Member, Round, Seat


def assign(survivors: Mapping[int, Member], newcomers: Iterable[Member], size: int) -> list[Member]:
    """The next roster, of `size` nodes. `survivors` are by old rank."""
    staying = sorted(survivors)[:size]
    seated = {rank: survivors[rank] for rank in staying if rank < size}
    moving = [survivors[rank] for rank in staying if rank >= size]
    # Rank 0 is where programs look for the state, so it goes to a node that has some.
    if seated and 0 not in seated and not moving:
        moving.append(seated.pop(max(seated)))
    arriving = heapq.nsmallest(size - len(staying), newcomers, key=lambda m: (m.host, m.node_id))
    filling = iter(moving + arriving)
    return [seated[rank] if rank in seated else next(filling) for rank in range(size)]


def neighbours(round: Round, rank: int) -> set[Seat]:
    """Whom `rank` watches: the next two, and one that is far away, on another host if it can be."""
    seats = round.seats
    ranks = {(rank + 1) % len(seats), (rank + 2) % len(seats), _across_hosts(round)[rank]}
    return {seats[each] for each in ranks - {rank}}


@functools.lru_cache(maxsize=8)
def _across_hosts(round: Round) -> dict[int, int]:
    """With ranks grouped by host, a step as long as the largest group leaves any group.

    On one host any step will do, and a short one changes for few nodes when one is lost.
    """
    hosts = [seat.lifeline.rpartition(":")[0] for seat in round.seats]
    order = sorted(range(len(hosts)), key=hosts.__getitem__)
    sizes = Counter(hosts).values()
    step = max(sizes) if len(sizes) > 1 else min(max(3, len(hosts) // 2), 7)
    return {rank: order[(place + step) % len(order)] for place, rank in enumerate(order)}
