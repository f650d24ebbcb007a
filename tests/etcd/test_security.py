"""TLS, client certificates and passwords, on real etcds."""

import asyncio
import logging
import shutil
import traceback
from pathlib import Path
from types import SimpleNamespace

import pytest
import trustme

from asyncrdzv import ConfigError, Job, Store, list_jobs
from asyncrdzv._etcd import Span, Watch, connect, parse_url
from asyncrdzv._local import custom_etcd
from asyncrdzv._runtime import bridge
from asyncrdzv._runtime.time import Signal
from tests.etcd.auth import PASSWORD, enable_auth
from tests.support import Raw, form, join_all, node


@pytest.fixture(scope="module")
def pem(tmp_path_factory):
    folder, ours, theirs = tmp_path_factory.mktemp("pem"), trustme.CA(), trustme.CA()

    def write(name, blob):
        blob.write_to_path(folder / name)
        return folder / name

    def issue(name, ca, *identities):
        cert = ca.issue_cert(*identities)
        return write(f"{name}.crt", cert.cert_chain_pems[0]), write(
            f"{name}.key", cert.private_key_pem
        )

    return SimpleNamespace(
        ca=write("ca.crt", ours.cert_pem),
        other_ca=write("other-ca.crt", theirs.cert_pem),
        # Each member's certificate is valid only for the way that the URL names that member.
        members=[
            issue(f"m{i}", ours, name) for i, name in enumerate(["127.0.0.1", "localhost"] * 2)
        ],
        client="cert={}&key={}".format(*issue("client", ours, "client")),
        stranger="cert={}&key={}".format(*issue("stranger", theirs, "client")),
    )


def tls_etcd(pem, members):
    def flags(index):
        cert, key = pem.members[index]
        trust = [f"--trusted-ca-file={pem.ca}", "--client-cert-auth"]
        return [f"--cert-file={cert}", f"--key-file={key}", *trust]

    return custom_etcd(members=members, tls=True, flags=flags)


async def test_failover_among_members_with_a_certificate_each(pem):
    async with tls_etcd(pem, 3) as etcd:
        hosts = [member.url.partition("://")[2] for member in etcd.members]
        hosts[1] = hosts[1].replace("127.0.0.1", "localhost")
        url = f"etcds://{','.join(hosts)}?cacert={pem.ca}&{pem.client}"
        nodes, _ = await form(url, "ab")
        for round, member in enumerate(etcd.members, 2):
            member.kill()
            assert [m.round for m in await join_all(nodes)] == [round] * 2
            await asyncio.to_thread(member.restart)


async def test_a_tls_file_may_be_missing_at_a_reconnect(pem, tmp_path):
    async with tls_etcd(pem, 1) as etcd:
        rotated = Path(shutil.copy(pem.ca, tmp_path))
        (a,), _ = await form(f"{etcd.url}?cacert={rotated}&{pem.client}", "a")
        rotated.unlink()
        await asyncio.to_thread(etcd.members[0].restart)
        assert (await a.join()).round == 2


async def test_each_tls_mistake_is_named(pem, shared_etcd):
    async with tls_etcd(pem, 1) as etcd:
        address = etcd.url.partition("://")[2]
        good, named = f"cacert={pem.ca}&{pem.client}", address.replace("127.0.0.1", "localhost")
        for url, cause in [
            (f"etcd://{address}", "speaks TLS, but the URL asks for plain text"),
            (f"etcds://{address}?cacert={pem.other_ca}&{pem.client}", "set cacert= to the CA"),
            (f"etcds://{address}?{pem.client}", "set cacert= to the CA"),
            (f"etcds://{named}?{good}", "Hostname mismatch"),
            (f"etcds://{address}?cacert={pem.ca}", "wants a client certificate"),
            (f"etcds://{address}?cacert={pem.ca}&{pem.stranger}", "wants a client certificate"),
            (f"etcds://{address}?cacert={__file__}", "must be PEM"),
            (f"{shared_etcd.url.replace('etcd', 'etcds', 1)}?{good}", "speaks plain text"),
        ]:
            with pytest.raises(ConfigError, match=cause):
                await node(url, "a", join_timeout=None).join()


@pytest.fixture
async def guarded():
    """The address of an etcd whose tokens last a second, and whose user may touch only /team/."""
    flags = ["--auth-token-ttl=1", "--bcrypt-cost=4"]
    async with custom_etcd(flags=lambda _: flags) as etcd:
        await enable_auth(etcd.url)
        yield SimpleNamespace(address=etcd.url.partition("://")[2], member=etcd.members[0])


async def test_a_role_with_one_prefix_does_everything_while_tokens_expire(guarded, monkeypatch):
    monkeypatch.setenv("ASYNCRDZV_PASSWORD", PASSWORD)
    url = f"etcd://trainer@{guarded.address}/team"
    (a, b, _), (ma, _, _) = await form(url, "abc", 1)
    login = Raw(url).connection._login.metadata
    assert await ma.changed(2.5) is None
    await Job(url, "job").evict("c")
    assert Raw(url).connection._login.metadata != login
    members = await join_all([a, b])
    assert await members[0].changed(2.5) is None
    events = Job(url, "job").events()  # Its watch is the first to present the expired token.
    assert (await anext(events)).status.round == 2
    await events.aclose()
    await asyncio.to_thread(guarded.member.restart)
    await asyncio.gather(*(m.barrier("x") for m in members))
    async with Store(url, prefix="p") as store:
        assert await store.add("n", 1) == 1
    await a.finish()
    await a.leave()
    await b.leave()
    assert await list_jobs(url) == []


async def test_each_login_mistake_is_named_without_the_password(guarded, caplog):
    caplog.set_level(logging.DEBUG)
    for login, prefix, cause in [
        (f"trainer:{PASSWORD}x@", "team", "refused the password of user 'trainer'"),
        (f"nobody:{PASSWORD}@", "team", "refused the password of user 'nobody'"),
        (f"trainer:{PASSWORD}@", "other", "denied permission; give the user a role"),
        ("", "team", "wants a login"),
    ]:
        url = f"etcd://{login}{guarded.address}/{prefix}"
        for call in (node(url, "a", join_timeout=None).join, Job(url, "job").status):
            with pytest.raises(ConfigError, match=cause) as caught:
                await call()
            assert PASSWORD not in "".join(traceback.format_exception(caught.value))
    assert PASSWORD not in caplog.text


async def test_a_login_is_harmless_where_etcd_asks_for_none(url):
    assert (await node(url.replace("://", f"://me:{PASSWORD}@"), "a").join()).rank == 0


async def test_a_watch_that_comes_first_logs_in_as_root_too(guarded, monkeypatch):
    url = f"etcd://{guarded.address}"
    with pytest.raises(ConfigError, match="wants a login"):
        await bridge.call(first_news(url))
    monkeypatch.setenv("ASYNCRDZV_PASSWORD", PASSWORD)
    assert await bridge.call(first_news(url)) is None


async def first_news(url):
    news = Signal()
    with Watch(connect(parse_url(url).cluster), Span(b"key"), news.notify) as watch:
        await news.until(lambda: watch.news)
        return watch.take()
