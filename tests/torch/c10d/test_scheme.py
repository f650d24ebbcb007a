"""`init_process_group(init_method="etcd://...")`, with gloo, a process a rank."""

# ruff: noqa: F811
import itertools
import signal
from datetime import timedelta
from urllib.parse import quote

import pytest
import torch.distributed as dist
import trustme

import asyncrdzv.torch
from asyncrdzv._local import custom_etcd
from asyncrdzv._runtime import bridge
from tests.torch.torchrun.agents import zygote  # noqa: F401
from tests.torch.zygote import eventually

PRELUDE = """
import gc, signal, sys
import torch, torch.distributed as dist
import asyncrdzv.torch

def run(url=sys.argv[1], **arguments):
    dist.init_process_group("gloo", init_method=url, **arguments)
    gc.collect()
    total = torch.tensor(dist.get_rank() + 1)
    dist.all_reduce(total, group=dist.new_group())
    print(f"rank {dist.get_rank()} of {dist.get_world_size()}: {total}")
    dist.destroy_process_group()
"""


@pytest.fixture
def start(zygote, tmp_path, url):
    started = []
    numbers = itertools.count()

    def start(code, url=url):
        started.append(zygote.start(PRELUDE + code, url, stem=tmp_path / f"rank{next(numbers)}"))
        return started[-1]

    yield start
    for process in started:
        process.send_signal(signal.SIGKILL)
        process.wait()


def results(processes):
    for process in processes:
        assert process.wait() == 0, process.output
        assert "Traceback" not in process.output
    return [
        [line for line in process.output.splitlines() if line.startswith("rank ")]
        for process in processes
    ]


def wait_for_registered(url, count):
    job = asyncrdzv.Job(url, "init_process_group")
    eventually(lambda: len(bridge.block(job.status()).spares) == count)


@pytest.mark.slow
def test_given_ranks_are_kept(start):
    processes = [start(f"run(rank={rank}, world_size=3)") for rank in (2, 0, 1)]

    assert results(processes) == [["rank 2 of 3: 6"], ["rank 0 of 3: 6"], ["rank 1 of 3: 6"]]


def test_ranks_that_are_left_out_are_assigned(start, url):
    processes = [
        start("run(rank=1, world_size=3)"),
        start("run(world_size=3)"),
        start("run()", url=f"{url}/?world_size=3"),
    ]

    given, *assigned = results(processes)
    assert given == ["rank 1 of 3: 6"]
    assert sorted(assigned) == [["rank 0 of 3: 6"], ["rank 2 of 3: 6"]]


@pytest.mark.slow
def test_the_same_url_serves_again_in_the_same_processes_and_in_new_ones(start):
    for _ in range(2):
        code = "for turn in range(3): run(rank=(turn + {}) % 2, world_size=2)"
        zero, one = "rank 0 of 2: 3", "rank 1 of 2: 3"

        assert results([start(code.format(i)) for i in range(2)]) == [
            [zero, one, zero],
            [one, zero, one],
        ]


def test_a_smaller_group_forms_while_a_process_of_the_last_one_lives_on(start):
    idle = start("run(rank=1, world_size=2); signal.pause()")
    busy = start("run(rank=0, world_size=2); run(world_size=1)")

    assert results([busy]) == [["rank 0 of 2: 3", "rank 0 of 1: 1"]]
    assert idle.poll() is None


@pytest.mark.slow
def test_a_process_killed_while_it_waits_does_not_spoil_the_group(start, url):
    ghost = start("run(rank=0, world_size=2)")
    wait_for_registered(url, 1)
    ghost.send_signal(signal.SIGKILL)
    ghost.wait()

    processes = [start(f"run(rank={rank}, world_size=2)") for rank in range(2)]

    assert results(processes) == [["rank 0 of 2: 3"], ["rank 1 of 2: 3"]]


def test_run_ids_keep_jobs_apart(start, url):
    first = [start("run(rank=0, world_size=2)", f"{url}?run_id={name}") for name in ("a", "a%20b")]
    last = [start("run(rank=1, world_size=2)", f"{url}?run_id={name}") for name in ("a%20b", "a")]

    assert results(first + last) == [["rank 0 of 2: 3"]] * 2 + [["rank 1 of 2: 3"]] * 2


def test_a_rank_given_twice_is_an_error_on_every_process(start):
    for process in [start("run(rank=1, world_size=2)") for _ in range(2)]:
        assert process.wait() == 1
        assert "two processes asked for rank 1" in process.output


def test_the_store_of_a_live_group_is_not_given_up_for_another_call(start):
    process = start("""
dist.init_process_group("gloo", init_method=sys.argv[1], world_size=1)
try:
    next(dist.rendezvous(sys.argv[1], world_size=1))
except asyncrdzv.ConfigError as error:
    print(error)
dist.new_group()
""")

    assert process.wait() == 0, process.output
    assert "destroy it first" in process.output


def test_etcds_uses_tls(start, tmp_path):
    authority = trustme.CA()
    issued = authority.issue_cert("127.0.0.1")
    ca, cert, key = (tmp_path / f"the {name}.pem" for name in ("ca", "cert", "key"))
    authority.cert_pem.write_to_path(ca)
    issued.cert_chain_pems[0].write_to_path(cert)
    issued.private_key_pem.write_to_path(key)

    with custom_etcd(
        tls=True, flags=lambda _: [f"--cert-file={cert}", f"--key-file={key}"]
    ) as etcd:
        url = f"{etcd.url}?cacert={quote(str(ca))}"
        processes = [start(f"run(rank={rank}, world_size=2)", url) for rank in range(2)]

        assert results(processes) == [["rank 0 of 2: 3"], ["rank 1 of 2: 3"]]


def test_too_few_processes_is_an_error_at_the_timeout(url):
    with pytest.raises(asyncrdzv.JoinTimeoutError, match="1 of 2 nodes"):
        next(dist.rendezvous(url, 0, 2, timeout=timedelta(seconds=2)))


@pytest.mark.parametrize(
    ("query", "arguments", "message"),
    [
        ("", {"rank": 0}, "needs world_size"),
        ("", {"rank": 2, "world_size": 2}, "rank 2 is outside a world of 2"),
        ("?world_size=two", {}, "whole numbers"),
        ("?runid=a", {"world_size": 1}, "runid"),
    ],
)
def test_bad_arguments_are_refused_at_once(url, query, arguments, message):
    with pytest.raises(asyncrdzv.ConfigError, match=message):
        next(dist.rendezvous(url + query, **arguments))
