"""The test network does what the other tests rely on."""

import asyncio
import contextlib
import os
import socket
import subprocess
import sys

import psutil
import pytest

from asyncrdzv import Job
from tests.hosts.network import Network
from tests.support import ROOT
from tests.torch.nodes import job
from tests.torch.zygote import eventually


@pytest.fixture
def network():
    with Network() as network:
        yield network


def listen(host, address=None):
    address = address or host.address
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    return host.call(socket.create_server, (address, 0), family=family)


def connects(source, server, timeout):
    with contextlib.suppress(OSError):
        source.call(socket.create_connection, server.getsockname()[:2], timeout).close()
        return True
    return False


def reaches(source, target, address=None):
    with listen(target, address) as server:
        # An ARP request that was lost in the last fault can still fail one attempt.
        return eventually(lambda: connects(source, server, 30))


def blocked(source, target, address=None):
    with listen(target, address) as server:
        return not connects(source, server, 0.2)


def test_a_host_has_a_name_that_does_not_resolve_and_no_way_out(network):
    host = network.host("a")
    assert host.call(socket.gethostname) == host.hostname != socket.gethostname()
    with pytest.raises(socket.gaierror):
        host.call(socket.getaddrinfo, host.hostname, None)
    assert sorted(host.call(os.listdir, "/sys/class/net")) == ["eth0", "lo"]
    assert host.run("ip", "route", "show", "default") == ""


@pytest.mark.parametrize("ipv6", [False, True])
def test_on_a_split_network_peers_meet_only_on_their_own(ipv6):
    with Network(ipv6=ipv6, split=True) as network:
        a, b = network.hosts("ab")
        assert reaches(a, b)
        assert reaches(a, network.etcd_host)
        assert blocked(a, b, b.addresses[0])


def test_each_fault_blocks_its_paths_and_no_others(network):
    hosts = dict(zip("abce", [*network.hosts("abc"), network.etcd_host], strict=True))
    a, b = hosts["a"], hosts["b"]
    for fault, closed in [
        (lambda: network.unplug(a), {"ab", "ba", "ca", "ae"}),
        (lambda: network.lose(100, a), {"ab", "ba", "ca", "ae"}),
        (lambda: network.cut(a, b), {"ab", "ba"}),
        (lambda: network.isolate(a), {"ab", "ba", "ca"}),
        (lambda: network.firewall(a), {"ba", "ca"}),
        (contextlib.nullcontext, set()),
    ]:
        with fault():
            for path in ("ab", "ba", "ca", "ae", "bc"):
                assert (blocked if path in closed else reaches)(*map(hosts.get, path)), path


def test_a_firewall_can_block_one_port(network):
    a, b = network.hosts("ab")
    with listen(a) as server, network.firewall(a, server.getsockname()[1]):
        assert reaches(b, a)
        assert not connects(b, server, 0.2)


def test_a_firewall_forgets_an_idle_connection(network):
    a, b = network.hosts("ab")
    network.forget_idle(1)
    with (
        listen(a) as server,
        b.call(socket.create_connection, server.getsockname()) as caller,
        server.accept()[0] as callee,
    ):
        for _ in range(2):  # The first wait is the idle time; the second is for what was sent.
            callee.settimeout(1.2)
            with pytest.raises(TimeoutError):
                callee.recv(1)
            caller.send(b"x")
    assert reaches(b, a)


def joins(pipe, url):
    with job(url, 2) as rendezvous:
        pipe.send(rendezvous.join().world_size)
        pipe.recv()


def hosts_of_the_job(pipe, url):
    return sorted(node.host for node in asyncio.run(Job(url, "job").status()).nodes)


@pytest.mark.parametrize("ipv6", [False, True])
def test_nodes_on_hosts_meet_through_etcd(make_site, ipv6):
    site = make_site(ipv6=ipv6)
    hosts = site.hosts("ab")
    nodes = [site.start(host, joins, site.url) for host in hosts]
    assert [node.recv() for node in nodes] == [2, 2]
    seen = site.start(site.etcd_host, hosts_of_the_job, site.url).recv()
    assert seen == [host.hostname for host in hosts]


MAKER = """
import subprocess, sys
from tests.hosts.network import Network
with Network() as network:
    network.host("a").call(subprocess.Popen, ["sleep", "200"])
    print(flush=True)
    sys.stdin.read()
"""


def test_nothing_outlives_a_killed_test():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", MAKER], cwd=ROOT, **pipes) as maker:
        maker.stdout.readline()
        started = psutil.Process(maker.pid).children()
        assert len(started) == 4  # The switch, two hosts, and the process on one.
        maker.kill()

    def runs(process):
        with contextlib.suppress(psutil.NoSuchProcess):
            return process.status() != psutil.STATUS_ZOMBIE

    eventually(lambda: not any(map(runs, started)))
