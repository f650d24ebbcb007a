"""Logins that etcd is slow to answer. The benchmark's row `logins` has a real crowd."""

import asyncio
import threading

import pytest

from asyncrdzv import EtcdConnectionError, Job, Store
from asyncrdzv._etcd import connection
from tests.etcd.auth import as_user
from tests.etcd.interposer import Interposer
from tests.support import start


@pytest.fixture
def slow(etcd_with_users, monkeypatch):
    """An interposer that counts `logins`, and holds each until `go` is set."""
    monkeypatch.setattr(connection, "LONGEST_WAIT", 0.2)
    with Interposer(etcd_with_users.url) as interposer:
        interposer.logins, interposer.go = [], threading.Event()

        def hold(method, context):
            if method == "Authenticate":
                interposer.logins.append(context)
                interposer.go.wait()

        interposer.before = hold
        yield interposer
        interposer.go.set()


async def test_a_login_outlasts_those_who_gave_up_on_it_and_is_not_sent_again(slow):
    url = as_user(f"etcd://{slow.address}")
    patient = await start(Job(url, "job", timeout=None).status())
    cancelled = await start(Job(url, "job", timeout=None).status())
    for _ in range(3):
        # Not OutcomeUnknownError, since the write itself was never sent.
        with pytest.raises(EtcdConnectionError, match="no answer to the login"):
            await Store(url, prefix="p", timeout=0.3).set("key", "value")
        cancelled.cancel()
    assert [context.is_active() for context in slow.logins] == [True]
    slow.go.set()
    assert (await patient).state == "absent"
    assert len(slow.logins) == 1


async def test_a_member_that_sits_on_a_login_does_not_keep_us_from_the_others(
    slow, etcd_with_users
):
    url = slow.ahead_of(as_user(etcd_with_users.url))
    assert (await Job(url, "job", timeout=30).status()).state == "absent"
    assert len(slow.logins) == 1


@pytest.mark.slow
async def test_a_login_outlasts_a_silence_that_ends_any_other_call(etcd_with_users, proxy_to):
    """An etcd that is busy with passwords is late with its answers to pings too."""
    proxy = await proxy_to(etcd_with_users.url)
    proxy.lose_reply_to(b"trainer")
    asking = await start(Job(as_user(proxy.url), "job", timeout=None).status())
    await proxy.holds_a_reply()
    assert not (await asyncio.wait([asking], timeout=9))[0]
    proxy.release()
    assert (await asking).state == "absent"
