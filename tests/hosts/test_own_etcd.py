"""Launchers on separate hosts, one of which serves the job's etcd."""

import contextlib
import os
import signal

import pytest

from asyncrdzv._local import custom_etcd
from tests.hosts.crew import HUGE, LIFELINE, Crew
from tests.hosts.network import Network
from tests.launcher.launchers import Launchers
from tests.support import python
from tests.torch.zygote import eventually

#: The hosts have their ports to themselves.
PORT = 29500
ONLY_ONCE = "cannot survive its loss"


class Cluster:
    """The hosts "head" and "other". As on Debian, the head's name is loopback to itself."""

    def __init__(self, stack, folder):
        self.network = stack.enter_context(Network())
        self.hosts = {name: self.network.host(name) for name in ("head", "other")}
        self._launchers = {}
        for name, host in self.hosts.items():
            (folder / name).mkdir()
            address = "127.0.1.1" if name == "head" else self.hosts["head"].address
            (folder / name / "hosts").write_text(f"127.0.0.1 localhost\n{address} head\n")
            host.run("mount", "--bind", str(folder / name / "hosts"), "/etc/hosts")
            launchers = host.call(Launchers, folder / name, "etcd://localhost")
            self._launchers[name] = stack.enter_context(contextlib.closing(launchers))

    def start(self, name, nnodes, *flags, env=None):
        before = self.hosts[name].command()
        flags = "--rdzv-endpoint=", "--no-standby", *flags
        launcher = self._launchers[name].start(nnodes, *flags, env=env, before=before)
        launcher.next_worker = lambda: self._launchers[name].workers(launcher)[0]
        return launcher

    def status(self, run_id="job", **env):
        command = "-m", "asyncrdzv._cli", "status", run_id, f"--url=head:{PORT}"
        return self.hosts["other"].call(python, *command, env=os.environ | env, check=False)


@pytest.fixture
def cluster(tmp_path):
    with contextlib.ExitStack() as stack:
        yield Cluster(stack, tmp_path)


def etcd_of(launcher):
    return next(each for each in launcher.family() if each.name() == "etcd")


@pytest.mark.slow
def test_a_static_job_has_its_node_ranks_and_a_password_and_outlasts_a_signal_to_etcd(cluster):
    secret = {"ASYNCRDZV_PASSWORD": "secret"}

    def start(name, node_rank, label):
        flags = "--master_addr=head", f"--master_port={PORT}", f"--node_rank={node_rank}"
        return cluster.start(name, 2, *flags, f"--rdzv-conf=host={label}", env=secret)

    # By their labels, the ranks would be the other way round.
    other, head = start("other", 1, "a"), start("head", 0, "b")
    workers = head.next_worker(), other.next_worker()
    assert [(w.env["RANK"], w.env["GROUP_RANK"]) for w in workers] == [("0", "0"), ("1", "1")]
    assert workers[1].env["MASTER_ADDR"] in ("head", cluster.hosts["head"].address)
    assert "wants a login" in cluster.status().stderr

    second = start("head", 0, "c")
    assert (second.status(), f"port {PORT} is in use" in second.output) == (1, True)
    first_etcd = etcd_of(head)
    first_etcd.terminate()
    first_etcd.wait(60)
    assert "current" in cluster.status(**secret).stdout

    for worker in workers:
        worker.exit(0)
    assert (head.status(), other.status()) == (0, 0)
    assert (head.output.count(ONLY_ONCE), other.output.count(ONLY_ONCE)) == (1, 0)
    assert "no password" not in head.output


@pytest.mark.slow
def test_under_c10d_the_host_with_the_address_serves_until_the_other_has_gone(cluster):
    flags = "--rdzv-backend=c10d", f"--rdzv-endpoint=head:{PORT}", "--rdzv-conf=last_call=60"
    other, head = (cluster.start(name, "1:2", *flags) for name in ("other", "head"))
    head.next_worker(), other.next_worker()
    assert "has no password" in head.output
    assert not any(each.name() == "etcd" for each in other.family())

    head.send_signal(signal.SIGTERM)
    worker = other.next_worker()
    assert worker.env["WORLD_SIZE"] == "1"
    assert ") left; stopping the workers" in other.output
    assert "died" not in other.output
    head.wait_for_output("serves etcd until the other hosts have gone")

    worker.exit(0)
    assert (other.status(), head.status()) == (0, 143)


@pytest.mark.slow
def test_the_head_makes_way_for_a_next_command_with_another_id(cluster):
    def start(name, run_id):
        flags = "--rdzv-backend=c10d", f"--rdzv-endpoint=head:{PORT}", f"--rdzv-id={run_id}"
        return cluster.start(name, 2, *flags)

    head, other = start("head", "job"), start("other", "job")
    workers = head.next_worker(), other.next_worker()
    early = start("other", "next")
    eventually(lambda: "forming" in cluster.status("next").stdout)

    for worker in workers:
        worker.exit(0)

    assert (other.status(), head.status()) == (0, 0)
    assert start("head", "next").next_worker().env["WORLD_SIZE"] == "2"
    assert early.next_worker().env["WORLD_SIZE"] == "2"


@pytest.mark.slow
def test_an_unhealthy_head_waits_for_the_others_and_a_second_signal_ends_it(cluster):
    flags = "--rdzv-backend=c10d", f"--rdzv-endpoint=head:{PORT}"
    head = cluster.start("head", "1:2", *flags, "--health-check=false")
    head.wait_for_output("the health check exited with 1), and serves etcd")
    cluster.start("other", "1:2", *flags).next_worker()
    assert "left out: unhealthy" in cluster.status().stdout

    head.send_signal(signal.SIGTERM)
    head.wait_for_output("got SIGTERM")
    assert "current" in cluster.status().stdout
    head.send_signal(signal.SIGTERM)
    assert head.status() == 1


@pytest.mark.slow
def test_two_hosts_with_one_node_rank_are_refused(cluster):
    flags = "--master-addr=head", "--node-rank=0"
    launchers = [
        cluster.start(name, 2, *flags, f"--rdzv-conf=host={name}") for name in cluster.hosts
    ]
    assert launchers[1].status() == 2
    assert "host 'head' has --node-rank 0 too" in launchers[1].output


def test_the_death_of_a_node_that_reaches_etcd_over_loopback_is_noticed_at_once(cluster):
    with contextlib.ExitStack() as stack:
        etcd = cluster.hosts["head"].call(custom_etcd(host="0.0.0.0", port=PORT).start)
        stack.callback(etcd.stop)
        conf = f"--rdzv-conf=last_call=60,lease_ttl={HUGE},lifeline={LIFELINE}"
        head, other = (
            cluster.start(name, "1:2", f"--rdzv-endpoint=head:{PORT}", conf)
            for name in cluster.hosts
        )
        head.next_worker(), other.next_worker()
        crew = Crew(cluster.network, None)
        crew.hosts = cluster.hosts
        crew.watched("head", by=["other"])

        head.kill()

        assert other.next_worker().env["WORLD_SIZE"] == "1"
