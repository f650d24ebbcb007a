"""A bug in any of a node's background work costs that node its place, and nothing else."""

import asyncio

import pytest

from asyncrdzv import RendezvousError, StaleRoundError
from asyncrdzv._rendezvous.coordinator.coordinator import Coordinator
from asyncrdzv._rendezvous.coordinator.election import Election
from asyncrdzv._rendezvous.lifeline import challenge
from asyncrdzv._rendezvous.lifeline.line import Line, LineState
from asyncrdzv._rendezvous.lifeline.listener import Listener
from asyncrdzv._rendezvous.node import registration
from asyncrdzv._rendezvous.node.registration import Registration
from asyncrdzv._rendezvous.reach import Prober
from asyncrdzv._runtime import bridge, handle_of
from asyncrdzv._runtime.time import Deadline
from tests.support import Raw, join_all, node, reaches, start, status_when

#: Only giving up its lease can make a node go within a test's time.
FOR_EVER = {"lease_ttl": 3600, "last_call": 600}


class Bug(Exception):
    pass


def fail(*args):
    raise Bug


class Job:
    """Nodes a, b and c. The victim is a, which coordinates."""

    def __init__(self, url, monkeypatch):
        self.url, self.monkeypatch, self.raw = url, monkeypatch, Raw(url)
        self.nodes = [node(url, name, 2, 3, **FOR_EVER) for name in "abc"]
        self.trigger = None

    async def form(self):
        first = await start(self.nodes[0].join())
        await status_when(self.url, lambda status: status.coordinator == "a")
        self.members = await asyncio.gather(first, *(each.join() for each in self.nodes[1:]))
        self.victim = handle_of(self.nodes[0])._node._registration

    def fails_for_the_victim(self, owner, name, is_victims):
        """Make a method raise, whenever `is_victims` says so of its arguments."""
        original = getattr(owner, name)
        self.monkeypatch.setattr(
            owner, name, lambda *args: fail() if is_victims(*args) else original(*args)
        )

    def task_fails_on_trigger(self, owner, name):
        """The first call of a coroutine function, which is the victim's, raises at `pull`."""
        original = getattr(owner, name)

        async def doomed(*args):
            self.monkeypatch.setattr(owner, name, original)
            self.trigger = asyncio.Event()
            await self.trigger.wait()
            raise Bug

        self.monkeypatch.setattr(owner, name, doomed)

    async def pull(self):
        async def pull():
            self.trigger.set()

        await bridge.call(pull())


async def renewing(job):
    job.task_fails_on_trigger(registration, "keep_alive")
    await job.form()
    await job.pull()


async def renewing_the_run(job):
    job.task_fails_on_trigger(Coordinator, "_renew_run")
    await job.form()
    await job.pull()


async def following(job):
    await job.form()
    job.fails_for_the_victim(Registration, "_react", lambda self: self is job.victim)
    await job.raw.put("jobs/job/control/news", b"")


async def watching(job):
    await job.form()
    watch = job.victim._control._watch
    job.monkeypatch.setattr(watch, "_receive", lambda *args, **kwargs: fail())
    await job.raw.put("jobs/job/control/news", b"")


async def coordinating(job):
    await job.form()
    job.fails_for_the_victim(
        Coordinator, "_run_timers", lambda self, _: self._config.node_id == "a"
    )
    await job.raw.put("jobs/job/left/news", b"")


async def being_a_candidate(job):
    await job.form()
    original = Election._be_a_candidate

    async def be_a_candidate(self, me, place):
        await (fail() if me.node_id == "a" else original(self, me, place))

    job.monkeypatch.setattr(Election, "_be_a_candidate", be_a_candidate)
    await job.raw.delete("jobs/job/control/coordinator")


async def listening(job):
    await job.form()
    listener = job.victim._lifeline._listener
    job.fails_for_the_victim(Listener, "_hear", lambda self, _: self is listener)
    _, writer = await asyncio.open_connection(*listener.address.split(":"))
    writer.close()


async def watching_a_lifeline(job):
    await job.form()
    job.fails_for_the_victim(Line, "_dial", lambda self: self._tasks is job.victim._tasks)

    async def cut_its_lines():
        for watched in list(job.victim._lifeline._watched.values()):
            for line in watched._lines.values():
                line.state = LineState.HEARD
                line._fail(ConnectionResetError())

    await bridge.call(cut_its_lines())


async def answering_a_challenge(job):
    async def answer(*args):
        raise Bug

    job.monkeypatch.setattr(challenge, "answer", answer)
    await job.form()
    await job.raw.put(f"jobs/job/control/challenge/{job.victim.as_past.registration:x}", b"{}")


async def taking_a_test_call(job):
    async def call_back(self, caller, address):
        caller.close()
        raise Bug

    await job.form()
    rounds = map(handle_of, job.members)
    await asyncio.gather(*(bridge.call(each.connect("b", None, Deadline(60))) for each in rounds))
    job.monkeypatch.setattr(Prober, "_call_back", call_back)
    port = handle_of(job.nodes[0])._node.connectivity._prober.port
    _, writer = await asyncio.open_connection("127.0.0.1", port)
    writer.close()


@pytest.mark.parametrize(
    "provoke",
    [
        renewing,
        renewing_the_run,
        following,
        watching,
        coordinating,
        being_a_candidate,
        listening,
        watching_a_lifeline,
        answering_a_challenge,
        taking_a_test_call,
    ],
)
async def test_the_job_goes_on_without_the_node_and_its_user_gets_the_error(
    url, monkeypatch, provoke
):
    job = Job(url, monkeypatch)
    await provoke(job)
    (a, b, c), (ma, mb, _) = job.nodes, job.members
    change = await mb.changed()
    assert (change.reason, change.nodes[0].node_id) == ("died", "a")
    assert [m.world_size for m in await join_all([b, c])] == [2, 2]
    await reaches(ma, "over")
    with pytest.raises(StaleRoundError):
        await ma.store.get("k")
    with pytest.raises(RendezvousError, match=r"background tasks raised Bug\(\)") as caught:
        await a.join()
    assert isinstance(caught.value.__cause__, Bug)


async def test_leaving_raises_it_too_and_the_node_can_come_back(url, monkeypatch):
    job = Job(url, monkeypatch)
    await renewing(job)
    await reaches(job.members[0], "over")
    with pytest.raises(RendezvousError, match="Bug"):
        async with job.nodes[0]:
            pass
    returning = await start(job.nodes[0].join())
    await status_when(url, lambda status: status.spares)
    await join_all(job.nodes[1:])
    assert (await returning).world_size == 3


async def test_a_node_that_waits_gets_it_at_once(url, monkeypatch):
    monkeypatch.setattr(Coordinator, "_run_timers", fail)
    with pytest.raises(RendezvousError, match="Bug"):
        await node(url, "a", 2, **FOR_EVER).join()
    assert not await Raw(url).list("jobs/job/members/")
