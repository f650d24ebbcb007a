from collections import Counter

import pytest

from asyncrdzv._protocol.ranks import neighbours
from asyncrdzv._protocol.records import RosterEntry, Round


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
