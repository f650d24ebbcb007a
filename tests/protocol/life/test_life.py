"""Plays each .txt file here against a node's state machine, and checks its table as a whole.

A line is an input. The line under it, after `>`, has the new phase and the actions, or `ignored`.
"""

from pathlib import Path

import pytest

from asyncrdzv._protocol import life
from asyncrdzv._protocol.life import IN_JOIN, REGISTERED, TRANSITIONS, Action, Input, Phase
from tests.protocol.life import diagram

STEPS = [(phase, input, *step) for (phase, input), step in TRANSITIONS.items()]


@pytest.mark.parametrize("path", sorted(Path(__file__).parent.glob("*.txt")), ids=lambda p: p.stem)
def test_scenario(path):
    script = [line for line in path.read_text().splitlines() if line and not line.startswith("#")]
    phase, transcript = Phase.OUTSIDE, []
    for line in script[::2]:
        step = life.step(phase, Input[line.upper()])
        phase = step.phase if step else phase
        names = [each.name.lower() for each in (step.phase, *step.actions)] if step else ["ignored"]
        transcript += line, f"> {' '.join(names)}"
    assert transcript == script


def test_each_join_gets_one_answer():
    for before, input, after, actions in STEPS:
        asked = before in IN_JOIN or input is Input.JOIN
        answers = actions.count(Action.RETURN_ROUND) + actions.count(Action.RAISE)
        owed = asked or (before, input) == (Phase.CRASHED, Input.LEAVE)
        assert answers == (owed and after not in IN_JOIN), (before, input)
        assert asked or after not in IN_JOIN
    assert {phase for phase in Phase if life.step(phase, Input.JOIN)} == set(Phase) - IN_JOIN


def test_each_registration_is_ended_once():
    for before, input, after, actions in STEPS:
        held = before in REGISTERED
        for action in actions:
            if action in (Action.REGISTER, Action.WITHDRAW, Action.DROP_LEASE):
                assert held == (action is not Action.REGISTER), (before, input)
                held = not held
        assert held == (after in REGISTERED), (before, input)


def test_an_eviction_is_for_good():
    assert {after for before, _, after, _ in STEPS if before is Phase.EVICTED} == {Phase.EVICTED}


@pytest.mark.parametrize(
    "input", [Input.LEAVE, Input.PLACE_LOST, Input.EVICTION, Input.ERROR, Input.BUG]
)
def test_no_bad_news_is_ignored_while_there_is_a_lease(input):
    for phase in REGISTERED:
        assert {Action.WITHDRAW, Action.DROP_LEASE} & set(life.step(phase, input).actions)


def test_every_phase_can_be_reached():
    reached = {Phase.OUTSIDE}
    for _ in Phase:
        reached |= {after for before, _, after, _ in STEPS if before in reached}
    assert reached == set(Phase)


def test_the_readme_shows_this_machine():
    assert diagram.PAGE.read_text() == diagram.updated(), (
        "run python -m tests.protocol.life.diagram"
    )
