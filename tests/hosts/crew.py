"""One job on a `Site`, with a host for each node. Nodes and their hosts are named by a letter."""

import asyncio
import re
import signal
import time
import traceback

from asyncrdzv import Job
from tests.torch.zygote import eventually

#: For nodes whose lifeline a test must find. Each has a host to itself, so the port is free.
LIFELINE = 7000
#: A lease that no test waits out, so whatever is found sooner was found in another way.
HUGE = 3600
#: Matches what a node logs when it is left out.
LEFT_OUT = "cannot reach(?! etcd)"


class Crew:
    def __init__(self, site, journal):
        self.site, self.journal = site, journal
        self.hosts, self.nodes = {}, {}

    def __getitem__(self, name):
        if name not in self.hosts:
            self.hosts[name] = self.site.host(name)
        return self.hosts[name]

    def start(self, program, names, least, most, **settings):
        """Run one of programs.py on each of these hosts."""
        settings = {"lease_ttl": HUGE} | settings
        for name in names:
            arguments = (self.journal, self.site.url, name, least, most)
            self.nodes[name] = self.site.start(self[name], _run, program, *arguments, **settings)

    def world(self, names, since=0):
        """Wait until just these nodes are at work together. Returns their entries."""
        names = "".join(sorted(names))
        return [self.journal.wait_for("round", node=n, names=names, since=since) for n in names]

    def status(self, holds=lambda status: True):
        """The job's status, once that holds of it."""
        observer = self.site.start(self.site.etcd_host, _observe, self.site.url)
        while not holds(status := observer.recv()):
            pass
        observer.signal(signal.SIGKILL)
        return status

    def stays(self, names, seconds):
        """Assert that for so long these nodes remain in the round that they are in now."""
        before = self.status()
        time.sleep(seconds)
        after = self.status()
        assert (after.round, after.state) == (before.round, "current"), str(self.journal)
        assert sorted(node.node_id for node in after.nodes) == sorted(names), str(self.journal)

    def watched(self, name, by):
        """Wait until the lifeline of this node has greeted one of those."""
        theirs = {address for other in by for address in self[other].addresses}

        def greeted():
            table = self[name].run("ss", "-HOtni", "state", "established", f"sport = :{LIFELINE}")
            callers = re.findall(r"([\da-f.:]+)\]?:\d+ +[a-z].* bytes_acked:", table)
            return theirs & {address.removeprefix("::ffff:") for address in callers}

        eventually(greeted, lambda: f"none of {by} holds the lifeline of {name}")


def _run(pipe, program, journal, url, name, *arguments, **settings):
    journal.note_logs(name)
    try:
        program(journal, url, name, *arguments, **settings)
    except BaseException:
        journal.note(name, "raised", text=traceback.format_exc())


def _observe(pipe, url):
    async def report():
        async for event in Job(url, "job").events():
            pipe.send(event.status)

    asyncio.run(report())
