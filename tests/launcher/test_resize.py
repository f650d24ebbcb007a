"""`Job.resize`, for a job whose nodes are launchers."""

from asyncrdzv._runtime import bridge


def test_a_surplus_host_waits_as_a_spare_and_comes_back_with_no_restart(launchers):
    a, b = (launchers.start(2, f"--rdzv-conf=host={name},node_id={name}") for name in "ab")
    launchers.world(a, b)
    bridge.block(launchers.job.resize(min_nodes=1, max_nodes=1))
    launchers.world(a)
    launchers.status_when(lambda status: status.spares)
    bridge.block(launchers.job.resize(max_nodes=2))
    workers = launchers.world(a, b)
    assert [worker.restarts for worker in workers] == [0, 0]
    launchers.complete(workers, a, b)
    assert launchers.endings() == [("resized", ""), ("arrived", "b"), ("finished", "")]
