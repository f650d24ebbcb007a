"""`launch`, with workers that have no torch. Their functions are local, and so go by value."""

import asyncio
import contextlib
import functools
import os
import signal
import sys
import threading
import time
from datetime import timedelta

import anyio
import psutil
import pytest

from asyncrdzv import (
    BlockingRendezvous,
    BlockingStore,
    ConfigError,
    JobFinishedError,
    Rendezvous,
    RendezvousError,
    Store,
    WorkerFailedError,
    launch,
)
from tests.support import Raw, ids, start, status_when

pytestmark = pytest.mark.usefixtures("no_torch")


def regrouping():
    async def main():
        async with Rendezvous.from_env() as node:
            with contextlib.suppress(JobFinishedError):
                while True:
                    membership = await node.join()
                    await membership.changed()
        return membership.rank, os.getpid()

    return main


async def round_of(run, *names, after=0):
    def holds(status):
        is_new = status.state == "current" and status.fencing_token > after
        return is_new and not status.gone and sorted(ids(status.nodes)) == list(names)

    return await status_when(run.url, holds, run.job.run_id)


async def test_a_function_runs_on_a_private_etcd_and_leaves_nothing(new_children, capsys):
    class Result:
        def __init__(self, seen):
            self.seen = seen

    def main():
        assert "torch" not in sys.modules
        local_rank = os.environ["LOCAL_RANK"]
        time.sleep(int(local_rank) / 2)  # The first round waits, though last_call is 0.
        with BlockingRendezvous.from_env() as node:
            membership = node.join()
            print("hello from", local_rank)
            print("warning from", local_rank, file=sys.stderr)
            seen = membership.all_gather("local", local_rank)
            meta = membership.nodes()[0].meta
        return Result((seen, meta)) if membership.rank == 0 else threading.Lock()

    options = {"last_call": timedelta(0), "meta": {"a": "b"}}
    run = await asyncio.create_task(launch(main, nodes=2, max_nodes=4, **options))
    assert len(run.pids) == 2
    assert [report async for report in run.job.reports()] == []
    result = await run.wait()
    assert (type(result), result.seen) == (Result, ([b"0", b"1"], {"a": "b"}))
    assert await run.wait() is result
    assert (run.pids, new_children()) == ([], set())
    out, err = capsys.readouterr()
    assert sorted(out.splitlines()) == ["[worker 0]:hello from 0", "[worker 1]:hello from 1"]
    assert "[worker 1]:warning from 1" in err
    for late in run.resize(1), run.job.assign(lr=1):
        with pytest.raises(JobFinishedError):
            await late


async def test_workers_are_replaced_added_and_removed(url, new_children):
    async with launch(regrouping(), nodes=1, url=url, node_id="w", last_call=600) as run:
        await run.resize(2)  # Before any has joined.
        token = (await round_of(run, "w-0", "w-1")).fencing_token
        for pid in (victims := run.pids):  # The new run gets the new size too.
            os.kill(pid, signal.SIGKILL)
        await round_of(run, "w-0", "w-1", after=token)
        assert not set(run.pids) & set(victims)
        await run.resize(3)
        assert (await round_of(run, "w-0", "w-1", "w-2")).max_nodes == 3
        first, second, _ = run.pids
        await run.resize(2)
        assert run.pids == [first, second]
        assert (await round_of(run, "w-0", "w-1")).max_nodes == 2
        with pytest.raises(RendezvousError, match="only run_elastic"):
            await run.job.checkpoint()
        assert not any(b"main" in kv.value for kv in (await Raw(url).list()).values())
        await run.job.evict("w-0")
        await round_of(run, "w-1")
        await run.job.finish()
        assert await run.wait() == (0, second)
    assert not new_children()


async def test_a_first_round_does_not_wait_for_workers_that_were_removed(url):
    async with launch(regrouping(), nodes=2, max_nodes=2, url=url, node_id="w", last_call=0) as run:
        await run.resize(1)
        assert (await round_of(run, "w-0")).max_nodes == 2
        with pytest.raises(ConfigError, match="above max_nodes"):
            await run.resize(3)
    with pytest.raises(RendezvousError, match="stopped"):
        await run.wait()


