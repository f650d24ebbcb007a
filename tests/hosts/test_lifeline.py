"""The lifeline holds between hosts. Leases are huge, so it alone can have found these deaths."""

import signal
import time

import pytest

from tests.hosts.crew import LIFELINE
from tests.hosts.programs import member

#: Longer than the pause between the lifeline's keep-alives.
FORGETS_AFTER = 4


@pytest.mark.parametrize("victims", ["abc", "def"])
def test_three_neighbours_that_die_together_are_found(crew, victims):
    names = "abcdefgh"
    survivors = names.replace(victims, "")
    crew.start(member, names, 2, len(names), lifeline=LIFELINE)
    assert [each.rank for each in crew.world(names)] == list(range(len(names)))
    for victim in victims:
        crew.watched(victim, by=survivors)
    for number in (signal.SIGSTOP, signal.SIGKILL):  # So that none sees another die.
        for victim in victims:
            crew.nodes[victim].signal(number)
    crew.world(survivors)


@pytest.mark.slow
def test_a_kill_is_found_behind_a_firewall_that_forgets_idle_connections(crew):
    crew.site.forget_idle(FORGETS_AFTER)
    crew.start(member, "abc", 2, 3, lifeline=LIFELINE)
    crew.world("abc")
    crew.watched("c", by="ab")
    time.sleep(FORGETS_AFTER + 2)
    crew.nodes["c"].signal(signal.SIGKILL)
    crew.world("ab")
    assert crew.journal.wait_for("change", node="a").reason == "died"
