"""Seeded jobs of sharded ranks that die, freeze, return and arrive, with the real plans."""

import json
import random
from collections import Counter

import pytest

from asyncrdzv._training.inventory import Checkpoint, CommitId, HeldShards, RankInventory
from asyncrdzv._training.recovery import (
    Fail,
    Holder,
    LoadCheckpoint,
    RecoveryProgress,
    Restore,
    WaitForHolders,
    plan_recovery,
)
from asyncrdzv._training.shards import holders_of, plan_replicas


class Node:
    def __init__(self):
        self.commits, self.token, self.shards, self.loaded = 0, 0, None, ""
        #: By commit: its parts, those that this node holds, and a checkpoint that has them.
        self.sets = {}


class Job:
    def __init__(self, seed, plan):
        self.rng, self.plan, self.seen = random.Random(seed), plan, Counter()
        self.ranks, self.stuck, self.frozen = [Node() for _ in range(4)], [], []
        #: By name: a checkpoint's count, its shards, and whether it can be read.
        self.saved, self.damaged = {}, set()

    def run(self):
        for token in range(1, 25):
            if (source := self.recover()) is None:
                return
            self.train(token, source.commits, source.shards)
            self.disturb()

    def complete(self, nodes, outside=()):
        """The count of the best commit of `nodes` or the disk whose shards are anywhere."""
        readable = {name: each for name, each in self.saved.items() if each[2]}
        counts = [count for count, _, _ in readable.values()]
        for node in nodes:
            sets = [
                other.sets[node.shards] for other in (*nodes, *outside) if node.shards in other.sets
            ]
            held = {part for _, own, _ in sets for part in own}
            on_disk = any(name in readable for _, _, name in sets)
            if (
                not node.shards
                or on_disk
                or any(held == set(parts) != set() for parts, _, _ in sets)
            ):
                counts.append(node.commits)
        return max(counts, default=-1)

    def recover(self):
        progress, best = RecoveryProgress(), self.complete(self.ranks, self.stuck)
        for _ in range(30):
            plan = self.plan([*map(self.inventory, self.ranks)], progress)
            self.seen[type(plan)] += 1
            match plan:
                case WaitForHolders():
                    if progress.holders:  # In the end, one comes.
                        self.ranks.append(self.stuck.pop())
                    holders = [Holder(node.token, False) for node in self.stuck]
                    progress = progress._replace(holders=holders)
                case LoadCheckpoint(name):
                    self.load(name)
                case Restore(commits, source):
                    assert commits >= best, "a complete commit was given up"
                    assert commits == self.ranks[source].commits == self.complete(self.ranks)
                    self.checkpoint = plan.shards_in
                    return self.ranks[source]
                case Fail():
                    assert best <= 0, "a complete commit was given up"
                    return None
        raise AssertionError("the recovery does not end")

    def inventory(self, node):
        sets = [
            HeldShards(c, parts, [*own], name) for c, (parts, own, name) in node.sets.items() if c
        ]
        saved = [Checkpoint(count, 0, name) for name, (count, _, _) in self.saved.items()]
        own = RankInventory(node.commits, node.token, node.shards, sets, node.loaded)
        own = own._replace(checkpoints=saved, damaged=[*self.damaged])
        return RankInventory.load(json.loads(json.dumps(own)))

    def load(self, name):
        count, shards, readable = self.saved[name]
        if readable:
            first = self.ranks[0]
            first.commits, first.shards, first.loaded = count, shards, name
            first.sets[shards] = *first.sets.get(shards, ((), set()))[:2], name
        else:
            self.damaged.add(name)

    def train(self, token, commits, shards):
        for node in self.ranks:
            node.commits, node.shards, node.token, node.loaded = commits, shards, token, ""
            node.sets = {shards: (*node.sets.get(shards, ((), set()))[:2], self.checkpoint)}
        size, steps = len(self.ranks), self.rng.randrange(4)
        hosts = self.rng.choices("abc", k=size)
        copies = plan_replicas(holders_of([[rank] for rank in range(size)]), hosts)
        for step in range(steps):
            commit = CommitId(commits + step + 1, token)
            for rank, node in enumerate(self.ranks):
                own = {rank, *(part for part, _, target in copies if target == rank)}
                node.sets[commit] = [*range(size)], own, ""
            # The last vote may succeed for only some.
            voted = [n for n in self.ranks if step < steps - 1 or self.rng.random() < 0.7]
            for node in voted:
                node.commits, node.shards, node.sets = (
                    commit.number,
                    commit,
                    {commit: node.sets[commit]},
                )
            if voted == self.ranks and self.rng.random() < 0.2:
                self.saved[str(commit)] = commit.number, commit, self.rng.random() < 0.8

    def disturb(self):
        rng, ranks = self.rng, self.ranks
        returning = [node for node in self.frozen + self.stuck if rng.random() < 0.3]
        self.frozen = [node for node in self.frozen if node not in returning]
        self.stuck = [node for node in self.stuck if node not in returning]
        rng.shuffle(ranks)
        for _ in range(min(rng.randrange(3), len(ranks) - 1)):
            rng.choice([[], self.stuck, self.frozen]).append(ranks.pop())
        ranks += returning + [Node() for _ in range(rng.randrange(2) if len(ranks) < 5 else 0)]


def simulate(plan):
    seen = Counter()
    for seed in range(400):
        (job := Job(seed, plan)).run()
        seen += job.seen
    return seen


def test_a_complete_commit_is_never_given_up_for_an_older_one():
    seen = simulate(plan_recovery)
    assert min(seen[kind] for kind in (Restore, LoadCheckpoint, WaitForHolders, Fail)) > 20


def never_waits(ranks, progress):
    return plan_recovery(ranks, progress._replace(holders=[]))


def knows_only_the_highest(ranks, progress):
    top = max(each.commits for each in ranks)
    only = [each if each.commits == top else each._replace(commits=None) for each in ranks]
    return plan_recovery(ranks if ranks[0].loaded else only, progress)


@pytest.mark.parametrize("plan", [never_waits, knows_only_the_highest])
def test_the_simulation_finds_a_wrong_plan_out(plan):
    with pytest.raises(AssertionError, match="a complete commit was given up"):
        simulate(plan)
