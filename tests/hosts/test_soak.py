"""A few seconds of each part of `make soak` that needs hosts."""

import pytest

from tests.faults import on_hosts, training


@pytest.mark.slow
def test_faults_of_the_network_break_no_rule():
    deck = dict.fromkeys(["kill_node", "unplug", "cut_link", "firewall", "lose_packets"], 1)
    history, found = on_hosts.run(0, len(deck), deck)
    assert found == []
    assert {each["kind"] for each in history if each["op"] == "fault"} == set(deck)


@pytest.mark.slow
def test_training_under_faults_ends_with_undisturbed_weights():
    history, found = training.run(0, 3, {"kill": 1, "unplug": 1, "flip_a_bit": 1})
    assert found == []
    assert {len(each["roster"]) for each in history if each["op"] == "round"} >= {3, 4}
