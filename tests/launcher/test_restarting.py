"""The launcher of an unchanged script: rounds, restarts, spares, and what the history says."""

import signal

import pytest

from asyncrdzv._runtime import bridge
from tests.support import Raw, python
from tests.torch.zygote import eventually


def named(host, more=""):
    """A first round waits for all the hosts, however slowly they start."""
    return f"--rdzv-conf=last_call=60,host={host},node_id={host},{more}"


@pytest.mark.slow
def test_hosts_of_different_sizes_get_consecutive_ranks_and_a_spare_ends_with_them(launchers):
    big = launchers.start(2, named("a"), "--nproc_per_node", "2")
    small = launchers.start(2, named("b"), "--role=critic")
    workers = launchers.workers(big, 2) + launchers.workers(small)
    spare = launchers.start(2)
    launchers.status_when(lambda status: status.spares)

    names = "RANK", "WORLD_SIZE", "GROUP_RANK", "ROLE_RANK", "ROLE_WORLD_SIZE", "LOCAL_WORLD_SIZE"
    places = ["".join(worker.env[name] for name in names) for worker in workers]
    assert places == ["030022", "130122", "231011"]
    assert len({(w.env["MASTER_ADDR"], w.env["MASTER_PORT"]) for w in workers}) == 1
    launchers.complete(workers, big, small, spare)
    assert not launchers.ever_started(spare)
    assert launchers.endings() == [("finished", "")]


def test_a_death_an_arrival_and_a_drain_cost_no_restart_and_the_history_names_them(launchers):
    stays, dies = (launchers.start("1:2", named(name)) for name in "ab")
    launchers.world(stays, dies)

    dies.kill()
    launchers.world(stays)
    comes = launchers.start("1:2", named("c"))
    _, drained = launchers.world(stays, comes)
    drained.run("signal.signal(signal.SIGTERM, lambda *_: (print('saved'), sys.exit(0)))")
    bridge.block(launchers.job.drain("c"))

    assert comes.status() == 143
    assert "saved" in comes.output
    [worker] = launchers.world(stays)
    assert worker.restarts == 0
    assert "'b' (rank 1) died" in stays.output
    assert "'c' (rank 1) died" not in stays.output
    launchers.complete([worker], stays)
    assert launchers.endings() == [
        ("died", "b"),
        ("arrived", "c"),
        ("drained", "c"),
        ("finished", ""),
    ]


@pytest.mark.slow
def test_a_host_pays_for_its_own_failures_and_the_job_goes_on_when_it_gives_up(launchers):
    flaky, sound = (launchers.start("1:2", named(name), "--max-restarts=1") for name in "ab")
    launchers.world(flaky, sound)[0].process.kill()
    workers = launchers.world(flaky, sound)
    assert [worker.restarts for worker in workers] == [1, 0]

    workers[0].send("fail('bad batch')")
    eventually(lambda: has_reported(launchers))
    workers[1].send("fail('Connection closed by peer')")

    assert flaky.status() == 1
    launchers.complete(launchers.world(sound), sound)
    first, second, _ = (past.endings[0] for past in launchers.history().rounds)
    assert (first.reason, first.host, second.reason, second.host) == ("died", "a", "error", "a")
    assert first.detail == "the worker of rank 0 was killed by SIGKILL"
    assert second.detail == "the worker of rank 0 exited with 1: RuntimeError: bad batch"


