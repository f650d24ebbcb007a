"""Real torchrun agents: signals, deaths and failed workers."""

# ruff: noqa: F811
import contextlib
import signal

import pytest

import asyncrdzv
from asyncrdzv._runtime import bridge
from tests.torch.torchrun.agents import agents, zygote  # noqa: F401
from tests.torch.zygote import eventually

#: Makes an agent die in the first round of three nodes, if it has the given rank there.
DIE_WHILE_ASSIGNING = """
import os, signal
from torch.distributed.elastic.agent.server import SimpleElasticAgent
assign = SimpleElasticAgent._assign_worker_ranks
def assign_or_die(self, store, rank, world_size, spec):
    if world_size == 3 and rank == {rank}:
        os.kill(os.getpid(), signal.SIGKILL)
    return assign(self, store, rank, world_size, spec)
SimpleElasticAgent._assign_worker_ranks = assign_or_die
"""
SHORT_EXIT_BARRIER = """
from torch.distributed.elastic.agent.server import SimpleElasticAgent
barrier = SimpleElasticAgent._exit_barrier
def short_barrier(self):
    self._exit_barrier_timeout = 0.5
    barrier(self)
SimpleElasticAgent._exit_barrier = short_barrier
"""
TALKATIVE = """
import logging
logging.getLogger("torch.distributed.elastic.agent.server.api").setLevel("INFO")
"""
#: A first round waits for all the nodes, however slowly they start.
GATHER = "last_call=60"


@contextlib.contextmanager
def stopped(*nodes):
    """Lets several things happen between two looks of these agents."""
    for node in nodes:
        node.send_signal(signal.SIGSTOP)
    yield
    for node in nodes:
        node.send_signal(signal.SIGCONT)


@pytest.mark.slow_except("9-first")
@pytest.mark.parametrize("victim", ["first", pytest.param("last", marks=pytest.mark.slow)])
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM, signal.SIGINT])
def test_the_others_carry_on_after_a_signal_and_the_agent_can_come_back(agents, number, victim):
    # The first is alone at the start, so it is rank 0 and the coordinator.
    nodes = [agents.start("1:3", conf="last_call=0.2")]
    agents.world(*nodes)
    nodes += [agents.start("1:3", conf="last_call=0.2") for _ in range(2)]
    agents.world(*nodes)

    gone = nodes.pop(0 if victim == "first" else -1)
    gone.send_signal(number)
    agents.world(*nodes)
    assert gone.wait() != 0

    nodes.append(agents.start("1:3", conf="last_call=0.2"))
    workers = agents.world(*nodes)
    assert [worker.restarts for worker in workers] == [0, 0, 0]
    agents.complete(workers, *nodes)


def test_a_job_of_fixed_size_waits_for_a_replacement(agents):
    survivor, victim = agents.start(2), agents.start(2)
    worker, _ = agents.world(survivor, victim)

    with stopped(survivor):
        victim.send_signal(signal.SIGTERM)
        victim.wait()
        worker.exit(1)

    replacement = agents.start(2)
    agents.complete(agents.world(survivor, replacement), survivor, replacement)


def test_workers_that_fail_because_a_node_died_cost_no_restart(agents):
    *survivors, victim = nodes = [agents.start("2:3", conf=GATHER) for _ in range(3)]
    workers = agents.world(*nodes)

    with stopped(*survivors):
        victim.send_signal(signal.SIGKILL)
        for worker in workers:
            worker.exit(1)

    workers = agents.world(*survivors)
    assert [worker.restarts for worker in workers] == [0, 0]
    agents.complete(workers, *survivors)


@pytest.mark.slow
def test_a_signalled_agent_whose_workers_end_slowly_costs_no_restart(agents):
    survivor = agents.start("1:2", conf=GATHER)
    slow = agents.start("1:2", conf=GATHER, env={"IGNORE_SIGTERM": "1"})
    workers = agents.world(survivor, slow)

    slow.send_signal(signal.SIGTERM)
    slow.wait_for_output("closing signal SIGTERM")
    workers[0].exit(1)
    survivor.wait_for_output("another node is stopping")
    workers[1].exit(0)

    agents.complete(agents.world(survivor), survivor)


@pytest.mark.slow
def test_without_the_lifeline_a_death_still_costs_no_restart(agents):
    conf = f"lifeline=false,lease_ttl=4,{GATHER}"
    survivor, victim = (agents.start("1:2", conf=conf) for _ in range(2))
    workers = agents.world(survivor, victim)

    victim.send_signal(signal.SIGKILL)
    workers[0].exit(1)

    agents.complete(agents.world(survivor), survivor)


@pytest.mark.slow
def test_a_frozen_agent_is_left_out_and_joins_again_when_it_wakes(agents):
    nodes = [agents.start("1:2", conf=GATHER), agents.start("1:2", conf="lease_ttl=4," + GATHER)]
    agents.world(*nodes)

    with stopped(nodes[1]):
        agents.world(nodes[0])

    agents.complete(agents.world(*nodes), *nodes)


