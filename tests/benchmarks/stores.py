"""`set`, `get` and `init_process_group` on each store."""

import asyncio
import contextlib
import secrets
from datetime import timedelta

import etcd as python_etcd
import torch
import torch.distributed as dist
from torch.distributed.elastic.rendezvous.etcd_store import EtcdStore as TorchEtcdStore

from asyncrdzv import BlockingRendezvous
from asyncrdzv.torch import EtcdStore
from tests.benchmarks.contenders import Seat, aetcd_client
from tests.benchmarks.figures import Findings, Table, Target, Timing, number
from tests.benchmarks.processes import (
    Failure,
    call_all,
    forked,
    now,
    results,
    sleep_until,
    starting_gun,
)
from tests.benchmarks.rounds import span

OURS, ROUND = "asyncrdzv's `EtcdStore`", "the same, of a round"
AETCD, TCP, TORCH = "plain aetcd", "`TCPStore`", "torch's `EtcdStore`"
RANKS = 16

_TIMEOUT = timedelta(seconds=30)
_KEYS = [f"key{index}" for index in range(20)]


class User:
    """A process with one kind of store."""

    def __init__(self, kind, url):
        self._kind, self._url = kind, url

    def serve(self):
        """The port of a new, empty server, if this kind has one."""
        if self._kind != TCP:
            return None
        self._server = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
        return self._server.port

    def open(self, name, port, size):
        if self._kind == OURS:
            self._store = EtcdStore(self._url, prefix=name, timeout=_TIMEOUT)
        elif self._kind == ROUND:
            self._rendezvous = BlockingRendezvous(self._url, run_id=name, min_nodes=size)
            self._store = EtcdStore.from_membership(self._rendezvous.join())
        elif self._kind == TCP:
            self._store = dist.TCPStore("127.0.0.1", port, timeout=_TIMEOUT)
        else:
            client = python_etcd.Client("127.0.0.1", int(self._url.rpartition(":")[2]))
            self._store = TorchEtcdStore(client, f"/stores/{name}", _TIMEOUT)
        self._store.set("connected", b"yes")

    def batch(self, value):
        """The seconds of each `set`, and of each `get`."""
        sets, gets = [], []
        for key in _KEYS:
            with _timed(sets):
                self._store.set(key, value)
        for key in _KEYS:
            with _timed(gets):
                found = self._store.get(key)
            assert found == value
        return sets, gets

    def init(self, start, rank):
        sleep_until(start)
        dist.init_process_group("gloo", store=self._store, rank=rank, world_size=RANKS)
        return [Seat(dist.get_rank(), dist.get_world_size())]

    def check_and_destroy(self):
        dist.all_reduce(total := torch.ones(1))
        assert total.item() == RANKS
        dist.destroy_process_group()

    def leave(self):
        if self._kind == ROUND:
            self._rendezvous.leave()


class AetcdUser(User):
    """Timed inside its own loop, so that it pays for no hand-over."""

    def open(self, name, port, size):
        self._name, self._loop = name, asyncio.new_event_loop()
        asyncio.set_event_loop(self._loop)
        self._client = aetcd_client(self._url)

    def batch(self, value):
        return self._loop.run_until_complete(self._batch(value))

    async def _batch(self, value):
        sets, gets = [], []
        keys = [f"/stores/{self._name}/{key}".encode() for key in _KEYS]
        for key in keys:
            with _timed(sets):
                await self._client.put(key, value)
        for key in keys:
            with _timed(gets):
                found = await self._client.get(key)
            assert found.value == value
        return sets, gets


@contextlib.contextmanager
def _timed(samples):
    start = now()
    yield
    samples.append(now() - start)


def store(bench):
    kinds = [OURS, ROUND, AETCD, TCP, *[TORCH] * bench.baselines]
    sets, gets = ({kind: Timing() for kind in kinds} for _ in range(2))

    def make(kind):
        return (AetcdUser if kind == AETCD else User)(kind, bench.etcd.url)

    with forked(make, [(kind,) for kind in kinds]) as users:
        for user in users:
            user.call("open", secrets.token_hex(4), user.call("serve"), 1)
            user.call("batch", b"warm-up")
        for _ in range(bench.repeats(25)):
            for kind, user in zip(kinds, users, strict=True):
                try:
                    written, read = user.call("batch", secrets.token_bytes(100))
                except Failure as failure:
                    sets[kind].failure = gets[kind].failure = str(failure)
                else:
                    sets[kind].samples += written
                    gets[kind].samples += read
        call_all(users, "leave")

    inits = {
        kind: Timing.of(f"init on {kind}", _inits(kind, bench.etcd.url), bench.repeats(7), 15)
        for kind in kinds
        if kind != AETCD
    }
    work = f"`init_process_group`, gloo, {RANKS} ranks"
    # A round's store also checks the fence, so the slower of the two has to meet each target.
    targets = [
        Target.within("Store `set`", _slower(sets), sets[AETCD], 1.5, "an aetcd put"),
        Target.within("Store `get`", _slower(gets), gets[AETCD], 1.5, "an aetcd get"),
        Target.faster(work, _slower(inits), {k: inits[k] for k in inits if k == TORCH}, 3),
    ]
    ours, tcp = _slower(inits).sound, inits[TCP].sound
    note = ours and tcp and f"asyncrdzv's init takes {number(ours / tcp)} times as long as {TCP}'s."
    table = Table.of("Stores", {"`set`": sets, "`get`": gets, work: inits}, note or "")
    return Findings(targets, [table])


def _slower(timings):
    return max(timings[OURS], timings[ROUND], key=lambda timing: timing.sound or float("inf"))


def _inits(kind, url):
    with forked(User, [(kind, url)] * RANKS) as users:

        def once():
            call_all(users, "open", secrets.token_hex(4), users[0].call("serve"), RANKS)
            start = starting_gun(RANKS) + 0.1
            for rank, user in enumerate(users):
                user.send("init", start, rank)
            seconds = span(results(users), RANKS, start)
            call_all(users, "check_and_destroy")
            call_all(users, "leave")
            return seconds

        once()
        while True:
            yield once()
