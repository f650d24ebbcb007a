"""Plays each .txt file here against the planner.

A line is an input, and the lines under it that start with `>` are all that the planner does then.
`join a@x` puts a on host x, `a@x/1` with LOCAL_RANK 1, and `a@x=2/1` under launcher 2 of that host.
`replace a` registers a's id anew. `takeover` starts a new planner.
A host's timers are named like `hold:x:5` and `forgive:x:120`.
"""

import itertools
from pathlib import Path

import attrs
import pytest

from asyncrdzv._protocol.planner import Announce, Commit, LeaveOut, Planner
from asyncrdzv._protocol.records import Changes, Member, Settings


def name_of(timer):
    if isinstance(timer, str):
        return timer
    return f"{'hold' if timer.holds else 'forgive'}:{timer.host}:{timer.seconds:g}"


def losses(causes):
    return (f"lost: {cause.nodes[0][0].node_id} {cause.reason}" for cause in causes)


class Stage:
    def __init__(self):
        self.serial = itertools.count(1)
        self.members = {}
        self.shows_losses = False

    def play(self, verb, words):
        if verb == "job":
            self.planner = Planner(
                Settings(**{k: int(v) for k, v in (w.split("=") for w in words)})
            )
        elif verb == "resize":
            numbers = {k: int(v) for k, v in (w.split("=") for w in words)}
            self.planner.settings = attrs.evolve(self.planner.settings, resized=True, **numbers)
        elif verb == "takeover":
            old, self.planner = self.planner, Planner(self.planner.settings)
            self.planner.adopt(old.round, old.changes)
            for member in old.members.values():
                self.planner.put(member)
        elif verb == "show-losses":
            self.shows_losses = True
        elif verb == "finish":
            self.planner.finished = True
        elif verb == "timers":
            yield " ".join(map(name_of, self.planner.timers())) or "none"
        elif verb == "expire":
            timers = {name_of(each[0]): each for each in self.planner.timers().items()}
            self.planner.expire(*timers[words[0]])
        else:
            for word in words:
                self.move(verb, *word.split("@"))
        while action := self.planner.decide():
            yield from self.carry_out(action)

    def move(self, verb, name, host=""):
        planner, old = self.planner, self.members.get(name)
        if verb in ("join", "replace"):
            host, _, place = host.partition("/")
            place = {"local_rank": int(place)} if place else {}
            place |= {"host_id": host} if "=" in host else {}
            new = Member(name, next(self.serial), host.partition("=")[0], **place)
            self.members[name] = new
            planner.put(new) if verb == "join" else planner.replace(old, new)
        elif verb in ("rejoin", "rejoin-with-shards"):
            planner.put(attrs.evolve(old, gave_up=planner.token, keeps_place=verb != "rejoin"))
        else:
            reason = {"die": "died", "leave": "left", "evict": "evicted"}[verb]
            planner.gone(old, reason, in_good_order=verb == "leave")

    def carry_out(self, action):
        match action:
            case Commit(round):
                yield from losses(round.lost) if self.shows_losses else ()
                self.planner.adopt(round, Changes(next(self.serial)))
                yield f"round {round.number}: " + " ".join(seat.node_id for seat in round.roster)
            case Announce(changes):
                for cause in changes.causes[len(self.planner.changes.causes) :]:
                    names = " ".join(member.node_id for member, _ in cause.nodes)
                    yield f"{cause.state}: {names} {cause.reason}"
                new = changes.lost[len(self.planner.changes.lost) :]
                yield from losses(new) if self.shows_losses else ()
                self.planner.announced(changes)
            case LeaveOut(stragglers):
                yield "leave out " + " ".join(member.node_id for member in stragglers)
                for member in stragglers:
                    self.planner.gone(member, "evicted")


@pytest.mark.parametrize("path", sorted(Path(__file__).parent.glob("*.txt")), ids=lambda p: p.stem)
def test_scenario(path):
    script = [line for line in path.read_text().splitlines() if line and not line.startswith("#")]
    stage, transcript = Stage(), []
    for line in script:
        if not line.startswith(">"):
            verb, *words = line.split()
            transcript += line, *(f"> {output}" for output in stage.play(verb, words))
    assert transcript == script
