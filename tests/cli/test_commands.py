"""status, evict, finish and reset, on real jobs."""

import json
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest

from asyncrdzv import EvictedError, Job, JobFinishedError, Rendezvous
from asyncrdzv._etcd import ops
from asyncrdzv._runtime import bridge, handle_of
from asyncrdzv._runtime.time import Deadline
from tests.cli.command import run, run_blocking


async def damage(url, run_id):
    job = handle_of(Job(url, run_id))
    await bridge.call(
        job.connection.txn([], [ops.put(job.keys.run, b"junk", 0)], deadline=Deadline(30))
    )


async def test_status_lists_every_job(nodes, url):
    assert await run("status") == (0, f"no jobs at {url}\n", "")
    assert json.loads((await run("status", "--json")).out) == []
    await nodes.form("a", "b")
    await nodes.start("spare")
    await nodes.start("c", run_id="bert", min_nodes=4, max_nodes=8, node_unit=2)
    assert (await run("status")).rows == [
        "JOB STATE ROUND NODES SIZE SPARES WAITING FOR",
        "bert forming - 1 4 to 8 in steps of 2 0 3 more nodes",
        "gpt current 1 2 2 1",
    ]
    listed = json.loads((await run("--json", "status")).out)
    assert [(job["run_id"], job["round"]) for job in listed] == [("bert", 0), ("gpt", 1)]


async def test_status_shows_ranks_hosts_spares_and_who_is_awaited(nodes):
    await nodes.form("a", "b", "c", min_nodes=3, meta={"zone": "east"})
    await nodes.start("d", min_nodes=3, host="other")
    await nodes.by_id["b"].leave()
    await nodes.until(lambda status: status.change)
    nodes.join("a")
    await nodes.until(lambda status: status.state == "broken")
    assert (await run("status", "gpt")).rows == [
        "job gpt",
        "state broken: 'b' (rank 1) left",
        "round 1, with a world size of 3",
        "size 3",
        "waiting for c to rejoin",
        "",
        "RANK NODE HOST STATE META",
        "0 a gpu rejoined zone=east",
        "1 b gpu gone zone=east",
        "2 c gpu awaited zone=east",
        "- d other spare",
    ]
    status = json.loads((await run("status", "gpt", "--json")).out)
    assert status["waiting_for"] == [
        {"node_id": "c", "rank": 2, "host": "gpu", "meta": {"zone": "east"}}
    ]


async def test_users_text_stays_text(nodes):
    markup, codes, long = "[/bold] :smile: é/ü", "\x1b[2J\nrow", "n" * 200
    await nodes.form(markup, codes, long, run_id=markup, min_nodes=3, meta={codes: markup})
    assert markup in (await run("status")).out
    shown = (await run("status", markup)).out
    assert all(text in shown for text in (long, f"{codes!r}={markup}"))
    assert len(shown.splitlines()) == 9
    status = json.loads((await run("status", markup, "--json")).out)
    assert {node["node_id"] for node in status["nodes"]} == {markup, codes, long}
    refused, evicted = await run("reset", markup), await run("evict", markup, codes)
    assert (refused.code, evicted.code) == (1, 0)
    assert "\x1b" not in shown + refused.err + evicted.out


async def test_evict_removes_the_node(nodes):
    a, _ = await nodes.form("a", "b")
    missed = await run("evict", "gpt", "B")
    assert (missed.code, missed.out) == (1, "")
    assert "no node 'B'; its nodes are a, b" in missed.err
    done = await run("evict", "gpt", "b", "--json")
    assert (done.code, json.loads(done.out)) == (0, {"run_id": "gpt", "evicted": "b"})
    assert (await a.changed()).reason == "evicted"
    with pytest.raises(EvictedError):
        await nodes.by_id["b"].join()


async def test_finish_ends_the_run_and_lingers(nodes, url):
    await nodes.form("a", min_nodes=1)
    await nodes.start("spare", min_nodes=1)
    assert (await run("finish", "gpt", "--linger", "300"))[:2] == (0, "finished job 'gpt'\n")
    with pytest.raises(JobFinishedError):
        await nodes.joins["spare"]
    await nodes.by_id["a"].leave()
    with pytest.raises(JobFinishedError):
        await Rendezvous(url, run_id="gpt", min_nodes=1).join()
    assert (await run("status", "gpt")).rows[:2] == ["job gpt", "state finished"]


