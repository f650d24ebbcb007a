import copy

import pytest

from tests.faults import footprint, harness
from tests.faults.checker import training_violations, violations

A, B, C, D = ["a", 1], ["b", 2], ["c", 3], ["d", 4]


def round(node, token, roster):
    rank = [name for name, _ in roster].index(node)
    return {"op": "round", "node": node, "token": token, "number": token // 10} | {
        "rank": rank,
        "roster": roster,
    }


def add(node, token, total):
    begin = {"op": "add", "node": node, "token": token, "counter": f"round {token}"}
    return begin, {"op": "added", "node": node, "total": total}


def good_history():
    """Three nodes; a dies, and d arrives."""
    records = [
        *(round(node, 10, [A, B, C]) for node in "abc"),  # 0-2
        *add("a", 10, 1),  # 3-4
        *add("b", 10, 2),  # 5-6
        {"op": "gone", "node": "b", "token": 10, "nodes": ["a"]},  # 7
        *({"op": "join", "node": node} for node in "bcd"),  # 8-10
        *(round(node, 20, [C, B, D]) for node in "bcd"),  # 11-13
        {"op": "calm", "nodes": ["b", "c", "d"]},  # 14
        *add("b", 20, 1),
        *add("c", 20, 2),
        *add("d", 20, 3),
        {"op": "harm", "nodes": ["a"], "time": 6.5, "until": 7},  # 21
    ]
    return [{"time": time} | copy.deepcopy(record) for time, record in enumerate(records)]


def regroup_as(roster):
    return {index: round(node, 20, roster) for index, node in enumerate("bcd", 11)}


def test_the_checker_accepts_a_good_history():
    assert violations(good_history(), 2, 3) == []


@pytest.mark.parametrize(
    ("edits", "found"),
    [
        ({1: {"rank": 0}}, "agreement: b has rank 0"),
        ({2: {"roster": [B, A, C]}}, "agreement: c and a differ"),
        ({0: {"roster": [A]}}, "agreement: round 10 has 1 nodes"),
        ({11: {"token": 10}}, "agreement: b got token 10 after 10"),
        ({5: {"time": 11.1}, 6: {"time": 11.2}}, "one world: b wrote in round 10 after a later"),
        ({7: {"time": 2.5}}, "one world: a wrote in round 10 after it was reported gone"),
        ({9: {"time": 11.5}}, "one world: round 20 took c, which had not given up"),
        (regroup_as([B, C, D]), "stable ranks: c moved from 2 to 1"),
        (regroup_as([D, B, C]), "stable ranks: rank 0 of round 20 went to a newcomer"),
        (regroup_as([C, B, D, A]), "stable ranks: c took rank 0 from a survivor"),
        ({6: {"total": 1}}, "exact counters: two adds to round 10 returned 1"),
        ({6: {"total": 3}}, "exact counters: round 10 reached 3 after too few adds"),
        ({4: {"total": 2}, 6: {"total": 1}}, "exact counters: round 10 went back"),
        ({20: {"total": None}}, "progress: no full round"),
        ({14: {"op": "fault"}}, "progress: the faults never stopped"),
        ({10: {"op": "crash"}}, "crash: d"),
        ({21: {"nodes": ["b"]}}, "healthy nodes: a was dropped after round 10"),
        ({21: {"time": -2, "until": -1}}, "healthy nodes: a was dropped"),
        ({21: {"time": 12, "until": 13}}, "healthy nodes: a was dropped"),
        (regroup_as([C, ["b", 5], D]), "healthy nodes: b was dropped"),
    ],
)
def test_the_checker_finds_each_violation(edits, found):
    history = good_history()
    for index, edit in edits.items():
        history[index] |= edit
    assert any(each.startswith(found) for each in violations(history, 2, 3))


def good_training():
    """Two nodes; a dies after a commit that b has not kept."""
    records = [
        round("a", 10, [A, B]) | {"step": 0},
        {"op": "step", "node": "a", "step": 7},
        {"op": "harm", "nodes": ["a"], "until": 3},
        round("b", 20, [B]) | {"step": 6},
        {"op": "done", "node": "b", "weights": [1.0, 2.0]},
        {"op": "told", "name": "kill", "victims": ["a"], "new": [], "rounds": [[["died", "a"]]]},
    ]
    return [record | {"time": time} for time, record in enumerate(records)]


def test_the_checker_accepts_good_training():
    assert training_violations(good_training(), [1.0, 2.0 + 1e-12]) == []


@pytest.mark.parametrize(
    ("index", "edit", "found"),
    [
        (2, {"nodes": []}, "healthy nodes: a was dropped"),
        (3, {"step": 5}, "state: round 20 went back from step 7 to 5"),
        (4, {"weights": [1.0, 2.000001]}, "weights: those of b are off by 1e-06"),
        (4, {"weights": [float("nan"), 2.0]}, "weights: those of b are off"),
        (4, {"op": "join"}, "weights: no node came to the end"),
        (1, {"op": "raised", "text": "an error"}, "crash: a raised an error"),
        (1, {"op": "stuck", "text": "no steps"}, "progress: no steps"),
        (5, {"rounds": []}, "history: after kill of a, it has only []"),
        (5, {"rounds": [[["died", "a"]], [["died", "b"]]]}, "history: after kill of a, a round"),
    ],
)
def test_the_checker_finds_each_violation_in_training(index, edit, found):
    history = good_training()
    history[index] |= edit
    assert any(each.startswith(found) for each in training_violations(history, [1.0, 2.0]))


@pytest.mark.slow
async def test_one_deck_of_faults_breaks_no_rule():
    history, found = await harness.run(seed=0, count=sum(harness.DECK.values()))
    assert found == []
    assert {each["kind"] for each in history if each["op"] == "fault"} == set(harness.DECK)
    assert len({each["token"] for each in history if each["op"] == "round"}) > 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("work", "count"), [(footprint.after_rounds, 40), (footprint.after_adds, 1000)]
)
async def test_more_work_leaves_no_more_keys(url, work, count):
    few, many = await work(url, count)
    assert few["keys"] == many["keys"] > 0
