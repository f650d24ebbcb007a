"""Starting, stopping and breaking a LocalEtcd."""

import asyncio
import errno
import socket
import ssl
import threading
from pathlib import Path

import psutil
import pytest
import trustme

from asyncrdzv import ConfigError, LocalEtcd, RendezvousError
from asyncrdzv._local import custom_etcd
from tests.local.probes import address, fetch, healthy, metric


def children():
    return set(psutil.Process().children(recursive=True))


def test_it_serves_on_loopback_and_leaves_nothing():
    before = children()
    with LocalEtcd() as etcd:
        (member,) = etcd.members
        process = psutil.Process(member.pid)
        folder = Path(process.cwd())
        listening = [c.laddr for c in process.net_connections() if c.status == "LISTEN"]
        assert listening == [address(member)]
        assert etcd.url == f"etcd://127.0.0.1:{listening[0].port}"
        assert healthy(member)
        assert folder.stat().st_mode & 0o077 == 0
        assert '"auto-compaction-retention":"5m0s"' in member._handle.log.read_text()
    assert not folder.exists()
    assert children() == before


def test_start_and_stop_may_be_repeated():
    etcd = LocalEtcd()
    etcd.stop()
    with pytest.raises(RendezvousError, match=r"not running; call start\(\)"):
        _ = etcd.url
    with etcd:
        (first,) = etcd.members
        assert etcd.start().members == (first,)
        first.pause()
    with pytest.raises(RendezvousError, match="was stopped"):
        first.restart()
    with etcd:
        assert healthy(etcd.members[0])
    assert repr(etcd) == "<LocalEtcd not running>"


async def test_many_start_at_once_on_ports_of_their_own():
    together = asyncio.Barrier(4)

    async def one():
        async with LocalEtcd() as etcd:
            await together.wait()
            assert healthy(etcd.members[0])
            return etcd.url

    assert len(set(await asyncio.gather(*(one() for _ in range(4))))) == 4


async def test_a_cancelled_start_leaves_nothing():
    before = children()
    etcd = LocalEtcd(members=3)
    starting = asyncio.create_task(etcd.__aenter__())
    while not etcd._members and not starting.done():
        await asyncio.sleep(0.001)
    starting.cancel()
    with pytest.raises(asyncio.CancelledError):
        await starting
    assert children() == before


def test_it_outlives_the_thread_that_started_it():
    etcd = LocalEtcd()
    thread = threading.Thread(target=etcd.start)
    thread.start()
    thread.join()
    try:
        assert healthy(etcd.members[0])
    finally:
        etcd.stop()


def test_a_dead_member_refuses_connections_and_keeps_its_port(etcd):
    (member,) = etcd.members
    member.kill()
    assert not psutil.pid_exists(member.pid)
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(address(member))
    with socket.socket() as thief, pytest.raises(OSError, match=f"Errno {errno.EADDRINUSE}"):
        thief.bind(address(member))
    member.restart()
    assert healthy(member)


def test_a_paused_member_is_silent_until_resumed(etcd):
    (member,) = etcd.members
    member.pause()
    member.pause()
    with pytest.raises(TimeoutError):
        fetch(member, "/version", timeout=0.2)
    member.resume()
    assert healthy(member)


def test_three_members_come_back_one_by_one_with_their_data(monkeypatch):
    with socket.socket() as proxy:
        proxy.bind(("127.0.0.1", 0))
        monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{proxy.getsockname()[1]}")
        with LocalEtcd(members=3) as etcd:
            url = etcd.url
            assert url == "etcd://" + ",".join(f"127.0.0.1:{address(m)[1]}" for m in etcd.members)
            for member in etcd.members:
                member.kill()
            for member in etcd.members:
                member.restart()
            assert etcd.url == url
            for member in etcd.members:
                assert metric(member, "etcd_server_has_leader") == 1
                assert "restarting local member" in member._handle.log.read_text()


def test_stray_variables_are_ignored(monkeypatch, tmp_path):
    monkeypatch.setenv("ETCD_NAME", "other")
    monkeypatch.setenv("ETCD_WAL_DIR", str(tmp_path / "wal"))
    with LocalEtcd() as etcd:
        assert healthy(etcd.members[0])
    assert not (tmp_path / "wal").exists()


def test_tls_with_client_certificates(tmp_path):
    ca = trustme.CA()
    ca.cert_pem.write_to_path(tmp_path / "ca.pem")
    pem = tmp_path / "server.pem"
    ca.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
    flags = [
        f"--cert-file={pem}",
        f"--key-file={pem}",
        f"--trusted-ca-file={tmp_path / 'ca.pem'}",
        "--client-cert-auth",
    ]
    context = ssl.create_default_context(cafile=tmp_path / "ca.pem")
    ca.issue_cert("127.0.0.1").configure_cert(context)
    with custom_etcd(tls=True, flags=lambda index: flags) as etcd:
        assert etcd.url.startswith("etcds://")
        assert "etcdserver" in fetch(etcd.members[0], "/version", context=context)


@pytest.mark.parametrize(
    ("flag", "cause"),
    [("--no-such-flag", "not defined: -no-such-flag"), ("--election-timeout=11", "at least as 5")],
)
def test_a_failed_start_gives_etcds_reason(flag, cause):
    before = children()
    with pytest.raises(RendezvousError, match=f"exited with status .*{cause}"):
        custom_etcd(flags=lambda index: [flag]).start()
    assert children() == before


@pytest.mark.parametrize("members", [0, 10, "3", 3.0, True])
def test_a_bad_number_of_members_is_refused(members):
    with pytest.raises(ConfigError, match="members must be a whole number from 1 to 9"):
        LocalEtcd(members=members)
