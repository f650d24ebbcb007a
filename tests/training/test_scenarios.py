"""The plans of training, as text. A line with `>` is what the lines since the last one lead to.

rank commits=7 token=3 shards=7@3 holds=7@3:0,1/4 …   adds a rank to a recovery. Its snapshot needs
                                                      the shards 7@3, and it has 2 of their 4 parts
progress …  /  recover                                what etcd says, and the plan for those ranks
job min_nodes=2 …  /  votes - leaving changed         the settings, and the plan after a vote
keep behind,to_send=9 -                               what is done with a commit's large shards
exit REGROUP holds_latest …                           how a rank with these facts leaves
fail PEER 7 a b  /  begin a c                         a failed round at a commit, and the next one
replicas a/x a/y b/x                                  each rank's digests: trained/other/part:shards
protocols 1@5 0@0                                     the ranks that are refused
"""

from pathlib import Path

import pytest

from asyncrdzv._protocol.records import Settings
from asyncrdzv._training.commit import Vote, after_vote, plan_keeping
from asyncrdzv._training.inventory import (
    Checkpoint,
    CommitId,
    HeldShards,
    RankInventory,
    foreign_ranks,
)
from asyncrdzv._training.lifecycle import AFTER, ExitFacts, RoundEnd, plan_exit
from asyncrdzv._training.recovery import Holder, RecoveryProgress, plan_recovery
from asyncrdzv._training.replicas import Digests, find_differences
from asyncrdzv._training.retries import FailureKind, RetryBudget


def commit_id(text):
    return CommitId(*map(int, text.split("@")))


def held_shards(text):
    commit, _, rest = text.partition(":")
    if "/" not in rest:
        return HeldShards(commit_id(commit), checkpoint=rest)
    held, parts = rest.split("/")
    return HeldShards(commit_id(commit), range(int(parts)), [*map(int, held.split(","))])


def each(parse):
    return lambda text: [parse(item) for item in text.split(";") if item]


FIELDS = {
    "shards": ("shard_commit", commit_id),
    "holds": ("shards", each(held_shards)),
    "checkpoints": ("checkpoints", each(lambda name: Checkpoint(int(name[1:]), 0, name))),
    "damaged": ("damaged", each(str)),
    "loaded": ("loaded", str),
    "storage_error": ("storage_error", str),
    "recorded": ("recorded", commit_id),
    "holders": ("holders", each(lambda text: Holder(int(text.rstrip("!")), "!" in text))),
}


def fields(words):
    """`name=value`, or a name alone for `True`."""
    found = {}
    for name, equals, text in (word.partition("=") for word in words):
        name, parse = FIELDS.get(name, (name, lambda text: None if text == "none" else int(text)))
        found[name] = parse(text) if equals else True
    return found


def show(plan):
    """Its fields that are set, and then each of its warnings."""
    values = plan._asdict()
    warnings = values.pop("warnings", [])
    words = [
        name if value is True else f"{name}={value}"
        for name, value in values.items()
        if value is not False and value not in ("", [], -1)
    ]
    return [" ".join([type(plan).__name__, *words]), *warnings]


class Player:
    def __init__(self):
        self.ranks, self.known, self.budget = [], RecoveryProgress(), RetryBudget()

    def rank(self, *words):
        self.ranks.append(RankInventory(**fields(words), folder="saved"))

    def progress(self, *words):
        self.known = RecoveryProgress(**fields(words))

    def recover(self):
        ranks, self.ranks = self.ranks, []
        return show(plan_recovery(ranks, self.known))

    def job(self, *words):
        self.settings = Settings(**{"max_nodes": 8, "node_unit": 1} | fields(words))

    def votes(self, *words):
        votes = [Vote(**fields([word] if word != "-" else [])) for word in words]
        plan = after_vote(votes, self.settings)
        ends = [" ".join(plan.end(vote.leaving).name for vote in votes)]
        return show(plan) + ends * plan.regroup

    def keep(self, *words):
        usual = {"to_send": 10**7, "connected": True}
        owns = (fields(word.split(",") if word != "-" else []) for word in words)
        return show(plan_keeping([Vote(**usual | own) for own in owns]))

    def exit(self, end, *words):
        return show(plan_exit(ExitFacts(RoundEnd[end], **fields(words))))

    def fail(self, kind, commits, *nodes):
        facts = FailureKind[kind], int(commits), self.roster(nodes)
        reason = self.budget.note(*facts, in_train=True, overdue=False)
        return [reason.partition(".")[0]] if reason else []

    def begin(self, *nodes):
        self.budget.begin_round(self.roster(nodes))
        return ["save first"] * self.budget.must_save

    def roster(self, nodes):
        """A node's host is the first letter of its name."""
        return {name: name[0] for name in nodes}

    def replicas(self, *words):
        digests = {}
        for rank, word in enumerate(words):
            trained, other, shards = f"{word}//".split("/")[:3]
            digests[rank] = Digests(trained, shards, other, shards.partition(":")[0])
        return [line for each in find_differences(digests) for line in show(each)]

    def protocols(self, *words):
        return [f"refuse {foreign_ranks([*map(commit_id, words)])}"]


@pytest.mark.parametrize(
    "path", sorted(Path(__file__).parent.glob("scenarios/*.txt")), ids=lambda path: path.stem
)
def test_scenario(path):
    script = [line for line in path.read_text().splitlines() if line and not line.startswith("#")]
    player, transcript = Player(), []
    for line in script:
        if not line.startswith(">"):
            verb, *words = line.split()
            transcript += line, *(f"> {output}" for output in getattr(player, verb)(*words) or ())
    assert transcript == script


def test_every_end_of_a_round_leads_somewhere():
    assert AFTER.keys() == set(RoundEnd)
