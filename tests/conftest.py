import uuid

import pytest

import asyncrdzv


@pytest.fixture(scope="session")
def anyio_backend():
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
