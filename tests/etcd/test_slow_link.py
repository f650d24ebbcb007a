"""Large reads on a link that takes longer over them than any ping or renewal may take."""

import asyncio
import threading

import pytest

from asyncrdzv import Store
from tests.etcd.interposer import Interposer
from tests.etcd.relay import Relay, Wire, dial
from tests.support import form, logged

MIB = 1 << 20


@pytest.mark.slow
async def test_reads_that_advance_finish_once_and_cost_no_lease(etcd, caplog):
    """Four reads of 4 MiB and one of 8, in 10 s. The benchmark's row `slow-link` has more."""
    large = bytes(8 * MIB)
    await Store(etcd.url, prefix="p").set("large", large)
    down = Wire(20_000_000)
    async with Relay(lambda _: dial(etcd.url), down=down).listening() as link:
        nodes, members = await form(link.url, "abcd", lease_ttl=4)
        values = [bytes([rank]) * MIB for rank in range(4)]
        results = await asyncio.gather(
            Store(link.url, prefix="p").get("large"),
            *(m.all_gather("large", values[m.rank]) for m in members),
        )
        assert results == [large, *[values] * 4]
        assert [m.state for m in members] == ["current"] * 4
        assert down.carried < 24.5 * MIB
        assert "cannot reach etcd" not in caplog.text
        for each in nodes:
            await each.leave()


async def test_a_request_leaves_a_member_that_has_stopped_serving(url):
    """Its connection is alive and answers pings, as that of a proxy whose etcd has gone does."""
    with Interposer(url) as stuck:
        over = threading.Event()
        stuck.before = lambda method, context: over.wait()
        both = stuck.ahead_of(url)
        try:
            with logged(f"cannot reach etcd at {stuck.address}") as noticed:
                assert not await Store(both, prefix="p", timeout=None).check(["key"])
                await noticed
        finally:
            over.set()