@pytest.mark.parametrize("rank", [0, 2])
def test_the_rest_regroup_when_a_second_agent_dies_while_they_assign_ranks(agents, rank):
    prelude = DIE_WHILE_ASSIGNING.format(rank=rank)
    nodes = [agents.start("2:4", conf=GATHER, prelude=prelude) for _ in range(4)]
    workers = agents.world(*nodes)
    by_rank = {worker.rank: node for worker, node in zip(workers, nodes, strict=True)}

    by_rank.pop(3).send_signal(signal.SIGKILL)
    assert by_rank.pop(rank).wait() == -signal.SIGKILL

    workers = agents.world(*by_rank.values())
    assert all("ended before workers started" in node.output for node in by_rank.values())
    agents.complete(workers, *by_rank.values())


@pytest.mark.slow
def test_the_job_stays_open_when_one_agent_runs_out_of_restarts(agents):
    flaky, sound = (agents.start("1:2", conf=GATHER, max_restarts=1) for _ in range(2))
    agents.world(flaky, sound)[0].exit(1)
    workers = agents.world(flaky, sound)
    assert [worker.restarts for worker in workers] == [1, 0]

    with stopped(sound):
        workers[0].exit(1)
        assert flaky.wait() == 1
        workers[1].exit(1)
    assert "ChildFailedError" in flaky.output
    [alone] = agents.world(sound)
    assert alone.restarts == 0

    newcomer = agents.start("1:2", conf=GATHER)
    agents.complete(agents.world(sound, newcomer), sound, newcomer)


def test_a_bug_on_every_node_ends_a_job_of_fixed_size_on_every_node(agents):
    nodes = [agents.start(3) for _ in range(3)]
    workers = agents.world(*nodes)

    with stopped(*nodes):
        for worker in workers:
            worker.exit(1)

    assert [node.wait() for node in nodes] == [1, 1, 1]
    assert all("ChildFailedError" in node.output for node in nodes)


@pytest.mark.slow
def test_a_broken_exit_barrier_does_not_finish_the_run(agents):
    done, failing = (agents.start(2, max_restarts=1, prelude=TALKATIVE) for _ in range(2))
    workers = agents.world(done, failing)
    spare = agents.start(2)
    agents.wait_for_spares(1)

    workers[0].exit(0)
    done.wait_for_output("Local worker group finished")
    workers[1].exit(1)

    assert done.wait() == 0
    agents.complete(agents.world(failing, spare), failing, spare)


@pytest.mark.slow
def test_an_agent_at_the_exit_barrier_does_not_wait_for_one_that_was_signalled(agents):
    done, busy = (agents.start(2, prelude=TALKATIVE) for _ in range(2))
    agents.world(done, busy)[0].exit(0)
    done.wait_for_output("Local worker group finished")

    busy.send_signal(signal.SIGTERM)

    assert done.wait() == 0
    assert "StaleRoundError" in done.output


@pytest.mark.slow
@pytest.mark.parametrize("status", [0, 1])
def test_workers_that_outlast_the_exit_barrier_are_not_restarted(agents, status):
    quick, slow = agents.start(2, prelude=SHORT_EXIT_BARRIER), agents.start(2)
    workers = agents.world(quick, slow)
    spare = agents.start(2)
    agents.wait_for_spares(1)

    agents.complete(workers[:1], quick)
    eventually(lambda: agents.status().state == "outdated")
    workers[1].exit(status)

    assert slow.wait() == status
    assert len(agents.workers_of(slow)) == 1
    if status == 0:
        assert spare.wait() == 0
    else:
        assert agents.status().state != "finished"


def test_an_operator_can_evict_an_agent_and_finish_the_job(agents):
    kept, evicted = (agents.start("1:2", conf=f"node_id={name},{GATHER}") for name in "ab")
    agents.world(kept, evicted)
    job = asyncrdzv.Job(agents.url, "job")

    bridge.block(job.evict("b"))
    assert evicted.wait() == 1
    assert "RendezvousClosedError" in evicted.output
    [worker] = agents.world(kept)

    bridge.block(job.finish())
    assert kept.wait() == 0
    assert not worker.alive


def test_a_drained_agent_leaves_as_on_sigterm_and_the_history_says_so(agents):
    stays, leaves = agents.start("1:2"), agents.start("1:2", conf="node_id=leaves")
    _, worker = agents.world(stays, leaves)
    observer = asyncrdzv.Job(agents.url, "job")
    bridge.block(observer.drain("leaves"))
    leaves.wait()
    assert not worker.alive
    agents.complete(agents.world(stays), stays)
    (ending,) = bridge.block(observer.history()).rounds[-2].endings
    assert (ending.reason, ending.node_id) == ("drained", "leaves")
