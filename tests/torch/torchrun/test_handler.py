"""The handler through torch's `RendezvousHandler` interface, with no agent, and its parts."""

import logging
from concurrent.futures import ThreadPoolExecutor

import pytest
from torch.distributed import TCPStore
from torch.distributed.elastic.rendezvous import RendezvousClosedError, RendezvousParameters
from torch.distributed.elastic.rendezvous.registry import get_rendezvous_handler

import asyncrdzv
from asyncrdzv._agent import master, restart_policy
from asyncrdzv._runtime import bridge, handle_of
from tests.support import counting
from tests.torch.zygote import eventually


@pytest.fixture
def pool():
    with ThreadPoolExecutor(4) as pool:
        yield pool


@pytest.fixture
def make(url):
    made = []

    def make(low, high, endpoint=url, **conf):
        parameters = RendezvousParameters("asyncrdzv", endpoint, "job", low, high, **conf)
        made.append(get_rendezvous_handler(parameters))
        return made[-1]

    yield make
    for handler in made:
        handler.shutdown()


def test_handlers_share_a_store_and_a_master_and_regroup(make, pool):
    handlers = [make(1, 2, last_call=60), make(1, 2, last_call=60)]
    assert handlers[0].num_nodes_waiting() == 0
    one, other = pool.map(lambda handler: handler.next_rendezvous(), handlers)

    assert {one.rank, other.rank} == {0, 1}
    assert one.world_size == other.world_size == 2
    master = one.bootstrap_store_info
    assert master == other.bootstrap_store_info
    assert TCPStore(master.master_addr, master.master_port).add("n", 1) == 1
    one.store.set("key", "value")
    assert other.store.get("key") == b"value"
    assert handlers[0].num_nodes_waiting() == 0

    assert handlers[1].shutdown()
    eventually(handlers[0].num_nodes_waiting)
    assert not handlers[0].is_closed()
    alone = handlers[0].next_rendezvous()
    assert (alone.rank, alone.world_size) == (0, 1)
    assert not alone.store.check(["key"])
    master = alone.bootstrap_store_info
    assert TCPStore(master.master_addr, master.master_port).add("n", 1) == 1


def test_the_masters_address_comes_with_the_round(make, pool, etcd):
    handlers = [make(4, 4, etcd.url) for _ in range(4)]
    with counting(etcd) as cost:
        infos = list(pool.map(lambda handler: handler.next_rendezvous(), handlers))

    assert len({info.bootstrap_store_info.master_port for info in infos}) == 1
    assert cost["requests"] < 2 * len(handlers)  # One each, and up to three for the coordinator.
    for handler in handlers:
        handler.shutdown()


def test_a_rank_zero_that_is_no_agent_is_named(make, pool, url):
    with asyncrdzv.BlockingRendezvous(url, run_id="job", min_nodes=2, host="!first") as plain:
        joining = pool.submit(plain.join)
        with pytest.raises(asyncrdzv.ConfigError, match="rank 0 of this job is no torchrun agent"):
            make(2, 2).next_rendezvous()
        assert joining.result().rank == 0


def test_set_closed_closes_the_job_for_all(make, pool):
    handlers = [make(2, 2), make(2, 2)]
    list(pool.map(lambda handler: handler.next_rendezvous(), handlers))

    handlers[0].set_closed()

    assert handlers[0].is_closed()
    eventually(handlers[1].is_closed)
    with pytest.raises(RendezvousClosedError):
        handlers[1].next_rendezvous()


def test_shutdown_gives_up_on_a_silent_etcd_at_close_timeout(make, etcd, caplog):
    handler = make(1, 1, etcd.url, close_timeout=0.2)
    handler.next_rendezvous()
    etcd.members[0].pause()

    with caplog.at_level(logging.WARNING, "asyncrdzv"):
        assert not handler.shutdown()

    assert "could not tell etcd" in caplog.text
    etcd.members[0].resume()


def test_several_nodes_need_an_endpoint(make):
    with pytest.raises(asyncrdzv.ConfigError, match="give --rdzv-endpoint"):
        make(1, 2, endpoint="")


@pytest.mark.parametrize(
    ("published", "own", "etcd_host", "expected"),
    [
        ("192.0.2.1", "192.0.2.2", "head", "192.0.2.1"),
        ("127.0.0.1", "192.0.2.2", "head", "head"),
        ("::1", "2001:db8::2", "head", "head"),
        ("2001:db8::1", "2001:db8::2", "head", "2001:db8::1"),
        ("127.0.0.1", "127.0.0.1", "head", "127.0.0.1"),
        ("127.0.0.1", "192.0.2.2", "localhost", "127.0.0.1"),
    ],
)
def test_a_master_on_etcds_machine_is_found_at_etcds_address(published, own, etcd_host, expected):
    # These addresses only pass through as text.
    found = master.find(f"{published}:7", f"{own}:8", etcd_host)

    assert (found.master_addr, found.master_port) == (expected, 7)


def is_excused(membership, *settings):
    view = asyncrdzv.Membership(handle_of(membership))
    return bridge.block(restart_policy.is_excused(view, *settings))


class TestBlame:
    @pytest.fixture
    def nodes(self, url, pool, monkeypatch):
        monkeypatch.setattr(restart_policy, "_VERDICT_SECONDS", 120)
        nodes = [asyncrdzv.BlockingRendezvous(url, run_id="job", min_nodes=3) for _ in range(3)]
        yield list(zip(nodes, pool.map(lambda node: node.join(), nodes), strict=True))
        for node in nodes:
            node.leave()

    @pytest.mark.parametrize("least_nodes", [3, 4])
    def test_nobody_pays_for_a_loss_that_is_known_only_after_the_failure(
        self, nodes, pool, least_nodes
    ):
        *survivors, (lost, view) = nodes
        verdicts = [pool.submit(is_excused, each, least_nodes, 120) for _, each in survivors]
        view.store.wait([restart_policy._FIRST])

        lost.__exit__(RuntimeError, RuntimeError(), None)

        assert [verdict.result() for verdict in verdicts] == [True, True]

    @pytest.mark.parametrize(("least_nodes", "excused"), [(3, True), (4, False)])
    def test_the_first_pays_and_the_others_too_if_they_cannot_do_without_it(
        self, nodes, pool, least_nodes, excused
    ):
        (culprit, first), *others = nodes
        assert not is_excused(first, least_nodes, 0)
        verdicts = [pool.submit(is_excused, each, least_nodes, 0) for _, each in others]

        culprit.__exit__(RuntimeError, RuntimeError(), None)

        assert [verdict.result() for verdict in verdicts] == [excused, excused]
