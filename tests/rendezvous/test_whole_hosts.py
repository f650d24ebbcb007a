"""`nodes_per_host`, from the environment to the ranks and the messages."""

import pytest

from asyncrdzv import ConfigError, JoinTimeoutError
from asyncrdzv._rendezvous.node import local_node
from tests.support import RemoteError, ids, join_all, logged, node, start, status_when, waiting


@pytest.fixture
def worker(url, monkeypatch):
    """Makes a node as launcher `name[0]` would. All have one host name."""

    def make(name, local_rank, min_nodes=2, **options):
        monkeypatch.setenv("ASYNCRDZV_HOST_ID", name[0])
        monkeypatch.setenv("LOCAL_RANK", str(local_rank))
        options = {"nodes_per_host": 2, "host": "gpu", "last_call": 600} | options
        return node(url, name, min_nodes, 4, **options)

    return make


async def test_the_rest_of_a_host_waits_for_its_replacement_and_says_so(url, worker, monkeypatch):
    nodes = [worker("az", 0), worker("ay", " 1 "), worker("bz", 0), worker("by", 1)]
    assert [each.rank for each in await join_all(nodes)] == [0, 1, 2, 3]
    await nodes[1].leave()
    with logged("as a spare") as warning, monkeypatch.context() as patch:
        patch.setattr(local_node, "FIRST_REPORT", 0.05)
        rest = await start(nodes[0].join())
        assert [(each.rank, each.world_size) for each in await join_all(nodes[2:])] == [
            (0, 2),
            (1, 2),
        ]
        assert "host 'gpu' lacks 1 of its 2 nodes (LOCAL_RANK 1)" in await warning
    status = await waiting(url, "az")
    assert (status.nodes_per_host, ids(status.incomplete)) == (2, ["az"])
    replacement = await start(worker("ax", 1).join())
    await status_when(url, lambda status: status.state == "outdated" and not status.incomplete)
    await join_all(nodes[2:])
    assert [(await each).rank for each in (rest, replacement)] == [2, 3]


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["a0", "a1", "b1", "c0"], r"1 of 2 whole hosts after 1 s: .*\(LOCAL_RANK 0\).*RANK 1\)"),
        (["a0", "a1", "aa0", "aa1"], "4 nodes for 2 places, so give .* ASYNCRDZV_HOST_ID"),
    ],
)
async def test_a_timeout_says_what_the_hosts_lack(url, worker, names, message):
    others = [await start(worker(name, name[-1], 4).join()) for name in names[1:]]
    await waiting(url, *names[1:])
    with pytest.raises(JoinTimeoutError, match=message):
        await worker(names[0], 0, 4, join_timeout=1).join()
    for each in others:
        each.cancel()


@pytest.mark.parametrize(
    ("local_rank", "size", "message"),
    [
        *((text, 2, "LOCAL_RANK must be from 0 to 1") for text in ("2", "-1", "gpu0")),
        (0, 4, r"multiples of nodes_per_host \(4\)"),
        (0, 0, "nodes_per_host must be an integer"),
    ],
)
def test_what_cannot_work_is_refused(worker, local_rank, size, message):
    with pytest.raises(ConfigError, match=message):
        worker("a", local_rank, nodes_per_host=size)


async def test_nodes_that_would_not_keep_the_rule_are_refused(url, spawn, released):
    memberships = await join_all([node(url, name, 2, nodes_per_host=2) for name in "ab"])
    with pytest.raises(ConfigError, match="nodes_per_host is None here and 2 there"):
        await node(url, "c", 2).join()
    old = await spawn(url, "d", 2, release=released)
    with pytest.raises(RemoteError, match=r"has format 1\.1.*upgrade asyncrdzv on this node"):
        await old.join()
    assert [each.state for each in memberships] == ["current"] * 2
