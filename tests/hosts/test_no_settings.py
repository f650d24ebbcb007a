"""Training needs no settings on hosts whose names do not resolve."""

import contextlib
import io
import os
import re
import signal

import psutil
import pytest
import torch.distributed as dist

from asyncrdzv.torch import process_group
from tests.hosts.crew import LIFELINE
from tests.hosts.programs import agent, member
from tests.support import ROOT
from tests.torch.nodes import job, total

LAYOUTS = {
    "ipv4": {},
    "ipv6": {"ipv6": True},
    "split": {"split": True},
    "split ipv6": {"split": True, "ipv6": True},
}


@pytest.fixture(params=LAYOUTS)
def any_site(request, make_site):
    return make_site(**LAYOUTS[request.param])


def the_manuals_loop(pipe, url):
    script = re.search(r"```python\n(.*?)```", (ROOT / "docs/tutorial.md").read_text(), re.S)[1]
    os.environ.update(ASYNCRDZV_URL=url, ASYNCRDZV_RUN_ID="line", ASYNCRDZV_NNODES="2")
    with contextlib.redirect_stdout(io.StringIO()) as output:
        exec(script, {"__name__": "__main__"})
    return float(output.getvalue())


@pytest.mark.slow_except("ipv4")
def test_the_manuals_loop_trains(any_site):
    nodes = [any_site.start(host, the_manuals_loop, any_site.url) for host in any_site.hosts("ab")]
    first, second = (node.recv() for node in nodes)
    assert first == second == pytest.approx(3, abs=0.05)


def by_membership(pipe, url, report):
    with job(url, 2, lifeline=False) as rendezvous, process_group(rendezvous.join()):
        pipe.send((total(1, dist.new_group()), report()))
        pipe.recv()


def by_url(pipe, url, report):
    dist.init_process_group("gloo", init_method=url, world_size=2)
    pipe.send((total(1, dist.new_group()), report()))
    pipe.recv()


@pytest.mark.parametrize("program", [by_membership, by_url])
def test_a_group_and_its_subgroups_connect(any_site, program):
    nodes = [any_site.start(host, program, any_site.url, str) for host in any_site.hosts("ab")]
    assert [node.recv()[0] for node in nodes] == [2, 2]


@pytest.mark.slow_except("ipv4", "ipv6", "split ipv6")
@pytest.mark.parametrize("layout", LAYOUTS)
def test_torchruns_workers_connect(crew_on, make_site, layout):
    crew = crew_on(make_site(**LAYOUTS[layout]))
    crew.start(agent, "ab", 2, 2, fork=layout != "split")
    assert {each.rank for each in crew.world("ab")} == {0, 1}


def choosing(pipe, interface, program, *arguments):
    os.environ["GLOO_SOCKET_IFNAME"] = interface
    return program(pipe, *arguments)


def callers():
    connections = psutil.Process().net_connections()
    return [each.raddr.ip for each in connections if each.status == psutil.CONN_ESTABLISHED]


@pytest.mark.parametrize("index", [0, 1])
@pytest.mark.parametrize("program", [by_membership, by_url])
def test_the_users_interface_is_kept(make_site, program, index):
    site = make_site(double=True)
    a, b = site.hosts("ab")
    node, _ = (site.start(h, choosing, f"eth{index}", program, site.url, callers) for h in (a, b))
    result, addresses = node.recv()
    assert result == 2
    assert addresses.count(b.addresses[index]) >= 2  # One connection for each group


def choosing_agent(*arguments, **settings):
    os.environ["GLOO_SOCKET_IFNAME"] = "eth1"
    agent(*arguments, **settings)


def test_the_users_interface_is_kept_under_torchrun(crew_on, make_site):
    crew = crew_on(make_site(double=True))
    crew.start(choosing_agent, "ab", 2, 2, lifeline=False)
    assert {each.interface for each in crew.world("ab")} == {"eth1"}


@pytest.mark.parametrize("ipv6", [False, True])
def test_the_lifeline_works_on_the_peers_own_network(crew_on, make_site, ipv6):
    crew = crew_on(make_site(split=True, ipv6=ipv6))
    crew.start(member, "abc", 2, 3, lifeline=LIFELINE)
    crew.world("abc")
    crew.watched("c", by="ab")
    crew.nodes["c"].signal(signal.SIGKILL)
    crew.world("ab")
    assert crew.journal.wait_for("change", node="a").reason == "died"
