"""A run that has trained is never started over in silence, and a finished one can go on."""

import signal

import pytest

from asyncrdzv import StateLostError
from asyncrdzv._rendezvous import progress
from asyncrdzv.torch import ElasticState, run_elastic
from tests.torch.elastic.counter import all_say, counter, step, tell
from tests.torch.nodes import LONG, job, until_status, warnings_logged


def witness(*args, **options):
    """Joins only once a member has answered it, and so knows that the two ran at one time."""
    progress._ANSWER_SECONDS = LONG
    return counter(*args, **options)


def members_and_spares(start, url, spares, member_settings=None, spare_settings=None, **options):
    members = [start(counter, url, name, 2, 2, member_settings, **options) for name in "yz"]
    all_say(members)
    step(members, 3)
    waiting = [start(witness, url, name, 2, 2, spare_settings, **options) for name in spares]
    until_status(url, lambda status: len(status.spares) == len(spares))
    return members, waiting


def test_spares_keep_the_places_free_for_members_that_come_back(start, url):
    members, spares = members_and_spares(start, url, "ab", {"lease_ttl": 3})
    for member in members:
        member.signal(signal.SIGSTOP)
    until_status(url, lambda status: status.state == "absent")
    for member in members:
        member.signal(signal.SIGCONT)
    # They notice at the first commit that is not ahead of the news.
    tell(members, "await")
    assert all_say(members) in [(3, 2), (4, 2)]
    until_status(url, lambda status: len(status.spares) == 2)
    tell(members, "end")
    for spare in spares:
        result, warnings = spare.recv()
        assert result is None
        assert any("has none of its state" in warning for warning in warnings)


@pytest.mark.slow
def test_a_spare_makes_up_the_number_for_one_member_that_comes_back(start, url):
    (y, z), _ = members_and_spares(start, url, "ab", {"lease_ttl": 3})
    y.signal(signal.SIGSTOP)
    z.close()
    until_status(url, lambda status: status.state == "absent")
    y.signal(signal.SIGCONT)
    y.send("step")
    assert y.recv() == (3, 2)


@pytest.mark.slow_except("too few")
@pytest.mark.parametrize("names", ["ab", "a"], ids=["enough for a round", "too few"])
def test_spares_raise_if_nobody_comes_back(start, url, names):
    members, spares = members_and_spares(start, url, names, {"lease_ttl": 3}, {"join_timeout": 5})
    for member in members:
        member.close()
    for spare in spares:
        error, _ = spare.recv()
        assert isinstance(error, StateLostError)
        assert "at least commit 3" in str(error)


def test_spares_go_on_from_the_checkpoint_of_members_that_were_preempted(start, url, tmp_path):
    members, spares = members_and_spares(start, url, "ab", checkpoint_dir=tmp_path)
    for member in members:
        member.signal(signal.SIGTERM)
    tell(members, "step")
    assert all_say(spares) == (4, 2)


def test_nodes_that_start_after_every_holder_has_gone_begin_anew_with_a_warning(start, url):
    # The lease of the dead node is still there, so only the lack of an answer shows that it is.
    first = start(counter, url, "a", 1)
    first.recv()
    step([first], 2)
    asker = start(counter, url, "asker", 1)
    until_status(url, lambda status: status.spares)
    asker.signal(signal.SIGTERM)
    asker.recv()
    first.close()
    second = start(counter, url, "a", 1)
    assert second.recv() == (0, 1)
    second.send("end")
    _, warnings = second.recv()
    assert any("at least commit 2" in text and "to commit 0" in text for text in warnings)


def run_the_cell_twice(pipe, url, nodes):
    def train(membership, state):
        while state.commits < steps:
            state.commit()
        return state.commits, membership.world_size

    warnings, state, results = warnings_logged(), ElasticState(), []
    rendezvous = job(url, nodes)
    for steps in range(1, 9):
        results.append(run_elastic(job(url, nodes) if steps % 3 == 0 else rendezvous, train, state))
    return results, [text for text in warnings if "nothing left" in text]


@pytest.mark.parametrize("count", [1, 3])
def test_the_process_that_finished_a_run_can_train_on_at_once(start, url, count):
    for node in [start(run_the_cell_twice, url, count) for _ in range(count)]:
        assert node.recv() == ([(steps, count) for steps in range(1, 9)], [])
    assert start(counter, url, "late", count).recv()[0] is None


@pytest.mark.slow
def test_spares_that_go_back_to_a_checkpoint_give_both_counts(start, url, tmp_path):
    earlier = start(counter, f"{url}-earlier", "a", 1, checkpoint_dir=tmp_path)
    earlier.recv()
    step([earlier], 2)
    earlier.send("end")
    earlier.recv()
    members, spares = members_and_spares(
        start, url, "ab", {"lease_ttl": 3}, checkpoint_dir=tmp_path
    )
    for member in members:
        member.close()
    assert all_say(spares) == (2, 2)
    tell(spares, "end")
    for spare in spares:
        _, warnings = spare.recv()
        assert any("least commit 5" in text and "to commit 2" in text for text in warnings)
