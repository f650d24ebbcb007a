"""Real training on separate hosts, under one fault after another.

The job recovers between faults, so the checker knows exactly which nodes each may cost.
"""

import asyncio
import contextlib
import itertools
import random
import shutil
import signal
import tempfile
import time
from pathlib import Path

import aetcd

from asyncrdzv import Job
from tests.faults import checker, harness
from tests.faults.learner import learner, stop_file
from tests.hosts.crew import LEFT_OUT, Crew
from tests.hosts.journal import Journal
from tests.hosts.site import Site

NODES, MIN_NODES, TTL = 4, 2, 5
SETTINGS = {"lease_ttl": TTL, "last_call": 0.2, "timeout": 4}
DECK = dict.fromkeys(
    [
        *("kill", "preempt", "pause", "flip_a_bit"),
        *("unplug", "cut_link", "isolate", "firewalled_newcomer", "lose_packets"),
        *("outage", "kill_in_outage", "restore", "kill_while_full"),
    ],
    1,
)
RECOVERY_SECONDS = 90
QUOTA_MB = 16


class StuckError(Exception):
    pass


class Training:
    """A job of `NODES` learners. Each has a new host, and half set `unreachable_timeout`."""

    def __init__(self, site, folder, **settings):
        self.site, self.folder, self.settings = site, folder, SETTINGS | settings
        self.journal = Journal(folder / "journal")
        self.crew = Crew(site, self.journal)
        [self.server] = site.etcd.members
        self.numbers, self.names = itertools.count(), []

    def add(self, prepare=lambda host: None):
        """Start a node. Returns what `prepare` did, which is called with its host before that."""
        number = next(self.numbers)
        self.names.append(name := f"n{number}")
        prepared = prepare(self.crew[name])
        settings = ({"unreachable_timeout": 1} if number % 2 else {}) | self.settings
        self.crew.start(learner, [name], MIN_NODES, NODES, **settings)
        return prepared

    def until(self, what, holds):
        deadline = time.monotonic() + RECOVERY_SECONDS
        while not holds():
            if self.journal.read("raised") or time.monotonic() > deadline:
                raise StuckError(what)
            time.sleep(0.2)

    def trains(self, *without):
        """Wait for steps by all nodes but those, or by all but one of them if they are several."""
        since = time.monotonic()
        worlds = [set(self.names) - {name} for name in without] or [set(self.names)]

        def stepped():
            steps = self.journal.read("step", since=since)
            return any(sum(set(s.nodes) == w for s in steps) >= 3 * len(w) for w in worlds)

        self.until(f"no steps by {' or '.join(str(sorted(w)) for w in worlds)}", stepped)

    @contextlib.contextmanager
    def harming(self, *names):
        """The block may cost these their place. It ends when all are at work again."""
        begin = time.monotonic()
        try:
            yield
            self.trains()
        finally:
            self.journal.note("", "harm", time=begin, until=time.monotonic(), nodes=names)

    @contextlib.contextmanager
    def replacing(self, name):
        with self.harming(name):
            yield self.crew.nodes[name]
            self.names.remove(name)
            self.trains()
            self.add()

    def kill(self, one):
        with self.replacing(one) as node:
            node.signal(signal.SIGKILL)

    def preempt(self, one):
        with self.replacing(one) as node:
            node.signal(signal.SIGTERM)

    def pause(self, one):
        """For longer than `unreachable_timeout`, and less than its lease."""
        self.crew.nodes[one].signal(signal.SIGSTOP)
        time.sleep(2)
        self.crew.nodes[one].signal(signal.SIGCONT)

    def flip_a_bit(self, one):
        """The first time, the node is repaired. The second time, it leaves."""
        since = time.monotonic()
        self.crew.nodes[one].signal(signal.SIGUSR1)
        self.until("a flipped bit goes unseen", lambda: self.journal.read("round", since=since))
        self.trains()
        with self.replacing(one) as node:
            node.signal(signal.SIGUSR1)

    def unplug(self, one):
        with self.harming(one), self.site.unplug(self.crew[one]):
            self.trains(one)

    def cut_link(self, one):
        """To the next rank, since gloo's ring would not miss another link."""
        ring = self.journal.read("step")[-1].nodes
        other = ring[(ring.index(one) + 1) % len(ring)]
        with self.harming(one, other), self.site.cut(self.crew[one], self.crew[other]):
            self.trains(one, other)

    def isolate(self, one):
        with self.harming(one), self.site.isolate(self.crew[one]):
            self.trains(one)

    def firewalled_newcomer(self, one):
        with self.harming(one):
            self.crew.nodes[one].signal(signal.SIGKILL)
            self.names.remove(one)
        with self.add(self.site.firewall):
            told = {"node": self.names[-1], "matching": LEFT_OUT}
            self.until("the newcomer is not told why", lambda: self.journal.read(**told))
            self.trains(self.names[-1])

    def lose_packets(self, _):
        with self.site.lose(2):
            time.sleep(4)

    @contextlib.contextmanager
    def etcd_down(self):
        self.server.kill()
        yield
        self.site.etcd_host.call(self.server.restart)

    def outage(self, _):
        with self.etcd_down():
            time.sleep(TTL + 1)
            self.trains()

    def kill_in_outage(self, one):
        with self.replacing(one) as node, self.etcd_down():
            node.signal(signal.SIGKILL)
            time.sleep(2)

    def restore(self, one):
        """From a copy of etcd's data that is two rounds old. All nodes then register again."""
        data, snapshot = self.folder / "etcd", self.folder / "snapshot"
        self.server.pause()
        shutil.copytree(data, snapshot)
        self.server.resume()
        self.kill(one)
        with self.harming(*self.names):
            with self.etcd_down():
                shutil.rmtree(data)
                snapshot.rename(data)
                since = time.monotonic()
            self.until("no round after a restore", lambda: self.journal.read("round", since=since))

    def kill_while_full(self, one):
        address = self.site.etcd_host.address, int(self.site.url.rpartition(":")[2])
        with self.replacing(one) as node:
            self.site.start(self.site.etcd_host, _operate, _fill, *address).recv()
            node.signal(signal.SIGKILL)
            time.sleep(3)
            self.site.start(self.site.etcd_host, _operate, _make_room, *address).recv()

    def past_rounds(self):
        return self.site.start(self.site.etcd_host, _history, self.site.url).recv().rounds

    def finish(self):
        stop_file(self.journal).touch()
        self.until("training does not end", lambda: len(self.journal.read("done")) == NODES)

    def check(self):
        """Returns the history, and the violations in it."""
        history = [vars(each) | {"op": each.kind} for each in self.journal.read()]
        undisturbed = []
        if ends := self.journal.read("done"):
            alone = Crew(self.site, Journal(self.folder / "undisturbed"))
            alone.start(learner, ["alone"], 1, 1, timeout=60, run_id="alone", steps=ends[0].step)
            undisturbed = alone.journal.wait_for("done").weights
        return history, checker.training_violations(history, undisturbed)


