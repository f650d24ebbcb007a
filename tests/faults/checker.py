"""Finds violations in a history: the records of the nodes and the harness, all on one clock."""

import itertools
import math
from collections import defaultdict
from types import SimpleNamespace

#: Sums over another number of ranks round differently.
ROUNDING = 1e-9
#: What the job's history may say of the victim of each of training.py's faults, if not "died".
CAUSES = {
    "preempt": {"preempted"},
    "flip_a_bit": {"diverged"},
    "unplug": {"died", "unreachable"},
    **{fault: {"unreachable"} for fault in ("cut_link", "isolate")},
    **{fault: set() for fault in ("pause", "lose_packets", "outage")},
}


def violations(history, min_nodes, max_nodes):
    history = sorted(history, key=lambda record: record["time"])
    of, adds = _by_op(history), list(_adds(history))
    return [
        *(f"crash: {each.node} exited by itself" for each in of["crash"]),
        *(f"agreement: {each}" for each in _agreement(of["round"], min_nodes, max_nodes)),
        *(f"one world: {each}" for each in _one_world(of, adds)),
        *(f"stable ranks: {each}" for each in _stable_ranks(of["round"])),
        *(f"exact counters: {each}" for each in _counters(adds)),
        *(f"progress: {each}" for each in _progress(of, adds, max_nodes)),
        *(f"healthy nodes: {each}" for each in _dropped(_by_token(of["round"]), of["harm"])),
    ]


def training_violations(history, undisturbed):
    """For a history of training.py, whose last weights should be `undisturbed`."""
    of = _by_op(history)
    # Tokens go back when etcd is restored, so here the order is that of time.
    rounds = list(_firsts(of["round"], lambda each: (each.token, str(each.roster))))
    return [
        *(f"crash: {each.node} raised {each.text}" for each in of["raised"]),
        *(f"progress: {each.text}" for each in of["stuck"]),
        *(f"healthy nodes: {each}" for each in _dropped(rounds, of["harm"])),
        *(f"state: {each}" for each in _lost_steps(rounds, of["step"])),
        *(f"weights: {each}" for each in _weights(of["done"], undisturbed)),
        *(f"history: {each}" for told in of["told"] for each in _causes(told)),
    ]


def _by_op(history):
    of = defaultdict(list)
    for record in sorted(history, key=lambda record: record["time"]):
        of[record["op"]].append(SimpleNamespace(**record))
    return of


def _firsts(records, key):
    firsts = {}
    for each in records:
        firsts.setdefault(key(each), each)
    return firsts.values()


def _by_token(rounds):
    """The first record of each round."""
    return sorted(_firsts(rounds, lambda each: each.token), key=lambda each: each.token)


def _adds(history):
    latest = {}
    for record in history:
        if record["op"] == "add":
            latest[record["node"]] = add = SimpleNamespace(**record, total=None, end=math.inf)
            yield add
        elif record["op"] == "added" and record["total"] is not None:
            add = latest[record["node"]]
            add.total, add.end = record["total"], record["time"]


def _agreement(rounds, min_nodes, max_nodes):
    first, last_token = {}, defaultdict(int)
    for each in rounds:
        names = [name for name, _ in each.roster]
        other = first.setdefault(each.token, each)
        if (other.roster, other.number) != (each.roster, each.number):
            yield f"{each.node} and {other.node} differ on round {each.token}"
        if names[each.rank : each.rank + 1] != [each.node] or len(set(names)) != len(names):
            yield f"{each.node} has rank {each.rank} of {names}"
        if not min_nodes <= len(names) <= max_nodes:
            yield f"round {each.token} has {len(names)} nodes"
        if each.token <= last_token[each.node]:
            yield f"{each.node} got token {each.token} after {last_token[each.node]}"
        last_token[each.node] = each.token


def _one_world(of, adds):
    known_gone, began = {}, {}
    for each in of["gone"]:
        for node in each.nodes:
            known_gone.setdefault((each.token, node), each.time)
    for each in of["round"]:
        began.setdefault(each.token, each)
    superseded, soonest = {}, math.inf
    for token in sorted(began, reverse=True):
        superseded[token], soonest = soonest, min(soonest, began[token].time)
    for add in adds:
        if add.token and add.total is not None:
            if add.time > superseded.get(add.token, math.inf):
                yield f"{add.node} wrote in round {add.token} after a later one had begun"
            if add.time > known_gone.get((add.token, add.node), math.inf):
                yield f"{add.node} wrote in round {add.token} after it was reported gone"
    joins = defaultdict(list)
    for each in of["join"]:
        joins[each.node].append(each.time)
    following = dict(itertools.pairwise(sorted(began)))
    for each in of["round"]:
        later = began.get(following.get(each.token))
        carried_over = later and each.roster[each.rank : each.rank + 1] in (
            [s] for s in later.roster
        )
        if carried_over and not any(each.time < time < later.time for time in joins[each.node]):
            yield f"round {later.token} took {each.node}, which had not given up {each.token}"


