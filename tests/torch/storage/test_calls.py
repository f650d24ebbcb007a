"""Storage that hangs is given up, and costs a bounded number of threads and no memory."""

import os
import threading
import weakref

import pytest

from asyncrdzv._runtime.time import Deadline
from asyncrdzv.torch._checkpoint.calls import Calls, OutageError
from asyncrdzv.torch._checkpoint.storage import open_storage
from tests.torch.zygote import eventually


def test_threads_are_bounded_and_calls_come_again():
    calls, back, begun = Calls(0.01), threading.Event(), []

    def hang(tick):
        begun.append(threading.current_thread())
        back.wait()

    for pauses_pass in False, True:
        for _ in range(20):
            calls._pause = Deadline(0 if pauses_pass else 60)
            with pytest.raises(OutageError):
                calls.run(hang, OSError)
        eventually(lambda count=6 if pauses_pass else 1: len(begun) == count)
    back.set()
    for thread in begun:
        thread.join()
    calls.patience = 60
    assert calls.run(lambda tick: "done", OSError) == "done"


def test_a_write_that_is_given_up_lets_go_of_its_data_and_leaves_no_file(tmp_path, monkeypatch):
    class State:
        def __iter__(self):
            yield from [bytes(2**18)] * 3

    storage, back, state = open_storage(tmp_path, 0.3), threading.Event(), State()
    monkeypatch.setattr(os, "fsync", lambda _: back.wait())
    with pytest.raises(OutageError, match=r"no progress for 0\.3 s"):
        storage.write("file", state)
    alive = weakref.ref(state)
    del state
    assert alive() is None
    back.set()
    eventually(lambda: not storage.calls._count_stuck())
    assert os.listdir(tmp_path) == []
