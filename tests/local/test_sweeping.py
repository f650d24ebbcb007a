"""A private etcd frees what overwritten values hold."""

import os
from pathlib import Path

import psutil
import pytest

from asyncrdzv import BlockingRendezvous, BlockingStore, LocalEtcd
from asyncrdzv._etcd import CompactedError, connect, ops, parse_url
from asyncrdzv._local import custom_etcd
from asyncrdzv._runtime import bridge
from asyncrdzv._runtime.time import Deadline
from tests.torch.zygote import eventually

WEIGHTS = os.urandom(15 << 20)


@pytest.mark.slow
def test_old_values_are_compacted_by_the_bytes_written_also_behind_a_password(monkeypatch):
    monkeypatch.setenv("ASYNCRDZV_PASSWORD", "secret")
    with (
        custom_etcd(sweep_bytes=1, password="secret") as etcd,
        BlockingStore(etcd.url, prefix="rl") as store,
    ):
        connection = connect(parse_url(etcd.url).cluster)

        def has_forgotten():
            store.set("weights", WEIGHTS)
            try:
                bridge.block(connection.read(ops.get(b"any", revision=2), deadline=Deadline(60)))
            except CompactedError:
                return True
            return False

        eventually(has_forgotten)
        assert store.get("weights") == WEIGHTS


@pytest.mark.slow
@pytest.mark.timeout(900)  # etcd writes each of 4.7 GB twice.
def test_a_key_that_is_overwritten_without_end_takes_bounded_memory_and_disk():
    with LocalEtcd() as etcd, BlockingStore(etcd.url, prefix="rl") as store:
        for _ in range(300):  # Twice etcd's usual quota.
            store.set("weights", WEIGHTS)

        process = psutil.Process(etcd.members[0].pid)
        memory = process.memory_info()
        assert memory.rss - memory.shared < 2.5e9
        assert Path(process.cwd(), "member0/member/snap/db").stat().st_size < 2e9
        with BlockingRendezvous(etcd.url, run_id="other", min_nodes=1) as node:
            assert node.join().round == 1
