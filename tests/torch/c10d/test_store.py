import gc
import random
import weakref
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path

import pytest
import torch.distributed as dist
from torch.distributed.elastic.utils import store as helpers

import asyncrdzv
from asyncrdzv.torch import EtcdStore
from tests.support import python

SHORT = timedelta(milliseconds=20)
LONG = timedelta(seconds=120)
KEYS = ["a", "b", "a/b", "a#", "", "é"]
QUEUES = ["q", "q/"]
VALUES = [b"", b"0", b"7", b"-3", b" 12abc", b"text", b"\0\xff", "é", b"9223372036854775807"]


def outcome(store, method, *arguments):
    try:
        result = getattr(store, method)(*arguments)
    except dist.DistError as error:
        return next(kind for kind in type(error).__mro__ if kind.__module__.startswith("torch"))
    return sorted(result) if method == "list_keys" else (type(result), result)


def random_call(rng, reference, from_cpp):
    key, value, queue = rng.choice(KEYS), rng.choice(VALUES), rng.choice(QUEUES)
    keys = rng.choices(KEYS, k=rng.randrange(4))
    there = reference.check([key])
    held = reference.get(key) if there else b"0"
    calls = [
        ("set", key, value),
        ("compare_set", key, rng.choice([held, b"", value]), rng.choice(VALUES)),
        ("append", key, value),
        ("check", [*keys, *[queue] * rng.randrange(2)]),
        ("wait", keys, SHORT),
        ("delete_key", key),
        ("multi_set", keys, rng.choices(VALUES, k=len(keys))),
        ("num_keys",),
        ("get", key),
        ("multi_get", keys),
    ]
    digits = held.strip().removeprefix(b"-")
    # TCPStore breaks its own connection on any other add.
    if digits[:1].isdigit() and (len(held) < 19 or held == VALUES[-1]):
        calls += [("add", key, rng.choice([1, 1, 0, -5, 2**62, rng.randrange(100)]))] * 3
        if held.isdigit() and len(held) < 5 and hasattr(dist.Store, "barrier") and not from_cpp:
            calls += [("barrier", key, rng.randrange(1, 9), SHORT)]
    if not from_cpp:
        calls += [("queue_push", queue, value), ("queue_len", queue)]
        calls += [("queue_pop", queue, rng.random() < 0.3)]
        calls += [("list_keys",)] * hasattr(dist.Store, "list_keys")
    return rng.choice(calls)


@pytest.mark.slow_except("0-direct", "0-under PrefixStore", "1-direct", "1-under PrefixStore")
@pytest.mark.parametrize("from_cpp", [False, True], ids=["direct", "under PrefixStore"])
@pytest.mark.parametrize("seed", range(3))
def test_no_difference_from_tcpstore(url, seed, from_cpp):
    reference = dist.TCPStore("127.0.0.1", 0, is_master=True, timeout=LONG)
    stores = [reference, EtcdStore(url, prefix="p")]
    if from_cpp:
        stores = [dist.PrefixStore("x", store) for store in stores]
    rng, failures = random.Random(seed), 0
    for step in range(400):
        method, *arguments = call = random_call(rng, stores[0], from_cpp)
        # A short timeout only for what will fail, so that a busy machine makes no difference.
        waits = method in ("get", "multi_get", "wait", "queue_pop")
        wanted = arguments[0] if method in ("multi_get", "wait") else arguments[:1]
        fails = waits and not stores[0].check(wanted)
        if method == "barrier":
            count = int(stores[0].get(arguments[0])) if stores[0].check(arguments[:1]) else 0
            fails = count + 1 < arguments[1]
        arguments = [LONG if each is SHORT and not fails else each for each in arguments]
        for store in stores:
            store.set_timeout(SHORT if fails else LONG)
        expected, got = (outcome(store, method, *arguments) for store in stores)
        assert got == expected, (step, call)
        for store in stores:
            store.set_timeout(LONG)
        failures += isinstance(expected, type)
    assert failures > 5


def test_errors_are_ours_and_torchs(url):
    store = EtcdStore(url, prefix="p", timeout=0)
    store.set("text", "x")
    for call, ours, theirs in [
        (lambda: store.get("k"), asyncrdzv.StoreTimeoutError, dist.DistStoreError),
        (
            lambda: store.queue_pop("q", block=False),
            asyncrdzv.QueueEmptyError,
            dist.QueueEmptyError,
        ),
        (lambda: dist.PrefixStore("x", store).get("k"), TimeoutError, dist.DistStoreError),
        (lambda: store.add("text", 1), asyncrdzv.ConfigError, dist.DistStoreError),
    ]:
        with pytest.raises(ours) as caught:
            call()
        assert isinstance(caught.value, theirs)


def test_cpp_keeps_working_after_the_program_drops_the_store(url):
    prefixed = dist.PrefixStore("x", EtcdStore(url, prefix="p"))
    clone = prefixed.clone()
    gc.collect()
    clone.set_timeout(SHORT)
    prefixed.set("k", b"x" * (8 << 20))
    assert len(prefixed.get("k")) == 8 << 20
    with pytest.raises(dist.DistStoreError, match=r"waited 0\.02 s"):
        clone.get("missing")


def test_the_stores_of_old_rounds_are_let_go(url):
    with asyncrdzv.BlockingRendezvous(url, run_id="job", min_nodes=1) as rendezvous:
        store = EtcdStore.from_membership(rendezvous.join())
        prefixed, first = dist.PrefixStore("x", store), weakref.ref(store)
        del store
        EtcdStore.from_membership(rendezvous.join())
        gc.collect()
        with pytest.raises(asyncrdzv.StaleRoundError):
            prefixed.get("k")
        for _ in range(20):
            EtcdStore.from_membership(rendezvous.join())
        gc.collect()
        assert first() is None


def test_torchs_elastic_helpers(url):
    def rank(index):
        store = EtcdStore(url, prefix="p")
        helpers.barrier(store, 4, "first")
        return helpers.synchronize(store, b"%d" % index, index, 4, "second")

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(rank, range(4))) == [[b"0", b"1", b"2", b"3"]] * 4
    with pytest.raises(dist.DistStoreError, match=r"missing_ranks=\[1\]"):
        helpers.barrier(EtcdStore(url, prefix="p"), 2, "alone", 0.05, rank=0, trace_timeout=0.05)


@pytest.mark.slow
def test_ddp_device_mesh_and_distributed_checkpoints(url, tmp_path):
    program = Path(__file__).with_name("store_user.py")
    assert python(program, url, tmp_path).stdout.splitlines()[-1] == "[0, 0, 0, 0]"


@pytest.mark.parametrize(
    ("version", "complaint"), [("2.8.0+cpu", "ImportError"), ("2.17.0a0", "UserWarning")]
)
def test_an_unsupported_torch_is_told_both_versions(version, complaint, tmp_path):
    (tmp_path / "torch.py").write_text(f"__version__ = {version!r}")
    result = python("-c", "import asyncrdzv.torch", cwd=tmp_path, check=False)
    assert (
        f"{complaint}: asyncrdzv supports torch 2.9 to 2.16, and this is {version}" in result.stderr
    )
