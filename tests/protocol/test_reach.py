"""Who goes on, given who can connect to whom."""

import itertools
import random

import pytest

from asyncrdzv._protocol.reach import PeerInfo, hosts_of, judge


def verdict(ranks, cuts="", *, newcomers="", addresses=None, closed=()):
    """`ranks` has a letter for each rank's host. A cut "ab" stops a's calls to b.

    Nobody reaches the addresses in `closed`.
    """
    names = list(dict.fromkeys(ranks))
    addresses = {name: (f"192.0.2.{ord(name)}",) for name in names} | (addresses or {})
    hosts = hosts_of(
        [PeerInfo(addresses[name], 1, "", int(name not in newcomers)) for name in ranks]
    )

    def reached(one, other):
        bits = (1 << bit for bit, each in enumerate(addresses[other]) if each not in closed)
        return 0 if one == other or one + other in cuts.split() else sum(bits)

    found = judge(hosts, [bytes(reached(one, other) for other in names) for one in names])
    return (
        {names[host]: address for host, address in found.kept.items()},
        {
            names[host]: "".join(names[each] for each in them)
            for host, them in found.cut_off.items()
        },
    )


def apart(one, other):
    return " ".join(f"{a}{b} {b}{a}" for a in one for b in other)


@pytest.mark.parametrize(
    ("ranks", "cuts", "newcomers", "cut_off"),
    [
        ("abc", "", "", {}),
        ("abc", apart("a", "bc"), "", {"a": "bc"}),
        ("abc", "ac bc", "", {"c": "ab"}),
        ("abc", "bc", "", {"c": "b"}),
        ("abc", "ab", "a", {"a": "b"}),
        ("ab", "ba", "", {"b": "a"}),
        ("abbb", "ab", "", {"a": "b"}),
        ("abcd", apart("d", "abc"), "abc", {"a": "d", "b": "d", "c": "d"}),
        ("abc", apart("a", "bc"), "c", {"a": "bc"}),
    ],
    ids=[
        "all well",
        "rank 0 is cut off",
        "a firewall lets calls out only",
        "one link",
        "one link to a newcomer",
        "a tie goes to the lower rank",
        "ranks count, not hosts",
        "newcomers do not outvote a member",
        "but they break a tie",
    ],
)
def test_who_must_go(ranks, cuts, newcomers, cut_off):
    assert verdict(ranks, cuts, newcomers=newcomers)[1] == cut_off


def test_each_host_takes_its_best_address_that_the_others_reach():
    addresses = {"a": ("10.0.0.1", "10.1.0.1"), "b": ("10.0.0.2", "10.1.0.2")}
    assert verdict("ab", addresses=addresses)[0] == {"a": "10.0.0.1", "b": "10.0.0.2"}
    kept, _ = verdict("ab", addresses=addresses, closed={"10.0.0.1", "10.0.0.2"})
    assert kept == {"a": "10.1.0.1", "b": "10.1.0.2"}


def test_all_hosts_take_the_same_family():
    addresses = {"a": ("10.0.0.1", "fd00::1"), "b": ("fd00::2",)}
    assert verdict("ab", addresses=addresses) == ({"a": "fd00::1", "b": "fd00::2"}, {})


def test_any_cuts_leave_a_part_that_is_whole_has_a_member_and_cannot_grow():
    for seed in range(300):
        rng, names = random.Random(seed), "abcdefg"
        cuts = [a + b for a, b in itertools.permutations(names, 2) if rng.random() < seed / 600]
        newcomers = "".join(rng.sample(names, rng.randrange(len(names))))
        kept, cut_off = verdict(names, " ".join(cuts), newcomers=newcomers)
        assert not any(a in kept and b in kept for a, b in cuts)
        assert set(kept) - set(newcomers)
        assert sorted([*kept, *cut_off]) == list(names)
        assert all(cut_off.values())
