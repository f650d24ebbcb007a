"""Real torchrun agents: starting, growing, finishing, and what users are told."""

# ruff: noqa: F811
import signal
import socket
import time
from datetime import timedelta

import psutil
import pytest
from torch.distributed import TCPStore

from tests.torch.torchrun.agents import agents, zygote  # noqa: F401


def connect(worker):
    return TCPStore(*worker.master, timeout=timedelta(seconds=60))


@pytest.mark.slow
def test_nodes_with_several_workers_get_one_world(agents):
    nodes = [agents.start(2, nproc=2), agents.start(2, nproc=3)]
    workers = agents.world(*nodes)

    for worker in workers:
        assert worker.env["MASTER_ADDR"] == "127.0.0.1"
        assert worker.env["TORCHELASTIC_USE_AGENT_STORE"] == "True"
        assert worker.env["TORCHELASTIC_RUN_ID"] == "job"
    agents.complete(workers, *nodes)
    assert "Traceback" not in agents.outputs()
    assert "--max-restarts" not in agents.outputs()
    assert "--rdzv-id" not in agents.outputs()


def test_a_restart_never_reads_the_keys_of_the_last_attempt(agents):
    node = agents.start(1, max_restarts=1)
    [first] = agents.world(node)
    store = connect(first)
    store.set("attempt", "first")
    assert store.check(["attempt"])

    first.exit(1)
    [second] = agents.world(node)

    assert second.restarts == 1
    assert not connect(second).check(["attempt"])
    agents.complete([second], node)


def test_a_late_agent_joins_and_one_beyond_max_waits_for_a_death(agents):
    first = agents.start("1:2", conf="last_call=0")
    agents.world(first)
    late = agents.start("1:2", conf="last_call=0")
    before = agents.world(first, late)

    spare = agents.start("1:2", conf="last_call=0")
    agents.wait_for_spares(1)
    idle = agents.start("1:2", conf="last_call=0")
    agents.wait_for_spares(2)
    idle.send_signal(signal.SIGINT)
    agents.wait_for_spares(1)
    assert all(worker.alive for worker in before)
    assert agents.status().round == 2

    late.send_signal(signal.SIGKILL)
    after = agents.world(first, spare)
    assert [worker.restarts for worker in after] == [0, 0]
    agents.complete(after, first, spare)


def test_a_spare_exits_with_0_when_the_job_finishes_without_it(agents):
    nodes = [agents.start(2), agents.start(2)]
    workers = agents.world(*nodes)
    spare = agents.start(2)
    agents.wait_for_spares(1)

    agents.complete(workers, *nodes, spare)

    assert [len(agents.workers_of(node)) for node in (*nodes, spare)] == [1, 1, 0]
    assert "has finished" in spare.output


def test_an_agent_that_comes_within_linger_does_not_run_the_job_again(agents):
    node = agents.start(1, conf="linger=600")
    agents.complete(agents.world(node), node)

    late = agents.start(1, conf="linger=600")

    assert late.wait() == 0
    assert agents.workers_of(late) == []


@pytest.mark.slow
def test_the_same_id_runs_again_also_after_every_agent_was_killed(agents):
    def start():
        nodes = [agents.start(2, conf="lease_ttl=4") for _ in range(2)]
        return nodes, agents.world(*nodes)

    nodes, workers = start()
    agents.complete(workers, *nodes)

    nodes, _ = start()
    # Stopped first, so that neither can report the other's death.
    for number in (signal.SIGSTOP, signal.SIGKILL):
        for node in nodes:
            node.send_signal(number)

    nodes, workers = start()
    agents.complete(workers, *nodes)


@pytest.mark.slow
def test_four_jobs_start_at_once_on_one_machine(agents):
    jobs = [[agents.start(2, rdzv_id=f"job{job}") for _ in range(2)] for job in range(4)]
    worlds = [agents.world(*nodes) for nodes in jobs]

    for number, workers in enumerate(worlds):
        assert connect(workers[0]).add("jobs", 1) == 1, f"job {number} shares its store"
    for workers, nodes in zip(worlds, jobs, strict=True):
        agents.complete(workers, *nodes)


@pytest.mark.slow
def test_too_few_nodes_is_an_error_at_the_timeout_that_says_who_is_there(agents):
    patient = agents.start(3, conf="node_id=patient")
    agents.wait_for_spares(1)
    began = time.monotonic()
    hasty = agents.start(3, conf="node_id=hasty,join_timeout=2")

    assert hasty.wait() == 1
    assert time.monotonic() - began >= 2
    [error] = [line for line in hasty.output.splitlines() if "RendezvousTimeoutError: " in line]
    assert "2 of 3 nodes after 2 s" in error
    assert "patient" in error
    assert "hasty" in error
    assert patient.poll() is None


@pytest.mark.slow
def test_an_etcd_that_does_not_answer_is_named(agents):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unused.getsockname()[1]}"
        node = agents.start(1, rdzv_endpoint=address, conf="timeout=1")

        assert node.wait() == 1
    [error] = [line for line in node.output.splitlines() if "RendezvousConnectionError: " in line]
    assert address in error


@pytest.mark.slow_except("success")
@pytest.mark.parametrize("ending", ["success", "signal"])
def test_one_node_with_no_endpoint_runs_its_own_etcd(agents, ending):
    node = agents.start(1, nproc=2, rdzv_endpoint=None, rdzv_id=None)
    workers = agents.world(node)
    children = psutil.Process(node.pid).children(recursive=True)
    [etcd] = [child for child in children if child.name() == "etcd"]

    if ending == "success":
        agents.complete(workers, node)
    else:
        node.send_signal(signal.SIGTERM)
        node.wait()

    assert not etcd.is_running()
    assert "--rdzv-id" not in node.output
    assert "could not tell etcd" not in node.output


def test_risky_flags_get_warnings(agents):
    careless = agents.start("1:2", rdzv_id=None, conf="last_call=0")
    careful = agents.start("1:2", max_restarts=1, conf="last_call=0")
    for node in (careless, careful):
        agents.complete(agents.world(node), node)

    assert "will join any other job" in careless.output
    assert "will exit at the first failure of its own workers" in careless.output
    assert "--rdzv-id" not in careful.output
    assert "--max-restarts" not in careful.output


@pytest.mark.slow
def test_torchs_own_switches_are_followed(agents):
    env = {
        "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1",
        "TORCH_ELASTIC_WORKER_IDENTICAL": "1",
        "LOGLEVEL": "INFO",
    }
    nodes = [agents.start(2, env=env, local_addr="localhost") for _ in range(2)]
    workers = agents.world(*nodes)

    assert workers[0].env["TORCHELASTIC_USE_AGENT_STORE"] == "False"
    assert workers[0].env["MASTER_ADDR"] == "localhost"
    agents.complete(workers, *nodes)
    assert "INFO asyncrdzv: " in nodes[0].output