def _stable_ranks(rounds):
    for old, new in itertools.pairwise(_by_token(rounds)):
        survivors = [seat for seat in old.roster if seat in new.roster]
        if new.number != old.number + 1 or not survivors:
            continue
        if new.roster[0] not in survivors:
            yield f"rank 0 of round {new.token} went to a newcomer"
        for seat in survivors:
            before, after = old.roster.index(seat), new.roster.index(seat)
            if before != after and before < len(new.roster) and after != 0:
                yield f"{seat[0]} moved from {before} to {after} in round {new.token}"
            if before != after == 0 and old.roster[0] in survivors:
                yield f"{seat[0]} took rank 0 from a survivor in round {new.token}"


def _dropped(rounds, harms):
    """A seat may go only if a "harm" names its node, and lasts into the time of its last round."""
    for old, new in itertools.pairwise(rounds):
        begin, end = sorted([old.time, new.time])
        harmed = {node for h in harms if h.time <= end and begin <= h.until for node in h.nodes}
        for node, _ in (seat for seat in old.roster if seat not in new.roster):
            if node not in harmed:
                yield f"{node} was dropped after round {old.token}, though no fault had hit it"


def _lost_steps(rounds, steps):
    """A job that starts over ends with the right weights too. One commit may die with a rank."""
    for each in rounds:
        made = max((step.step for step in steps if step.time < each.time), default=0)
        if each.step < made - 1:
            yield f"round {each.token} went back from step {made} to {each.step}"


def _causes(told):
    """`told` has the endings of each round that has ended since a fault."""
    reasons = CAUSES.get(told.name, {"died"})
    true = {(reason, node) for reason in reasons for node in told.victims}
    found = {tuple(each) for endings in told.rounds for each in endings}
    if reasons and not found & true and told.name != "restore":  # It takes the history back.
        yield f"after {told.name} of {told.victims[0]}, it has only {sorted(found)}"
    true |= {("arrived", node) for node in told.victims + told.new}
    if told.name == "firewalled_newcomer":
        true |= {("unreachable", node) for node in told.new}
    for endings in told.rounds if told.name != "restore" else ():
        if not endings or not set(map(tuple, endings)) <= true:
            yield f"after {told.name} of {told.victims[0]}, a round ended with {endings}"


def _weights(ends, undisturbed):
    if not ends:
        yield "no node came to the end"
    for each in ends:
        errors = [abs(a - b) for a, b in zip(each.weights, undisturbed, strict=True)]
        if not all(error <= ROUNDING for error in errors):
            yield f"those of {each.node} are off by {max(errors):.2g}"


def _counters(adds):
    by_counter = defaultdict(list)
    for add in adds:
        by_counter[add.counter].append(add)
    for counter, group in by_counter.items():
        known = sorted((add for add in group if add.total is not None), key=lambda add: add.total)
        unknown = [add.time for add in group if add.total is None]
        for earlier, later in itertools.pairwise(known):
            if earlier.total == later.total:
                yield f"two adds to {counter} returned {later.total}"
            elif later.end < earlier.time:
                yield f"{counter} went back from {later.total} to {earlier.total}"
        for count, add in enumerate(known, 1):
            if add.total > count + sum(time < add.end for time in unknown):
                yield f"{counter} reached {add.total} after too few adds"
                break


def recovered(rounds, writes, nodes, max_nodes):
    """Whether a round of as many `nodes` as fit has had a write from each: (token, node) pairs."""
    for roster, token in rounds:
        names = {name for name, _ in roster}
        full = len(names) == min(len(nodes), max_nodes) and names <= set(nodes)
        if full and all((token, name) in writes for name in names):
            return True
    return False


def _progress(of, adds, max_nodes):
    if not of["calm"]:
        yield "the faults never stopped"
    for calm in of["calm"]:
        writes = {(a.token, a.node) for a in adds if a.time > calm.time and a.total is not None}
        rounds = [(each.roster, each.token) for each in of["round"]]
        if not recovered(rounds, writes, calm.nodes, max_nodes):
            yield "no full round was at work after the faults had stopped"