async def test_a_first_round_does_not_wait_for_a_removed_worker_that_began_the_run(url):
    def main():
        from asyncrdzv._rendezvous.coordinator.coordinator import Coordinator

        if os.environ["LOCAL_RANK"] == "1":  # It ends before the run has a lease of its own.
            Coordinator.lead = lambda *_: asyncio.Event().wait()
        else:
            with BlockingStore(url, prefix="test") as store:
                store.get("resized")
        with BlockingRendezvous.from_env() as node:
            return node.join().world_size

    async with launch(main, nodes=2, url=url, node_id="w", lease_ttl=600) as run:
        await status_when(url, lambda status: status.coordinator == "w-1", run.job.run_id)
        await run.resize(1)
        async with Store(url, prefix="test") as store:
            await store.set("resized", "")
        assert await run.wait() == 1


async def test_the_first_failure_is_raised_once_no_restart_is_left(url, new_children):
    def main():
        if os.environ["LOCAL_RANK"] == "0":
            time.sleep(600)
        raise KeyError(f"attempt {os.environ['TORCHELASTIC_RESTART_COUNT']}")

    run = await launch(main, nodes=2, url=url, max_restarts=1)
    with pytest.raises(WorkerFailedError, match=r"(?s)raise KeyError.*KeyError: 'attempt 0'"):
        await run.wait()
    assert not new_children()


async def test_a_script_gets_its_arguments_as_they_are(url, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a b.py").write_text("import sys; print(sys.argv[1:])")
    run = await launch([tmp_path / "a b.py", "$local_rank", "$$ *"], url=url)
    assert await run.wait() is None
    assert capsys.readouterr().out == "[worker 0]:['$local_rank', '$$ *']\n"


async def test_cancelling_leaves_no_process(url, new_children):
    def stubborn():
        signal.signal(signal.SIGTERM, lambda *_: BlockingStore(url, prefix="p").set("told", ""))
        BlockingStore(url, prefix="p").set("runs", "")
        time.sleep(600)

    starting = await start(launch(stubborn))
    while not new_children():
        await asyncio.sleep(0.01)
    starting.cancel()
    await asyncio.wait([starting])
    assert (starting.cancelled(), new_children()) == (True, set())

    with anyio.CancelScope() as scope:
        async with launch(functools.partial(time.sleep, 600), url=url) as run:
            scope.cancel()
            await run.wait()
    assert not new_children()

    async with Store(url, prefix="p") as store:
        run = await launch(stubborn, url=url)
        await store.wait(["runs"])
        (await start(run.wait())).cancel()
        stopping = await start(run.stop())
        await store.wait(["told"])
    assert psutil.pid_exists(run.pids[0])
    stopping.cancel()
    await asyncio.wait([stopping])
    assert not new_children()


async def test_bad_arguments_start_nothing(new_children):
    lock = threading.Lock()
    for target, options, message in [
        (lambda rank: None, {}, "no arguments"),
        (lambda: lock, {}, "cannot send .* pickle"),
        ("train.py --lr 1", {}, "list of strings"),
        ([__file__, 1], {}, "list of strings.* a list with 1 in it"),
        (["python", __file__], {}, "leave out 'python'"),
        (["missing.py"], {}, "no script 'missing.py'"),
        (print, {"nodes": 0}, "nodes must be an integer"),
        (print, {"nodes": 3, "max_nodes": 2}, "above max_nodes"),
        (print, {"min_nodes": 2}, "below min_nodes"),
        (print, {"max_restarts": -1}, "max_restarts"),
        (print, {"lease_ttl": 1}, "lease_ttl"),
        (print, {"lastcall": 1}, "nearest is 'last_call'"),
        (print, {"args": (1,)}, "functools.partial"),
        (print, {"url": "redis://127.0.0.1"}, "redis"),
    ]:
        with pytest.raises(ConfigError, match=message):
            await launch(target, **options)
    assert not new_children()
