"""Seeded chaos against the real view and planner, on a model of etcd. Checks guarantees 1 to 6.

Coordinators lag behind the log by any amount, and there may be two. The model refuses a write
only if the round or the change has moved on, so it does not even rely on the election.
"""

import itertools
import random
from collections import Counter, namedtuple

import attrs
import pytest

from asyncrdzv._protocol.keys import JobKeys
from asyncrdzv._protocol.planner import Announce, Commit, LeaveOut
from asyncrdzv._protocol.records import Changes, Departure, Member, Settings, encode
from asyncrdzv._protocol.view import MemberView

KEYS = JobKeys("/p", "job")
Entry = namedtuple("Entry", "key value lease create_revision mod_revision")


class Coordinator:
    def __init__(self, world):
        self.world = world
        self.list()

    def list(self):
        self.view = MemberView(KEYS, dict(sorted(self.world.keys.items())), pytest.fail)
        self.seen = len(self.world.log)
        self.fence = self.world.fence()

    def catch_up(self, revisions):
        for updates in self.world.log[self.seen : self.seen + revisions]:
            self.seen += 1
            for key, entry in updates:
                self.view.put(entry) if entry else self.view.delete(key)

    def expire(self, rng):
        if timers := self.view.planner.timers():
            self.view.planner.expire(*rng.choice(sorted(timers.items(), key=str)))

    def act(self):
        world, action = self.world, self.view.planner.decide()
        if action is None:
            return False
        if self.fence != world.fence():
            world.seen["refused"] += 1
            self.list()
            return True
        match action:
            case Commit(round):
                world.commit(round, self.view.planner)
                self.view.adopt(round, world.token)
            case Announce(changes):
                world.announce(changes)
                self.view.note_changes(changes)
            case LeaveOut(stragglers):
                assert len(stragglers) <= len(self.view.planner.rejoined)
                for member in stragglers:
                    if world.live.get(member.node_id) == member:
                        world.seen["left out"] += 1
                        world.remove(member, "straggled")
        self.fence = world.fence()
        return True


class World:
    def __init__(self, settings):
        self.settings = settings
        self.keys, self.log, self.live = {}, [], {}
        self.roster, self.number, self.token, self.changes = [], 0, 0, Changes(0)
        self.serial, self.seen = itertools.count(1), Counter()
        self.write((KEYS.run, settings))

    def fence(self):
        return self.token, self.changes

    def write(self, *pairs):
        revision, updates = len(self.log) + 1, []
        for key, record in pairs:
            lease = getattr(record, "registration", 0)
            entry = record and Entry(key, encode(record.dump()), lease, revision, revision)
            self.keys.update({key: entry}) if entry else self.keys.pop(key)
            updates.append((key, entry))
        self.log.append(updates)
        return revision

    def running(self):
        live = self.live.values()
        return [m for m in live if m.registration in self.roster and m.gave_up != self.token]

    def join(self, name, host):
        self.live[name] = member = Member(name, next(self.serial), host)
        self.write((KEYS.member(name), member))

    def rejoin(self, member):
        self.live[member.node_id] = member = attrs.evolve(member, gave_up=self.token)
        self.write((KEYS.member(member.node_id), member))

    def remove(self, member, how):
        token = self.token if how == "left" and member in self.running() else 0
        mark = how and (KEYS.left(member.registration), Departure(how, member.registration, token))
        self.write(*[mark] * bool(how), (KEYS.member(self.live.pop(member.node_id).node_id), None))

    def announce(self, changes):
        assert changes.token == self.token
        assert changes.causes[: len(self.changes.causes)] == self.changes.causes
        states = [cause.state for cause in changes.causes]
        assert states in (["outdated"], ["broken"], ["outdated", "broken"])
        for cause in changes.causes[len(self.changes.causes) :]:
            self.seen[cause.reason] += 1
            if cause.reason == "arrived":  # 5: a spare disturbs nobody
                assert len(self.roster) < self.settings.max_nodes
            else:  # 6: nobody is reported gone who is at work
                running = {member.registration for member in self.running()}
                assert not running & {member.registration for member, _ in cause.nodes}
        self.changes = changes
        self.write((KEYS.change, changes))

    def commit(self, round, planner):
        old, new = self.roster, [seat.registration for seat in round.roster]
        size, low, high, unit = len(new), *attrs.astuple(self.settings)[:3]
        # 1: agreement
        assert len(set(new)) == size
        assert low <= size <= high
        assert size % unit == 0
        assert round.number == self.number + 1
        # 2: one world, in truth and not only in the coordinator's view
        assert not self.running()
        # 3: stable ranks
        known = [each for each in old if each in planner.members]
        assert [each for each in known if each in new] == known[:size]
        moved = [each for each in known[:size] if old.index(each) != new.index(each)]
        needlessly = [each for each in moved if old.index(each) < size]
        assert needlessly in ([], new[:1])
        assert not (needlessly and old[0] in known)
        assert not known or new[0] in known
        if unit == 1 and len(old) - len(known) == 1:
            assert len(moved) <= 1
        arrivals = [planner.members[each] for each in new if each not in old]
        assert arrivals == sorted(arrivals, key=lambda member: (member.host, member.node_id))
        # 5: no hole stays open while a spare could take it, unless that spare's host is held back
        held = {timer.host for timer in planner.timers() if getattr(timer, "holds", False)}
        waiting = [each for each in planner.members.values() if each.registration not in new]
        free = [each for each in waiting if each.host not in held or each.registration in old]
        assert size == high or len(free) < unit
        self.seen["held back"] += len(waiting) - len(free)
        self.seen["rounds"] += 1
        self.seen["moves"] += len(moved)
        self.roster, self.number = new, round.number
        self.token = self.write((KEYS.round, round))
        self.changes = Changes(self.token)


