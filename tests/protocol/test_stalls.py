"""Who is hung, given what each rank says."""

import pytest
from attrs import evolve

from asyncrdzv._protocol.stalls import RankReport, diagnose, only_idle_ranks


def rank(place, *, still=9, free=99, phase="working", operation=None, **counts):
    operation = operation or ("all_reduce" if place == "collective" else "")
    return RankReport(1, phase, place, operation, counts, still, free)


def waits(**counts):
    return rank("collective", **counts)


def sleeps(**options):
    return rank("elsewhere", **options)


CASES = {
    "one has not come": ([waits(w=5), sleeps(w=4), waits(w=5)], {1: 9}, {}),
    "most have not come": ([waits(w=5), sleeps(w=4), sleeps(w=4)], {1: 9, 2: 9}, {}),
    "all are slow": ([sleeps(w=4), sleeps(w=4)], {}, {}),
    "all are slow in backward": ([rank("perhaps", w=4), rank("perhaps", w=4)], {}, {}),
    "one hangs in backward": ([rank("perhaps", w=6), rank("perhaps", w=5)], {1: 9}, {}),
    "a slow collective": ([waits(w=5), waits(w=5)], {}, {}),
    "one seems level, since gloo counts its messages": ([waits(w=5), sleeps(w=5)], {1: 9}, {}),
    "a sub-group, beside a rank that works": (
        [waits(w=1, s=3), sleeps(w=1, s=2), sleeps(w=1)],
        {1: 9},
        {},
    ),
    "a rank that waits for the hung one is not hung": (
        [
            rank("collective", still=20, w=2),
            rank("collective", still=3, w=1, s=3),
            sleeps(w=2, s=2),
        ],
        {2: 3},
        {},
    ),
    "a slow sub-group keeps the world waiting": (
        [waits(w=2), waits(w=1, s=3), waits(w=1, s=3)],
        {},
        {},
    ),
    "a receive": ([rank("message", w=3), sleeps(w=7)], {1: 9}, {}),
    "busy": ([waits(w=5), sleeps(w=4, phase="busy")], {}, {}),
    "busy until a moment ago": ([waits(w=5), sleeps(w=4, free=1)], {1: 1}, {}),
    "the others are busy": ([waits(w=5, phase="busy"), sleeps(w=4)], {}, {}),
    "the others have returned": ([waits(w=5, phase="returned"), sleeps(w=4)], {}, {}),
    "different collectives": (
        [waits(w=5), waits(w=5), waits(w=5, operation="barrier")],
        {},
        {0: 9, 2: 9},
    ),
    "backward against a barrier": ([rank("perhaps", w=5), waits(w=5)], {}, {0: 9, 1: 9}),
    "different groups": ([waits(w=5, s=1), waits(w=4, s=2)], {}, {0: 9, 1: 9}),
}


@pytest.mark.parametrize(("reports", "hung", "mismatched"), CASES.values(), ids=CASES)
def test_diagnosis(reports, hung, mismatched):
    found = diagnose(dict(enumerate(reports)), set())
    assert (found.hung, found.silent, found.mismatched) == (hung, {}, mismatched)


@pytest.mark.parametrize(
    ("other", "named"), [(waits(w=5), True), (rank("perhaps", w=5), True), (sleeps(w=5), False)]
)
def test_a_silent_rank_is_named_only_if_somebody_waits(other, named):
    assert diagnose({0: other}, {1}) == ({}, {1: 9} if named else {}, {}, {1})


def test_all_that_have_not_come_are_absent_though_not_all_are_hung():
    reports = [waits(w=5), sleeps(w=4), sleeps(w=4, phase="busy"), waits(w=5)]
    found = diagnose(dict(enumerate(reports)), {4})
    assert (found.hung, found.absent) == ({1: 9}, {1, 2, 4})


def idle(report):
    return evolve(report, idle=True)


IDLE_CASES = {
    "one is idle": ([waits(w=5), idle(sleeps(w=4))], [1]),
    "one is at work": ([waits(w=5), sleeps(w=4)], []),
    "two are idle": ([waits(w=5), idle(sleeps(w=4)), idle(sleeps(w=4))], [1, 2]),
    "it may wait for one that works": ([waits(w=5), idle(sleeps(w=4)), sleeps(w=4)], []),
    "or for a busy one": ([waits(w=5), idle(sleeps(w=4)), sleeps(w=4, phase="busy")], []),
    "or for one outside its group": ([waits(w=1, s=3), idle(sleeps(w=1, s=2)), sleeps(w=1)], []),
    "those that wait are idle too": ([idle(rank("perhaps", w=5)), idle(sleeps(w=4))], [1]),
}


@pytest.mark.parametrize(("reports", "out"), IDLE_CASES.values(), ids=IDLE_CASES)
def test_idle_ranks_go_only_if_all_others_wait(reports, out):
    reports = dict(enumerate(reports))
    assert only_idle_ranks(reports, diagnose(reports, set())) == out
    assert only_idle_ranks(reports, diagnose(reports, {9})) == []
