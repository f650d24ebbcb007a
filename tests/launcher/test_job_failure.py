"""A script that fails on every host ends the job, and one bad host does not."""

import signal

import pytest

from asyncrdzv._launcher.failure import Failure, Uncaught
from asyncrdzv._launcher.job_failure import all_by_themselves
from tests.launcher.test_in_process import join, start
from tests.launcher.test_restarting import has_reported, named
from tests.support import ROOT
from tests.torch.zygote import eventually

GLOO = "RuntimeError: [/pytorch/third_party/gloo/gloo/transport/tcp/pair.cc:544] Read error"
TYPO = "Traceback:\n    peer = gloo/2\nNameError: name 'gloo' is not defined"
THE_END = "a worker has failed on each of 2 hosts, and no restart is left, so job 'job' ends"


def cause(end):
    """`end` is a traceback or an exit code."""
    uncaught, status = (Uncaught(0, "", end), 1) if isinstance(end, str) else (None, end)
    fields = {"rank": 0, "local_rank": 0, "pid": 1, "how": "", "at": 0, "is_its_own": False}
    return Failure(**fields, uncaught=uncaught, status=status).cause


@pytest.mark.parametrize(
    ("ends", "verdict"),
    [
        ([TYPO, TYPO, "ValueError: another"], True),
        ([-signal.SIGKILL, 128 + signal.SIGKILL, -signal.SIGSEGV], True),
        ([2, 2, 2], True),
        ([TYPO, TYPO], None),
        ([TYPO, GLOO], False),
        ([TYPO, TYPO, f"{GLOO}\n\nDuring handling, another occurred:\n\nKeyError: 1"], False),
        ([TYPO, TYPO, "torch.distributed.DistBackendError: NCCL communicator was aborted"], False),
        ([TYPO, TYPO, -signal.SIGABRT], False),
        ([-signal.SIGTERM] * 3, False),
        ([None] * 3, False),
        ([-signal.SIGKILL, 1, 1], False),
        ([2, 1, 1], False),
    ],
)
def test_which_ends_of_three_hosts_are_the_scripts_fault(ends, verdict):
    assert all_by_themselves(list(map(cause, ends)), 3) is verdict


@pytest.mark.slow
def test_a_typo_costs_each_host_a_restart_and_then_ends_the_spare_too(launchers):
    a, b = (
        launchers.start("1:2", named(name), f"--max-restarts={most}")
        for name, most in (("a", 1), ("b", 9))
    )
    workers = launchers.world(a, b)
    spare = launchers.start("1:2", "--max-restarts=9")
    launchers.status_when(lambda status: status.spares)

    for worker in workers:
        worker.send("typo")
    workers = launchers.world(a, b)
    assert [worker.restarts for worker in workers] == [1, 1]
    for worker in workers:
        worker.send("typo")

    for launcher in (a, b, spare):
        assert launcher.status() == 1
        assert THE_END in launcher.output
        assert launcher.output.endswith("NameError: name 'typo' is not defined\n")

    mended = launchers.start(1)
    launchers.complete(launchers.world(mended), mended)


@pytest.mark.slow
def test_in_process_it_ends_the_hosts_that_meet_the_bug_in_a_later_round_too(launchers):
    a, [on_a] = start(launchers, "1:2", 1, "a")
    b, [on_b] = start(launchers, "1:2", 1, "b", "--max-restarts=9")
    join(on_a, on_b)
    spare, [waiting] = start(launchers, "1:2", 1, "c", "--max-restarts=9")
    waiting.send("join()")
    launchers.status_when(lambda status: status.spares)

    on_a.end_with("typo")
    assert on_b.run("membership.changed(), join()")[1] == [0, 2]
    on_b.send("typo")

    for launcher in (a, b, spare):
        assert launcher.status() == 1
        assert THE_END in launcher.output
        assert launcher.output.endswith("NameError: name 'typo' is not defined\n")


@pytest.mark.slow
@pytest.mark.parametrize("shell", [False, True])
def test_a_bad_host_leaves_alone_when_real_collectives_take_its_peer_down(launchers, shell):
    """A worker that catches the error exits with 1, as a shell around it would."""
    flags = "--no-standby", "--max-restarts=0"
    bad, good = (
        launchers.start("1:2", named(name), *flags, env={"PYTHONPATH": str(ROOT)}) for name in "ab"
    )
    workers = launchers.world(bad, good)
    dist = "__import__('torch').distributed"
    for worker in workers:
        worker.send(f"{dist}.init_process_group('gloo')")
    assert [worker.result() for worker in workers] == [None, None]
    good.send_signal(signal.SIGSTOP)  # So that the bad host is the first to report.

    barrier = f"{dist}.barrier()"
    catching = f"exec('try: ' + {barrier!r} + '\\nexcept Exception: os._exit(1)')"
    workers[1].send(catching if shell else barrier)
    workers[0].end_with("os._exit(1)" if shell else "fail('ECC error')")
    eventually(lambda: has_reported(launchers))
    good.send_signal(signal.SIGCONT)

    assert bad.status() == 1
    assert THE_END not in bad.output
    launchers.complete(launchers.world(good), good)


@pytest.mark.slow
def test_a_mistyped_module_ends_the_job_though_it_gives_no_traceback(launchers):
    options = {"script": ["-m", "trian"], "env": {"PYTHONPATH": str(ROOT)}}
    for launcher in [launchers.start("1:2", named(n), "--no-standby", **options) for n in "ab"]:
        assert launcher.status() == 1
        assert THE_END in launcher.output