def disturb(world, coordinators, rng):
    coordinator, members = rng.choice(coordinators), list(world.live.values())
    kind = rng.choices(
        ["join", "rejoin", "remove", "catch up", "act", "expire", "takeover"], [6, 9, 3, 9, 9, 2, 1]
    )[0]
    if kind == "join":  # A name in use is replaced.
        world.join(f"n{rng.randrange(world.settings.max_nodes + 4)}", rng.choice("xyz"))
    elif kind == "rejoin" and world.running():
        world.rejoin(rng.choice(world.running()))
    elif kind == "remove" and members:
        world.remove(rng.choice(members), rng.choice(["left", "evicted", None]))
    elif kind == "catch up":
        coordinator.catch_up(rng.choice([1, 2, 100]))
    elif kind == "act":
        coordinator.act()
    elif kind == "expire":
        coordinator.expire(rng)
    elif kind == "takeover":
        coordinators[:] = [coordinators[-1], Coordinator(world)]


def settle(coordinator):
    while coordinator.catch_up(10**6) or coordinator.act():
        pass


def check_progress(world, coordinator, rng):
    """4 and 6: a loss is announced, and survivors regroup with no timer at all."""
    settle(coordinator)
    settings = world.settings
    if len(world.running()) < len(world.roster):
        assert world.changes.state != "current"
    while len(world.live) < settings.min_nodes:
        world.join(f"late{len(world.live)}", "x")
    survivors, number = world.running(), world.number
    for member in survivors:
        world.rejoin(member)
    settle(coordinator)
    if not survivors and world.number == number:
        coordinator.expire(rng)
        settle(coordinator)
    assert world.number == number + 1
    assert len(world.running()) == len(world.roster) == settings.usable(len(world.live))
    assert world.changes.state == "current"


def test_guarantees_hold_under_chaos():
    seen = Counter()
    for seed in range(300):
        rng = random.Random(seed)
        unit, low = rng.choice([1, 1, 2, 3]), rng.randint(1, 3)
        world = World(Settings(low * unit, rng.randint(low, 4) * unit, unit))
        coordinators = [Coordinator(world)]
        for _ in range(400):
            disturb(world, coordinators, rng)
        check_progress(world, Coordinator(world), rng)
        seen += world.seen
    kinds = (
        "rounds",
        "moves",
        "refused",
        "left out",
        "held back",
        "arrived",
        "died",
        "left",
        "evicted",
        "rejoined",
    )
    assert min(seen[kind] for kind in kinds) > 10, seen
