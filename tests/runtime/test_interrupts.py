"""Ctrl-C ends a blocking call and its work, at whichever moment it comes."""

import signal
import threading

import anyio
import pytest

from asyncrdzv._runtime import bridge
from tests.support import python


class Endless:
    def __init__(self):
        self.began, self.ended = threading.Event(), threading.Event()

    async def work(self):
        self.began.set()
        try:
            await anyio.sleep_forever()
        finally:
            self.ended.set()


def test_while_the_work_is_handed_over(monkeypatch):
    """The likeliest moment, since waking the loop lets go of the GIL."""
    endless, loop = Endless(), bridge._start()

    def hand_over(*call):
        monkeypatch.undo()
        loop.call_soon_threadsafe(*call)
        endless.began.wait()
        raise KeyboardInterrupt

    monkeypatch.setattr(loop, "call_soon_threadsafe", hand_over)
    with pytest.raises(KeyboardInterrupt):
        bridge.block(endless.work())
    assert endless.ended.wait(30)


def test_a_signal_that_does_not_wake_the_caller():
    """One that comes just before the caller sleeps has the effect of one for another thread."""
    endless = Endless()

    def interrupt():
        endless.began.wait()
        signal.raise_signal(signal.SIGINT)

    threading.Thread(target=interrupt).start()
    with pytest.raises(KeyboardInterrupt):
        bridge.block(endless.work())
    assert endless.ended.wait(30)


STORM = """
import contextlib, random, signal
from asyncrdzv._runtime import bridge

async def answer():
    return 42

def interrupt(*_):
    global interrupts
    interrupts += 1
    raise KeyboardInterrupt

bridge.block(answer())
signal.signal(signal.SIGALRM, interrupt)
moments, interrupts = random.Random(0), 0
for so_far in range(3000):
    with contextlib.suppress(KeyboardInterrupt):
        signal.setitimer(signal.ITIMER_REAL, moments.uniform(1e-5, 4e-4))
        while interrupts == so_far:
            bridge.block(answer())
print(bridge.block(answer()))
"""


def test_no_moment_stops_the_loop_or_raises_another_error():
    assert python("-c", STORM).stdout == "42\n"
