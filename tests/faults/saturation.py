"""`unreachable_timeout=1` must drop no node when the cores are busy and packets are lost."""

import contextlib
import subprocess
import sys
import time

import psutil

from tests.faults import training
from tests.torch.nodes import LONG

PERCENT_LOST = 2
TTL = 10

_BUSY = "import time\nend = time.monotonic() + {}\nwhile time.monotonic() < end: pass"


def run(seconds, loops):
    """Returns the history, the violations in it, and what was measured meanwhile."""
    measured = {}

    def saturate(job):
        with job.site.lose(PERCENT_LOST), contextlib.ExitStack() as stack:
            begin, resent = time.monotonic(), _resent(job)
            for _ in range(loops):
                loop = subprocess.Popen([sys.executable, "-c", _BUSY.format(seconds)])
                stack.callback(stack.enter_context(loop).kill)
            measured["% of the cores in use"] = psutil.cpu_percent(seconds)
            measured["segments sent again"] = _resent(job) - resent
        measured["steps"] = len(job.journal.read("step", since=begin, node=job.names[0]))
        measured["new rounds"] = len({e.token for e in job.journal.read("round", since=begin)})
        job.trains()
        # The control: the nodes were still on the watch, and find silence before a lease ends.
        victim = job.names[-1]
        with job.harming(victim), job.site.unplug(job.crew[victim]):
            begin = time.monotonic()
            job.trains(victim)
            found = job.journal.read("round", since=begin)[0].time - begin
            measured["s to a round without a host that was then unplugged"] = round(found, 1)
        if found > TTL / 2:
            raise training.StuckError("a silent host was left to its lease")

    settings = {"unreachable_timeout": 1, "lease_ttl": TTL, "timeout": LONG}
    return *training.disturbed(saturate, **settings), measured


def _resent(job):
    counts = 0
    for name in job.names:
        table = job.crew[name].run("grep", "^Tcp:", "/proc/net/snmp")
        heads, values = map(str.split, table.splitlines())
        counts += int(values[heads.index("RetransSegs")])
    return counts
