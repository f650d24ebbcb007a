"""`--in-process` and `from_env`, with workers that join but do not train."""

import signal

import attrs
import psutil
import pytest

from asyncrdzv import BlockingRendezvous, ConfigError, Rendezvous
from asyncrdzv._runtime import bridge, handle_of


def start(launchers, nnodes, nproc, name, *flags, conf=""):
    conf = f"--rdzv-conf=last_call=60,host={name},node_id={name},{conf}"
    flags = "--in-process", f"--nproc-per-node={nproc}", "--no-standby", conf, *flags
    launcher = launchers.start(nnodes, *flags)
    return launcher, launchers.workers(launcher, nproc)


def join(*workers):
    for worker in workers:
        worker.send("join()")
    return [tuple(worker.result()) for worker in workers]


def test_only_a_worker_that_crashes_is_replaced_until_no_restart_is_left(launchers):
    launcher, (healthy, first) = start(launchers, 1, 2, "a", "--max-restarts=2")
    assert join(healthy, first) == [(0, 2), (1, 2)]
    healthy.run("signal.signal(signal.SIGTERM, lambda *_: (print('saved'), sys.exit(143)))")

    first.send("fail('the cause')")
    [second] = launchers.workers(launcher)
    assert (second.local_rank, second.restarts) == (1, 1)
    assert join(healthy, second) == [(0, 2), (1, 2)]
    second.process.kill()
    [third] = launchers.workers(launcher)
    assert healthy.alive
    third.exit(1)

    assert launcher.status() == 1
    assert "saved" in launcher.output
    assert "the first failure: rank 1 (local rank 1, pid" in launcher.output
    assert launcher.output.endswith("RuntimeError: the cause\n")
    assert len(launchers.ever_started(launcher)) == 4


@pytest.mark.slow
@pytest.mark.parametrize("how", ["asleep", "stopped"])
def test_a_worker_that_was_left_out_is_killed_and_replaced(launchers, how):
    conf = "straggler_timeout=0.2" if how == "asleep" else "lease_ttl=3"
    launcher, (healthy, hung) = start(launchers, 1, 2, "a", "--max-restarts=1", conf=conf)
    join(healthy, hung)

    hung.send("time.sleep(600)") if how == "asleep" else hung.process.suspend()
    healthy.send("join()")

    [new] = launchers.workers(launcher)
    assert not hung.alive
    assert (new.run("join()"), healthy.result()) == ([1, 2], [0, 2])
    assert "left out" in launcher.output
    healthy.run("node.finish()")
    launchers.complete([healthy, new], launcher)


@pytest.mark.slow
def test_a_frozen_worker_that_is_all_that_the_job_has_is_left_alone(launchers):
    launcher, [worker] = start(launchers, 1, 1, "a", conf="lease_ttl=2")
    join(worker)

    worker.process.suspend()
    launchers.status_when(lambda status: not status.nodes)
    with pytest.raises(psutil.TimeoutExpired):
        worker.process.wait(1.5)  # The launcher looks twice a second.
    worker.process.resume()

    launchers.complete([worker], launcher)


def test_a_host_whose_node_is_evicted_leaves(launchers):
    launcher, workers = start(launchers, 1, 2, "a", "--max-restarts=5")
    join(*workers)

    bridge.block(launchers.job.evict("a-1"))
    workers[1].send("membership.changed(), join()")

    assert launcher.status() == 1
    assert "its node 'a-1' was evicted" in launcher.output
    assert len(launchers.ever_started(launcher)) == 2


def test_a_worker_that_fails_after_the_run_is_not_replaced(launchers):
    launcher, (saving, failing) = start(launchers, 1, 2, "a", "--max-restarts=5")
    join(saving, failing)
    failing.run("node.finish()")

    failing.end_with("fail('in the evaluation')")
    saving.exit(0)

    assert launcher.status() == 1
    assert launcher.output.endswith("RuntimeError: in the evaluation\n")
    assert len(launchers.ever_started(launcher)) == 2


def test_a_failed_health_check_after_a_crash_takes_the_host_out(launchers, tmp_path):
    flags = "--max-restarts=5", "--health-check=test ! -e fault"
    launcher, (healthy, crashing) = start(launchers, 1, 2, "a", *flags)
    (tmp_path / "fault").touch()

    crashing.process.send_signal(signal.SIGSEGV)

    assert launcher.status() == 1
    assert not healthy.alive
    assert launcher.output.endswith("was killed by SIGSEGV\n")
    assert [check.host for check in launchers.history().failed_checks] == ["a"]


@pytest.mark.parametrize("kind", [Rendezvous, BlockingRendezvous])
def test_from_env_names_what_is_missing_and_counts_hosts(kind, monkeypatch, url):
    monkeypatch.delenv("ASYNCRDZV_URL", raising=False)
    monkeypatch.setenv("ASYNCRDZV_RUN_ID", "job")
    with pytest.raises(ConfigError, match=r"needs ASYNCRDZV_URL, ASYNCRDZV_NNODES in .*in-process"):
        kind.from_env()
    assert kind.from_env(url=url, min_nodes=1).run_id == "job"

    variables = {"URL": url, "NNODES": " 2 : 4", "NODES_PER_HOST": "8"}
    variables["OPTIONS"] = '{"node_unit": 2, "lifeline": 7000, "node_id": "pod", "lease_ttl": 5}'
    for name, value in variables.items():
        monkeypatch.setenv(f"ASYNCRDZV_{name}", value)
    monkeypatch.setenv("LOCAL_RANK", "3")
    node = kind.from_env(lease_ttl=7)
    config = handle_of(node).config

    assert type(node) is kind
    assert attrs.astuple(config.settings)[:4] == (16, 32, 16, 8)
    assert (config.node_id, config.lifeline_port, config.lease_ttl) == ("pod-3", 7003, 7)
