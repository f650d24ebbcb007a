"""`asyncrdzv serve`, in a process of its own."""

import os
import signal
import socket
from ipaddress import ip_address
from pathlib import Path

import psutil
import pytest
import trustme

from asyncrdzv import BlockingRendezvous, BlockingStore, ConfigError
from asyncrdzv._cli.serve import reachable
from tests.cli.command import run_blocking, started


def etcd_of(serve):
    (etcd,) = (p for p in psutil.Process(serve.pid).children() if "--logger=zap" in p.cmdline())
    return etcd


@pytest.fixture
def port():
    """Held without listening, so that only a server that names it can have it."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("", 0))
        yield holder.getsockname()[1]


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM])
def test_it_serves_on_loopback_until_told_to_end(ending):
    with started("serve", "--port", 0, start_new_session=True) as serve:
        url = serve.stdout.readline().strip()
        etcd = etcd_of(serve)
        folder = Path(etcd.cwd())
        listening = [c.laddr for c in etcd.net_connections() if c.status == "LISTEN"]
        assert [url] == [f"etcd://{ip}:{port}" for ip, port in listening]
        assert url.startswith("etcd://127.0.0.1:")
        assert run_blocking("status", "--url", url).code == 0
        os.killpg(serve.pid, ending)
        out, err = serve.communicate()
        assert (serve.returncode, out) == (0, "")
        assert err == "asyncrdzv: etcd serves until Ctrl-C; its data is then deleted\n"
        assert not etcd.is_running()
        assert not folder.exists()


def test_a_data_folder_outlasts_a_restart_and_has_one_user(tmp_path, port):
    (tmp_path / "mine.txt").write_text("kept")
    argv = ("serve", "--host", " LocalHost", "--port", port, "--data-dir", ".")
    for expected in (1, 2):
        with started(*argv, cwd=tmp_path) as serve:
            url = serve.stdout.readline().strip()
            assert url == f"etcd://127.0.0.1:{port}"
            with BlockingStore(url, prefix="test") as store:
                assert store.add("starts", 1) == expected
            second = run_blocking("serve", "--port", 0, "--data-dir", tmp_path)
            assert second.code == 1
            assert "another `asyncrdzv serve` uses" in second.err
            serve.terminate()
            assert serve.wait() == 0
    assert (tmp_path / "mine.txt").read_text() == "kept"


@pytest.mark.slow
def test_with_a_password_and_a_certificate_its_port_never_answers_without_them(
    tmp_path, port, monkeypatch, shared_etcd
):
    ca = trustme.CA()
    ca.cert_pem.write_to_path(tmp_path / "ca.pem")
    ca.issue_cert("localhost").private_key_and_cert_chain_pem.write_to_path(tmp_path / "own.pem")
    argv = "serve", "--host=localhost", "--port", port, "--data-dir", tmp_path / "data"
    argv += "--cert=own.pem", "--key=own.pem"
    url = f"etcds://localhost:{port}?cacert={tmp_path}/ca.pem"

    for starts in (1, 2):
        monkeypatch.delenv("ASYNCRDZV_PASSWORD", raising=False)
        with started(*argv, cwd=tmp_path, env=os.environ | {"ASYNCRDZV_PASSWORD": "s3 ç"}) as serve:
            # This call has been trying since before the port was open.
            with pytest.raises(ConfigError, match="wants a login; set ASYNCRDZV_PASSWORD"):
                BlockingStore(url, prefix="test").check(["starts"])
            assert serve.stdout.readline() == f"etcds://localhost:{port}\n"
            assert not any("s3 ç" in p.cmdline() for p in psutil.Process(serve.pid).children())
            monkeypatch.setenv("ASYNCRDZV_PASSWORD", "wrong")
            assert "refused the password of user 'root'" in run_blocking("status", "--url", url).err
            monkeypatch.setenv("ASYNCRDZV_PASSWORD", "s3 ç")
            with BlockingRendezvous(url, run_id="job", min_nodes=1) as node:
                assert node.join().rank == 0
            with BlockingStore(url, prefix="test") as store:
                assert store.add("starts", 1) == starts
            serve.terminate()
            assert "Its clients need the same ASYNCRDZV_PASSWORD" in serve.communicate()[1]

    assert run_blocking("status", "--url", f"{shared_etcd.url}/empty").code == 0  # It has no login.
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ASYNCRDZV_PASSWORD", "wrong")
    refused = run_blocking(*argv)
    assert (refused.code, "has another password" in refused.err) == (2, True)


def test_it_fails_when_its_etcd_does():
    with started("serve", "--port", 0) as serve:
        serve.stdout.readline()
        etcd_of(serve).kill()
        assert "was ended by signal 9" in serve.communicate()[1]
        assert serve.returncode == 1


def test_a_port_in_use_is_named():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        result = run_blocking("serve", "--port", port)
    assert (result.code, result.out) == (1, "")
    assert f"127.0.0.1:{port}: bind: address already in use" in result.err


@pytest.mark.parametrize(
    ("argv", "cause"),
    [
        (["--port", "65536"], "no port from 0 to 65535"),
        (["--host", "127.0.0.1:2379"], "the port goes in --port"),
        (["--host", "etcd://127.0.0.1"], "a name or an address alone"),
        (["--data-dir", __file__], "--data-dir is no folder"),
        (["--cert", __file__], "--cert and --key go together"),
        (["--cert", __file__, "--key", __file__], "must be PEM files"),
    ],
)
def test_bad_input_exits_with_2(argv, cause):
    result = run_blocking("serve", "--port", 0, *argv)
    assert result.code == 2
    assert cause in result.err


@pytest.mark.parametrize(("every", "url"), [("0.0.0.0", "0.0.0.0:7"), ("::", "[::]:7")])
def test_every_interface_is_printed_as_the_machines_name(every, url):
    assert reachable(f"etcd://{url}", ip_address(every)) == f"etcd://{socket.gethostname()}:7"


def test_the_callers_signal_handlers_are_left_as_they_were():
    before = signal.getsignal(signal.SIGTERM)
    run_blocking("serve", "--port", 0, "--data-dir", __file__)
    assert signal.getsignal(signal.SIGTERM) is before