def disturbed(disturb, **settings):
    """Train while `disturb(training)` runs. Returns the history, and the violations in it."""
    with tempfile.TemporaryDirectory() as name:
        folder, quota = Path(name), f"--quota-backend-bytes={QUOTA_MB << 20}"
        with Site({"data_dir": folder / "etcd", "flags": lambda _: [quota]}) as site:
            training = Training(site, folder, **settings)
            try:
                for _ in range(NODES):
                    training.add()
                training.trains()
                disturb(training)
                training.finish()
            except StuckError as error:
                training.journal.note("", "stuck", text=str(error))
            return training.check()


def run(seed, count, deck=DECK, **settings):
    def inject(training):
        rng = random.Random(seed)
        for fault in harness.schedule(seed, count, deck):
            time.sleep(rng.uniform(0, 0.2))
            victim = rng.choice(training.names)
            training.journal.note("", "fault", name=fault, victim=victim)
            names, began = set(training.names), training.past_rounds()[-1].began
            since = time.monotonic()
            getattr(training, fault)(victim)
            training.trains()
            # At once, since a restore takes the history back too.
            ended = [p for p in training.past_rounds() if p.began >= began and not p.running]
            endings = [[[each.reason, each.node_id] for each in past.endings] for past in ended]
            harms, new = training.journal.read("harm", since=since), {*training.names} - names
            victims = [victim, *(node for harm in harms for node in harm.nodes)]
            training.journal.note(
                "", "told", name=fault, victims=victims, new=sorted(new), rounds=endings
            )

    return disturbed(inject, **settings)


def _history(pipe, url):
    return asyncio.run(Job(url, "job").history())


def _operate(pipe, work, host, port):
    async def connected():
        async with aetcd.Client(host, port) as client:
            await work(client)

    asyncio.run(connected())


async def _fill(client):
    with contextlib.suppress(Exception):  # Whether it was the alarm shows below.
        for index in range(10 * QUOTA_MB):
            await client.put(b"ballast/%d" % index, bytes(1 << 20))
    assert [alarm async for alarm in client.list_alarms()], "etcd is not full"


async def _make_room(client):
    """The remedy that asyncrdzv logs."""
    deleted = await client.delete_prefix(b"ballast/")
    await client.compact(deleted.header.revision, physical=True)
    await client.defragment()
    async for alarm in client.list_alarms():
        await client.disarm_alarm(alarm.member_id)
