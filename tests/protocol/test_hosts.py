"""Seeded chaos against the planner with `nodes_per_host`. Checks guarantees 1, 3 and 5."""

import itertools
import random
from collections import Counter

import attrs

from asyncrdzv._protocol.planner import Announce, Commit, Planner
from asyncrdzv._protocol.records import Changes, Member, Settings


def whole_hosts(members, size):
    """By brute force: those with some nodes that fit their places."""
    return {
        host
        for host in {member.host for member in members}
        for group in itertools.permutations([m for m in members if m.host == host], size)
        if all(member.local_rank in (None, place) for place, member in enumerate(group))
    }


def check(planner, round, seen):
    settings, size = planner.settings, planner.settings.nodes_per_host
    roster = [planner.members[entry.registration] for entry in round.roster]
    groups = [roster[first : first + size] for first in range(0, len(roster), size)]
    assert settings.min_nodes <= len(set(roster)) == len(roster) <= settings.max_nodes
    assert len(roster) % size == len(roster) % settings.node_unit == 0
    assert len({member.host for member in roster}) == len(groups)
    assert all(whole_hosts(group, size) for group in groups)
    assert all(m.local_rank in (None, rank % size) for rank, m in enumerate(roster))
    held = {timer.host for timer in planner.timers() if getattr(timer, "holds", False)}
    free = whole_hosts([m for m in planner.members.values() if m.host not in held], size)
    assert len(roster) >= settings.usable(len(free) * size)
    assert roster[0].gave_up == max(group[0].gave_up for group in groups)
    old = planner.round.ranks
    moved = {
        member.host
        for rank, member in enumerate(roster)
        if old.get(member.registration, rank) // size not in (rank // size, *range(len(groups), 9))
    }
    assert len(moved) <= 2
    assert not moved or all(old.get(group[0].registration) != 0 for group in groups)
    seen.update(rounds=1, moves=len(moved), holds=len(held), left_out=len(planner.hosts.stranded()))


def test_only_whole_hosts_take_part_and_they_keep_their_ranks():
    seen = Counter()
    for seed in range(60):
        rng, serial = random.Random(seed), itertools.count(1)
        size, unit = rng.randint(1, 3), rng.choice([1, 1, 2])
        planner = Planner(Settings(size * unit, size * unit * rng.randint(1, 3), unit, size))
        for _ in range(150):
            kind = rng.choices(["join", "rejoin", "die", "expire"], [4, 3, 3, 1])[0]
            if kind == "join" and len(planner.members) < 5 * size:
                place, number = rng.choice([None, *range(size), *range(size)]), next(serial)
                planner.put(Member(f"n{number}", number, rng.choice("wxyz"), local_rank=place))
            elif kind == "rejoin":
                for member in list(planner.running.values()):
                    planner.put(attrs.evolve(member, gave_up=planner.token))
            elif kind == "die" and planner.members:
                planner.gone(rng.choice(list(planner.members.values())), "died")
            elif timers := planner.timers():
                planner.expire(*rng.choice(list(timers.items())))
            while action := planner.decide():
                if isinstance(action, Commit):
                    check(planner, action.round, seen)
                    planner.adopt(action.round, Changes(next(serial)))
                else:
                    assert isinstance(action, Announce)
                    planner.announced(action.changes)
    assert min(seen.values()) > 10, seen
