"""What each worker gets of the host's GPUs and CPUs, and of Kubeflow's variables."""

import os
import socket
import sys

import pytest

from asyncrdzv._launcher.numa import cpus_near
from asyncrdzv.errors import ConfigError
from tests.launcher.test_in_process import join


@pytest.fixture
def sysfs(tmp_path):
    """One socket with two NUMA nodes. Each has two caches of two cores, with two threads each."""
    files = {
        f"bus/pci/devices/{gpu}/local_cpulist": ["0-3,8-11", "4-7,12-15"][gpu == "c"]
        for gpu in "abc"
    }
    for cpu in range(16):
        core, pair = cpu % 8, cpu % 8 // 2 * 2
        files |= {
            f"devices/system/cpu/cpu{cpu}/topology/core_siblings_list": "0-15",
            f"devices/system/cpu/cpu{cpu}/topology/thread_siblings_list": f"{core},{core + 8}",
            f"devices/system/cpu/cpu{cpu}/cache/index3/shared_cpu_list": (
                f"{pair}-{pair + 1},{pair + 8}-{pair + 9}"
            ),
        }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    return tmp_path


@pytest.mark.parametrize(
    ("mode", "expected"),
    [
        ("node", "012389ab 012389ab 4567cde"),
        ("socket", "0123456789abcde 0123456789abcde 0123456789abcde"),
        ("exclusive", "0189 23ab 4567cde"),
        ("core-complex", "0189 23ab 45cd"),
    ],
)
def test_the_cpus_near_each_gpu(sysfs, mode, expected):
    found = cpus_near("abc", mode, set(range(15)), sysfs)
    assert " ".join("".join(f"{cpu:x}" for cpu in sorted(each)) for each in found) == expected
    with pytest.raises(ConfigError, match="leaves no CPU for GPU 2"):
        cpus_near("abc", mode, {0, 1}, sysfs)


def test_virtual_local_ranks_and_the_prefix_and_filters_of_teed_lines(launchers, tmp_path):
    flags = "--nproc=2", "--virtual-local-rank", "--tee=1", "--log-dir=logs"
    flags += "--log-line-prefix-template=${hostname}/${rank}: ", "--duplicate-stdout-filters=a,,b,c"
    launcher = launchers.start(1, *flags, env={"CUDA_VISIBLE_DEVICES": "5, 3"})
    workers = sorted(launchers.workers(launcher, 2), key=lambda worker: worker.env["RANK"])
    assert [(w.local_rank, w.env["CUDA_VISIBLE_DEVICES"]) for w in workers] == [(0, "5"), (0, "3")]
    workers[1].run(r"print('a\nb\na,b\nc')")
    launchers.complete(workers, launcher)

    prefix = f"{socket.gethostname()}/1: "
    assert f"{prefix}b\n" in launcher.output
    [copy] = tmp_path.glob("logs/*/attempt_0/filtered_stdout.log")
    assert copy.read_text() == f"{prefix}a,b\n{prefix}c\n"


def test_in_process_workers_get_the_ranks_of_kubeflows_hosts_and_not_its_rank(launchers):
    workers = []
    for name, node_rank in ("a", "1"), ("b", "0"):
        env = {"PET_NODE_RANK": node_rank, "RANK": node_rank, "WORLD_SIZE": "2"}
        env |= {"PET_MASTER_ADDR": "127.0.0.1", "PET_NPROC_PER_NODE": "2"}
        launcher = launchers.start(2, "--in-process", f"--rdzv-conf=host={name}", env=env)
        workers += launchers.workers(launcher, 2)

    assert not any(worker.env.keys() & {"RANK", "WORLD_SIZE"} for worker in workers)
    assert join(*workers) == [(2, 4), (3, 4), (0, 4), (1, 4)]


def test_a_worker_starts_on_its_cpus(launchers, tmp_path):
    cpu = max(os.sched_getaffinity(0))
    (tmp_path / "bound.py").write_text(
        "import sys\n"
        "from asyncrdzv._cli import main\n"
        "from asyncrdzv._launcher import launch\n"
        f"async def bind_cpus(mode, workers): return ({{{cpu}}},)\n"
        "launch.bind_cpus = bind_cpus\n"
        "sys.exit(main())"
    )
    launcher = launchers.start(1, "--numa-binding=node", run=[sys.executable, "bound.py", "run"])

    assert launchers.workers(launcher)[0].process.cpu_affinity() == [cpu]
    assert os.sched_getaffinity(launcher.pid) == os.sched_getaffinity(0)
