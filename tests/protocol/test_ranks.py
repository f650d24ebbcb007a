from collections import Counter

import pytest

from asyncrdzv._protocol.ranks import NODE_RANK, by_node_rank, neighbours
from asyncrdzv._protocol.records import Member, RosterEntry, Round


@pytest.mark.parametrize("hosts", ["a", "aa", "ab", "aaaaaa", "aaaabbbb", "abababab", "aaabbbccd"])
def test_each_node_is_watched_by_two_or_three_and_from_another_host(hosts):
    seats = tuple(RosterEntry(f"n{rank}", rank, f"{host}:1") for rank, host in enumerate(hosts))
    round = Round(1, seats)
    pairs = [(rank, seat.registration) for rank in round.ranks for seat in neighbours(round, rank)]
    watchers = Counter(watched for _, watched in pairs)
    for rank in round.ranks:
        assert min(2, len(hosts) - 1) <= watchers[rank] <= 3
        assert (rank, rank) not in pairs
        if len(set(hosts)) > 1:
            assert any(hosts[one] != hosts[rank] for one, other in pairs if other == rank)


@pytest.mark.parametrize("size", [6, 7, 16, 100])
def test_with_one_node_on_each_host_half_of_them_can_die_in_a_row_and_be_seen(size):
    round = Round(
        1, tuple(RosterEntry("", rank, f"10.0.0.{rank * 7 % 101}:1") for rank in range(size))
    )
    for first in range(size):
        dead = {(first + each) % size for each in range(size // 2)}
        living = set(range(size)) - dead
        assert dead <= {each.registration for rank in living for each in neighbours(round, rank)}


@pytest.mark.parametrize("per_host", [1, 2])
@pytest.mark.parametrize(
    ("node_ranks", "order"),
    [("201", "bca"), ("--0", "cab"), ("000", "abc"), ("911", "abc"), ("22-", "bca")],
)
def test_hosts_get_the_places_that_their_node_ranks_name(node_ranks, order, per_host):
    roster = [
        Member(f"{host}{n}", 0, host, {} if rank == "-" else {NODE_RANK: rank})
        for host, rank in zip("abc", node_ranks, strict=True)
        for n in range(per_host)
    ]

    placed = [member.node_id for member in by_node_rank(roster, per_host)]

    assert placed == [f"{host}{n}" for host in order for n in range(per_host)]