async def test_reset_refuses_a_live_job_without_force(nodes):
    a, _ = await nodes.form("a", "b")
    await nodes.form("c", run_id="gpt2", min_nodes=1)
    await a.store.set("key", "kept")
    refused = await run("reset", "gpt")
    assert refused.code == 1
    assert "is live (a, b)" in refused.err
    assert "--force" in refused.err
    assert await a.store.get("key") == b"kept"
    assert (await run("reset", "gpt", "--force"))[:2] == (0, "deleted job 'gpt'\n")
    await a.changed()
    assert (await run("status")).rows[1:] == ["gpt2 current 1 1 1 0"]


async def test_a_damaged_job_hides_no_other_and_can_be_reset(nodes, url):
    await nodes.form("a", "b")
    await damage(url, "bad")
    listed = await run("status")
    assert (listed.code, listed.rows[1:]) == (1, ["gpt current 1 2 2 0"])
    assert "damaged" in listed.err
    assert json.loads((await run("reset", "bad", "--json")).out)["deleted"] is True
    assert (await run("status")).code == 0


@pytest.mark.parametrize(
    "argv", ["status nope", "finish nope", "evict nope a", "status nope --json"]
)
def test_an_unknown_job_exits_with_1(argv):
    result = run_blocking(*argv.split())
    assert (result.code, result.out) == (1, "")
    assert "'nope'" in result.err


def test_resetting_an_unknown_job_says_so():
    assert run_blocking("reset", "x") == (0, "there is no job 'x', so nothing was deleted\n", "")


@pytest.mark.parametrize(
    ("argv", "cause"),
    [
        ([], "required: COMMAND"),
        (["evict", "gpt"], "required: node_id"),
        (["reset", "gpt", "--for"], "unrecognized arguments"),
        (["status", ""], "run_id"),
        (["status", "--url", " "], "set ASYNCRDZV_URL"),
        (["status", "--url", "redis://127.0.0.1"], "bad etcd URL"),
        (["status", "--url", "127.0.0.1:port"], "write etcd://[user@]host[:port]"),
        (["status", "--timeout", "-1"], "timeout must be"),
        (["finish", "gpt", "--linger", "nan"], "linger must be"),
    ],
)
def test_bad_input_exits_with_2(argv, cause):
    result = run_blocking(*argv)
    assert (result.code, result.out) == (2, "")
    assert cause in result.err


def test_the_flag_beats_the_variable_before_or_after_the_command(url):
    other = f"{url}-other"
    assert other in run_blocking("--url", other, "status").out
    assert other in run_blocking("status", "--url", f" {other}/ ").out


def test_no_answer_from_etcd_exits_with_3(etcd):
    etcd.members[0].kill()
    for argv in ("status", "status a", "watch a", "evict a b", "finish a", "reset a"):
        result = run_blocking(*argv.split(), "--url", etcd.url, "--timeout", "0.1")
        assert (result.code, result.out) == (3, "")
        assert etcd.url.removeprefix("etcd://") in result.err


@pytest.mark.parametrize("before", ["", "status", "status gpt", "reset", "finish gpt --linger"])
def test_a_misplaced_url_does_not_show_its_password(before, url):
    result = run_blocking(*before.split(), url.replace("//", "//me:s3cret@"))
    assert "me:***@" in result.out + result.err
    assert "s3cret" not in result.out + result.err


def test_the_installed_command_runs():
    command = [Path(sys.executable).with_name("asyncrdzv"), "--version"]
    assert subprocess.check_output(command, text=True) == f"asyncrdzv {version('asyncrdzv')}\n"


async def test_status_names_the_hosts_that_are_not_whole(nodes):
    for name in "a0", "a1", "b0":
        await nodes.start(name, min_nodes=4, nodes_per_host=2, host=name[0])
    assert (await run("status", "gpt")).rows[2:] == [
        "size 4, 2 to a host",
        "waiting for 1 more whole host (incomplete: b)",
        "",
        "RANK NODE HOST STATE META",
        "- a0 a waiting",
        "- a1 a waiting",
        "- b0 b host incomplete",
    ]
