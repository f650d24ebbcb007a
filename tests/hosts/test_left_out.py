"""A host that reaches etcd but not its peers is left out, and comes back once healed."""

import signal
import time

import pytest

from tests.hosts.crew import LEFT_OUT, LIFELINE
from tests.hosts.programs import agent, summer, trainer
from tests.support import python

#: For collectives that a test has to wait out.
TIMEOUT = 4
#: Longer than the check of the connections, so that a node that came back too soon would show.
QUIET = 3

both_launchers = pytest.mark.parametrize("program", [trainer, agent])


def is_told(crew, name, unreachable):
    warning = crew.journal.wait_for("warning", node=name, matching=LEFT_OUT)
    assert any(crew[other].address in warning.text for other in unreachable), warning.text


def shown_status(crew):
    command = "-m", "asyncrdzv._cli", "status", "job", "--url", crew.site.url
    return crew.site.etcd_host.call(python, *command).stdout


def stay_until_healed(crew, fault, stayed, everyone):
    """Those that stayed train undisturbed, and the next round is the one that has everyone."""
    without, since = crew.status().round, time.monotonic()
    crew.stays(stayed, QUIET)
    for name in stayed:
        crew.journal.wait_for("step", node=name, since=since)
    fault.heal()
    entries = crew.world(everyone, since=since)
    assert crew.status().round == without + 1, str(crew.journal)
    return entries


@pytest.mark.slow
@both_launchers
def test_a_firewalled_newcomer(crew, program):
    crew.start(program, "ab", 2, 3, last_call=0)
    crew.world("ab")
    fault, since = crew.site.firewall(crew["c"]), time.monotonic()
    crew.start(program, "c", 2, 3, last_call=0)
    is_told(crew, "c", "ab")
    crew.world("ab", since=since)
    [row] = (line for line in shown_status(crew).splitlines() if "left out" in line)
    assert (row.split()[:2], row.split()[-1]) == (["-", "c"], "unreachable")
    stay_until_healed(crew, fault, "ab", "abc")
    assert "left out" not in shown_status(crew)


@pytest.mark.slow
@pytest.mark.parametrize(("program", "victim"), [(trainer, "a"), (trainer, "c"), (agent, "a")])
def test_a_host_that_is_cut_from_its_peers_in_mid_run(crew, program, victim):
    others = "abc".replace(victim, "")
    crew.start(program, "abc", 2, 3, timeout=TIMEOUT)
    crew.world("abc")
    fault = crew.site.isolate(crew[victim])
    is_told(crew, victim, others)
    crew.world(others)
    stay_until_healed(crew, fault, others, "abc")


@pytest.mark.slow
@both_launchers
def test_one_cut_link_of_three_costs_one_of_its_ends(crew, program):
    crew.start(program, "abc", 2, 3, timeout=TIMEOUT)
    crew.world("abc")
    fault, since = crew.site.cut(crew["a"], crew["b"]), time.monotonic()
    stayed = crew.journal.wait_for("round", node="c", since=since).names
    assert stayed in ("ac", "bc")
    crew.world(stayed)
    is_told(crew, "b" if stayed == "ac" else "a", stayed[0])
    stay_until_healed(crew, fault, stayed, "abc")


@pytest.mark.slow
@both_launchers
def test_two_newcomers_do_not_outvote_the_member_that_holds_the_state(crew, program):
    crew.start(program, "z", 1, 3, last_call=0.5)
    crew.world("z")
    fault = crew.site.isolate(crew["z"])
    # While the coordinator is stopped, both newcomers get in line for the same round.
    crew.nodes["z"].signal(signal.SIGSTOP)
    crew.start(program, "ab", 1, 3, last_call=0.5)
    crew.status(lambda status: len(status.spares) == 2)
    since = time.monotonic()
    crew.nodes["z"].signal(signal.SIGCONT)
    is_told(crew, "a", "z")
    is_told(crew, "b", "z")
    crew.world("z", since=since)
    crew.stays("z", QUIET)
    assert {each.names for each in crew.journal.read("round")} == {"z"}
    fault.heal()
    entries = crew.world("abz")
    if program is trainer:
        assert {each.origin for each in entries} == {"z"}


@pytest.mark.slow
def test_process_group_raises_on_every_rank_of_such_a_round(crew):
    fault = crew.site.isolate(crew["c"])
    crew.start(summer, "abc", 2, 3)
    for name in "abc":
        assert crew.journal.wait_for("stale", node=name).round == 1
    is_told(crew, "c", "ab")
    assert [each.total for each in crew.world("ab")] == [2, 2]
    fault.heal()
    assert [each.total for each in crew.world("abc")] == [3, 3, 3]


@pytest.mark.slow
@both_launchers
def test_a_blocked_or_disabled_lifeline_drops_nobody(crew, program):
    crew.site.firewall(crew["a"], LIFELINE)
    crew.start(program, "ab", 2, 3, lifeline=LIFELINE)
    crew.start(program, "c", 2, 3, lifeline=False)
    crew.world("abc")
    crew.stays("abc", QUIET)
    assert crew.status().round == 1
    assert not crew.journal.read("warning", matching=LEFT_OUT)


@pytest.mark.slow
def test_a_host_whose_newcomers_keep_dying_is_held_back(crew):
    crew.start(trainer, "ab", 2, 3, last_call=0)
    crew.world("ab")
    for _ in range(2):
        assert not crew.journal.read("warning", matching="held back")
        since = time.monotonic()
        # The short lease is for a death that comes before the lifeline is connected.
        crew.start(trainer, "c", 2, 3, last_call=0, crashes=True, lease_ttl=5)
        crash = crew.journal.wait_for("round", node="c", since=since)
        crew.world("ab", since=crash.time)
    since = time.monotonic()
    crew.start(trainer, "c", 2, 3, last_call=0)
    crew.journal.wait_for("warning", matching="held back")
    assert min(each.time for each in crew.world("abc", since=since)) - crash.time >= 5