@pytest.mark.slow
def test_a_bug_ends_every_host_of_a_fixed_job_with_the_first_traceback_last(launchers):
    a, b = (launchers.start(2, named(name), "--nproc-per-node=2") for name in "ab")
    on_a, on_b = launchers.workers(a, 2), launchers.workers(b, 2)
    # The culprit is slow to exit, so that the first to end is one that it has taken down.
    on_b[1].run("__import__('atexit').register(time.sleep, 60)")
    on_a[1].run("signal.signal(signal.SIGTERM, lambda *_: (print('noise'), sys.exit(1)))")
    on_b[1].send("fail('the cause')")
    b.wait_for_output("RuntimeError: the cause")
    a.send_signal(signal.SIGSTOP)
    on_a[0].end_with("fail('an effect')")
    on_b[0].end_with("fail('an effect')")
    eventually(lambda: not on_b[1].alive or has_reported(launchers))
    a.send_signal(signal.SIGCONT)

    assert (a.status(), b.status()) == (1, 1)
    for launcher in (a, b):
        last_words = launcher.output.rpartition("asyncrdzv: a worker has failed")[2]
        assert "the first failure: rank 3 (local rank 1, pid" in last_words
        assert last_words.endswith("raise RuntimeError(text)\nRuntimeError: the cause\n")


def has_reported(launchers):
    keys = bridge.block(Raw(launchers.url).list("jobs/job/rounds/"))
    return any("failure/first" in key for key in keys)


def test_an_operator_can_evict_a_host_and_finish_the_job(launchers):
    kept, evicted = (launchers.start("1:2", named(name)) for name in "ab")
    launchers.world(kept, evicted)

    bridge.block(launchers.job.evict("b"))
    assert evicted.status() == 1
    assert "an operator has evicted it" in evicted.output.splitlines()[-1]
    [worker] = launchers.world(kept)

    bridge.block(launchers.job.finish())
    assert kept.status() == 0
    assert not worker.alive


@pytest.mark.slow
def test_a_host_that_fails_its_health_check_stays_out_and_the_history_says_so(launchers, tmp_path):
    check = "--health-check=echo run >> checks; ! cat fault 2>/dev/null"
    sound, sick = launchers.start("1:2", named("a")), launchers.start("1:2", named("b"), check)
    workers = launchers.world(sound, sick)
    assert (tmp_path / "checks").read_text() == "run\n"

    (tmp_path / "fault").write_text("Xid 79 \x1b[2J")
    workers[1].process.kill()
    assert sick.status() == 1
    assert "Xid 79" in sick.output
    [worker] = launchers.world(sound)
    slow = launchers.start(
        "1:2", named("c"), "--health-check=sleep 600", "--health-check-timeout=0.1"
    )
    assert slow.status() == 1
    assert worker.alive
    assert not launchers.ever_started(slow)

    left_out = bridge.block(launchers.job.status()).left_out
    assert [(each.host, each.reason) for each in left_out] == [(h, "unhealthy") for h in "bc"]
    history = launchers.history()
    assert launchers.endings() == [("unhealthy", "b")]
    assert [(check.host, check.detail) for check in history.failed_checks] == [
        ("b", "the health check exited with 1:\nXid 79 \x1b[2J"),
        ("c", "the health check did not end within 0.1 s"),
    ]
    shown = python("-m", "asyncrdzv._cli", "history", "job", "--url", launchers.url).stdout
    assert "c failed its health check, and stayed out" in shown
    assert "\x1b" not in shown + sick.output


def test_output_goes_to_files_and_to_the_console_as_asked(launchers, tmp_path):
    flags = "--nproc-per-node=3", "--log-dir=logs", "-t", "0:3,2:1", "-r", "1:1"
    launcher = launchers.start(1, *flags, "--local-ranks-filter=0,1")
    workers = launchers.workers(launcher, 3)
    for n, worker in enumerate(workers):
        worker.run(f"print('out{n}'), print('err{n}', file=sys.stderr, end='')")
    launcher.wait_for_output("[default0]:out0\n")
    launchers.complete(workers, launcher)

    [attempt] = tmp_path.glob("logs/job_*/attempt_0")
    files = {str(p.relative_to(attempt)): p.read_text() for p in attempt.glob("*/*")}
    assert files == {
        "0/stdout.log": "out0\n",
        "0/stderr.log": "err0",
        "1/stdout.log": "out1\n",
        "2/stdout.log": "out2\n",
    }
    assert "[default0]:err0\n" in launcher.output
    assert "err1" in launcher.output
    assert not any(text in launcher.output for text in ("out1", "out2", "err2"))
