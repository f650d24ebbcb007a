import asyncio
import contextlib
import gc
import inspect
import os
import signal
import sys
import uuid

import pytest

import asyncrdzv
from asyncrdzv._local.binary import find_etcd
from asyncrdzv._runtime import bridge
from tests.compatibility.release import LATEST, Release
from tests.faults.proxy import Proxy
from tests.support import KEPT, Process


def pytest_configure():
    find_etcd()  # It may have to be downloaded: once, and while DNS still works.
    # torch looks up the name of each TCPStore peer. Keep that from DNS, which can take seconds.
    os.environ["RES_OPTIONS"] = "attempts:0"
    # A background job, or one under nohup, ignores these, and so would the processes of its tests.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGQUIT, signal.SIG_DFL)
    signal.signal(signal.SIGHUP, signal.SIG_DFL)
    # As in the Makefile, for a pytest that is started by hand.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    sys.dont_write_bytecode = False


@pytest.hookimpl(tryfirst=True)  # Before `-m` chooses.
def pytest_collection_modifyitems(items):
    for item in items:
        if (quick := item.get_closest_marker("slow_except")) and item.callspec.id not in quick.args:
            item.add_marker(pytest.mark.slow)


@pytest.hookimpl(wrapper=True)
def pytest_pyfunc_call(pyfuncitem):
    """Fail a coroutine that hangs where it waits, before the timeout ends the whole worker."""
    test, config = pyfuncitem.obj, pyfuncitem.config

    async def limited(**fixtures):
        async with asyncio.timeout(0.9 * float(config.option.timeout or config.getini("timeout"))):
            await test(**fixtures)

    if inspect.iscoroutinefunction(test):
        pyfuncitem.obj = limited
    return (yield)


def pytest_collection_finish():
    gc.freeze()  # Or each full collection would go through all that torch has imported.


@pytest.fixture(scope="session", autouse=True)
def anyio_backend():
    """Has anyio run every async test. The oldest anyio has no `anyio_mode` to say so."""
    return "asyncio"


@pytest.fixture(scope="session")
def shared_etcd():
    with asyncrdzv.LocalEtcd() as etcd:
        yield etcd


@pytest.fixture
def url(shared_etcd):
    """A prefix of this test's own, on an etcd that the tests of one worker share."""
    return f"{shared_etcd.url}/{uuid.uuid4().hex}"


@pytest.fixture
def etcd():
    """An etcd of this test's own, to stop or to read metrics from."""
    with asyncrdzv.LocalEtcd() as private:
        yield private


@pytest.fixture(scope="session")
def released(tmp_path_factory):
    """The first release. `spawn(..., release=released)` starts a node that runs it."""
    return Release(tmp_path_factory.mktemp("released"))


@pytest.fixture(scope="session")
def latest_release(tmp_path_factory):
    return Release(tmp_path_factory.mktemp("latest_release"), LATEST)


@pytest.fixture(scope="session", params=[pytest.param("first", marks=pytest.mark.slow), "latest"])
def any_release(request, released, latest_release):
    return released if request.param == "first" else latest_release


@pytest.fixture
async def spawn():
    """Starts node processes, and kills what is left of them."""
    started = []

    async def start(*args, **options):
        started.append(await Process.start(*args, **options))
        return started[-1]

    yield start
    for each in started:
        await each.kill()


@pytest.fixture
async def proxy_to():
    """Starts proxies: `proxy = await proxy_to(url)`, then use `proxy.url`."""
    async with contextlib.AsyncExitStack() as stack:
        yield lambda url: stack.enter_async_context(Proxy(url))


@pytest.fixture(autouse=True)
def no_node_outlives_its_test():
    yield
    if bridge.users:

        async def close_all():
            await asyncio.gather(*(close() for close in list(bridge.users)))

        bridge.block(close_all())
    KEPT.clear()
