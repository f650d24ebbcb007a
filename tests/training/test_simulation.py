"""Seeded jobs of sharded ranks that lag, die, freeze, return and arrive, with the real plans."""

import json
import random
from collections import Counter

import pytest

from asyncrdzv._training.commit import LARGE_SHARDS, Vote, plan_keeping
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
    def __init__(self, seed, plan, keeping):
        self.keeping = keeping
        self.rng, self.plan, self.seen = random.Random(seed), plan, Counter()
        self.ranks, self.stuck, self.frozen = [Node() for _ in range(4)], [], []
        #: By name: a checkpoint's count, its shards, and whether it can be read.
        self.saved, self.damaged = {}, set()
        #: The latest commit that all ranks have held, with all its replicas.
        self.safe = 0

    def run(self):
        for token in range(1, 25):
            if (source := self.recover()) is None:
                return
            assert source.commits == (source.shards.number if source.shards else 0)
            self.train(token, source.commits, source.shards)
            self.check_any_one_may_die()
            self.disturb()

    def check_any_one_may_die(self):
        for victim in self.ranks if len(self.ranks) > 1 and self.safe else ():
            others = [node for node in self.ranks if node is not victim]
            assert self.complete(others) >= self.safe, "one death would lose a kept commit"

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
        self.safe, staged, connected, rng = 0, None, False, self.rng
        hosts = rng.choices("abc", k=len(self.ranks))
        self.copies = plan_replicas(holders_of([[rank] for rank in range(len(hosts))]), hosts)
        for step in range(rng.randrange(7)):
            commit = CommitId(commits + step + 1, token)
            # Each rank may see the barrier of a staged commit end at another time.
            if staged and rng.random() < 0.4:
                self.arrive(staged, share=0.8)
            votes = [
                Vote(
                    checkpoint_due=rng.random() < 0.05,
                    to_send=LARGE_SHARDS,
                    connected=connected,
                    behind=bool(staged) and node.shards != staged,
                    urgent=step == 0,
                )
                for node in self.ranks
            ]
            plan, saves = self.keeping(votes), any(vote.checkpoint_due for vote in votes)
            connected |= plan.connect and rng.random() < 0.8
            self.seen["passed over"] += plan.pass_over
            if not plan.pass_over:
                if staged:
                    self.arrive(staged)
                for rank, node in enumerate(self.ranks):
                    node.sets[commit] = [*range(len(hosts))], {rank}, ""
                staged = commit
                if not plan.goes_on and rng.random() < 0.1:  # The round ends while they wait.
                    break
                if not plan.goes_on:
                    self.arrive(commit)
            if saves or step == 0:
                assert self.safe == commit.number, "a commit was passed over that must be kept"
            if saves:
                self.saved[str(commit)] = commit.number, commit, rng.random() < 0.8
        # The round's end finds the replicas anywhere on their way.
        if staged and rng.random() < 0.5:
            self.arrive(staged, share=0.7)
        elif staged:
            self.send(staged, [copy for copy in self.copies if rng.random() < 0.5])

    def send(self, commit, copies):
        for part, _, target in copies:
            self.ranks[target].sets[commit][1].add(part)

    def arrive(self, commit, share=1):
        """All replicas are there, and the barrier that shows it ends for a share of the ranks."""
        self.send(commit, self.copies)
        for node in (node for node in self.ranks if self.rng.random() < share):
            node.commits, node.shards = commit.number, commit
            node.sets = {commit: node.sets[commit]}
        if all(node.shards == commit for node in self.ranks):
            self.safe = commit.number

    def disturb(self):
        rng, ranks = self.rng, self.ranks
        returning = [node for node in self.frozen + self.stuck if rng.random() < 0.3]
        self.frozen = [node for node in self.frozen if node not in returning]
        self.stuck = [node for node in self.stuck if node not in returning]
        rng.shuffle(ranks)
        for _ in range(min(rng.randrange(3), len(ranks) - 1)):
            rng.choice([[], self.stuck, self.frozen]).append(ranks.pop())
        ranks += returning + [Node() for _ in range(rng.randrange(2) if len(ranks) < 5 else 0)]


def simulate(plan, keeping=plan_keeping):
    seen = Counter()
    for seed in range(200):
        (job := Job(seed, plan, keeping)).run()
        seen += job.seen
    return seen


def test_a_complete_commit_is_never_given_up_for_an_older_one():
    seen = simulate(plan_recovery)
    assert min(seen[kind] for kind in (Restore, LoadCheckpoint, WaitForHolders, Fail)) > 20
    assert seen["passed over"] > 300


def test_the_simulation_finds_it_out_if_a_checkpoints_commit_is_passed_over():
    def keeping(votes):
        return plan_keeping([vote._replace(checkpoint_due=False) for vote in votes])

    with pytest.raises(AssertionError, match="passed over that must be kept"):
        simulate(plan_recovery, keeping)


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
