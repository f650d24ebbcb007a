"""`asyncrdzv watch`, in a process of its own."""

import asyncio
import json
import os
import pty
import signal

from asyncrdzv import Rendezvous
from tests.cli.command import started


async def line(process):
    return await asyncio.to_thread(process.stdout.readline)


async def test_it_prints_each_event_as_it_comes_until_ctrl_c(nodes):
    with started("watch", "gpt") as watch:

        async def said():
            return " ".join((await line(watch)).split()[1:])

        assert await said() == "snapshot there is no job 'gpt' yet"
        await nodes.start("a")
        assert [await said(), await said()] == ["started a run of size 2", "arrived a on gpu"]
        await nodes.form("[b]\x1b")
        assert await said() == r"arrived '[b]\x1b' on gpu"
        assert await said() == r"round 1, with a world size of 2: '[b]\x1b', a"
        await nodes.by_id["a"].leave()
        assert await said() == "left a (rank 1) on gpu"
        assert await said() == "changed round 1 is outdated"
        watch.send_signal(signal.SIGINT)
        assert (watch.wait(), watch.stderr.read()) == (130, "")


async def test_json_is_a_line_an_event_and_a_closed_pipe_ends_it_quietly(nodes):
    await nodes.form("a", "b")
    with started("watch", "gpt", "--json") as as_json, started("watch", "gpt") as as_text:
        event = json.loads(await line(as_json))
        assert (event["kind"], event["status"]["world_size"]) == ("snapshot", 2)
        assert "job 'gpt' is current in round 1: a, b" in await line(as_text)
        as_json.stdout.close()
        as_text.stdout.close()
        await nodes.start("spare")
        for watch in (as_json, as_text):
            assert (watch.wait(), watch.stderr.read()) == (141, "")


async def test_a_terminal_also_gets_the_table(nodes, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    await nodes.form("a", "b")
    ours, theirs = pty.openpty()
    with open(ours, "rb", buffering=0) as screen, started("watch", "gpt", stdout=theirs) as watch:
        os.close(theirs)
        shown = b""

        def read_until(text):
            nonlocal shown
            while text not in shown:
                shown += screen.read(4096)

        read_until(b"RANK")
        await nodes.start("c")
        read_until(b"spare")
        watch.send_signal(signal.SIGINT)
        read_until(b"\x1b[?25h")  # The cursor is back.
        assert watch.wait() == 130
        assert b"arrived" in shown


async def test_it_reports_an_outage_and_goes_on(etcd):
    with started("watch", "gpt", "--url", etcd.url) as watch:
        assert "snapshot" in await line(watch)
        etcd.members[0].kill()
        assert "cannot reach etcd" in await asyncio.to_thread(watch.stderr.readline)
        etcd.members[0].restart()
        async with Rendezvous(etcd.url, run_id="gpt", min_nodes=1) as node:
            await node.join()
        assert [(await line(watch)).split()[1] for _ in range(3)] == ["started", "arrived", "round"]
