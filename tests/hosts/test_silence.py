"""With `unreachable_timeout` a silent machine is out before its lease ends, and no other is."""

import signal
import time

import pytest

from tests.hosts.crew import LIFELINE
from tests.hosts.programs import agent, member, trainer

SETTINGS = {"unreachable_timeout": 1, "lifeline": LIFELINE}
#: Several times `unreachable_timeout`.
QUIET = 3.5


def form(crew, program=member, names="abc", started=""):
    """A round of `names`, in which each node is watched."""
    crew.start(program, sorted(set(names) - set(started)), 2, len(names), **SETTINGS)
    crew.world(names)
    for name in names:
        crew.watched(name, by=names.replace(name, ""))


def is_found(crew, victim, names="abc"):
    """Unplug it, and wait until the others have gone on."""
    since = time.monotonic()
    crew.site.unplug(crew[victim])
    return crew.world(names.replace(victim, ""), since=since)


@pytest.mark.parametrize("victim", ["a", "b", "c"], ids=["rank 0", "ordinary", "coordinator"])
def test_an_unplugged_host_is_out(crew, victim):
    crew.start(member, "c", 2, 3, **SETTINGS)
    crew.status(lambda status: status.coordinator == "c")
    form(crew, started="c")
    status = crew.status()
    assert (status.nodes[0].node_id, status.coordinator) == ("a", "c")
    for survivor in is_found(crew, victim):
        change = crew.journal.wait_for("change", node=survivor.node)
        assert (change.reason, change.nodes) == ("died", victim)


def test_training_goes_on_without_it_and_it_returns_when_plugged_in(crew):
    form(crew, trainer)
    before = crew.journal.wait_for("step", node="b").step
    assert all(each.step > before for each in is_found(crew, "a"))
    since = time.monotonic()
    crew.site.plug(crew["a"])
    assert len({each.step for each in crew.world("abc", since=since)}) == 1


def test_torchrun_takes_the_setting(crew):
    form(crew, agent)
    assert {each.rank for each in is_found(crew, "a")} == {0, 1}


@pytest.mark.slow
def test_a_process_that_is_stopped_or_holds_the_gil_stays(crew):
    form(crew, names="abcd")
    crew.nodes["a"].signal(signal.SIGSTOP)
    crew.nodes["c"].signal(signal.SIGUSR1)
    crew.journal.wait_for("released", node="c")
    crew.nodes["a"].signal(signal.SIGCONT)
    crew.stays("abcd", 1)
    assert not crew.journal.read("change")
    is_found(crew, "a", "abcd")


@pytest.mark.slow
def test_a_node_that_did_not_set_it_stays(crew):
    crew.start(member, "c", 2, 3, lifeline=LIFELINE)
    form(crew, started="c")
    with crew.site.unplug(crew["c"]):
        crew.stays("abc", QUIET)
    assert not crew.journal.read("change")


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["cut", "isolate"])
def test_nodes_that_still_reach_etcd_stay(crew, fault):
    form(crew)
    crew.site.cut(crew["a"], crew["b"]) if fault == "cut" else crew.site.isolate(crew["a"])
    crew.stays("abc", QUIET)
    assert not crew.journal.read("change")
    is_found(crew, "b")


@pytest.mark.slow
@pytest.mark.parametrize("cut", [False, True], ids=["alone", "with a cut link"])
@pytest.mark.parametrize("outage", ["kill", "pause"])
def test_an_outage_of_etcd_changes_no_round(crew, outage, cut):
    form(crew)
    [server] = crew.site.etcd.members
    getattr(server, outage)()
    if cut:
        crew.site.cut(crew["a"], crew["b"])
    time.sleep(QUIET)
    crew.site.etcd_host.call(server.restart if outage == "kill" else server.resume)
    crew.stays("abc", QUIET)
    assert not crew.journal.read("change")
    is_found(crew, "c")
