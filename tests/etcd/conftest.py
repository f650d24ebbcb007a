import asyncio

import pytest

from asyncrdzv._local import custom_etcd
from tests.etcd.auth import enable_auth
from tests.support import KEPT


@pytest.fixture
async def etcd_with_users():
    async with custom_etcd(flags=lambda _: ["--bcrypt-cost=4"]) as etcd:
        await enable_auth(etcd.url)
        yield etcd
        await asyncio.gather(*(node.leave() for node in KEPT))
