import asyncio
import json
import re
import signal
import subprocess
import urllib.request

import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from asyncrdzv._cli.metrics import JobsCollector
from asyncrdzv._protocol.keys import HistoryKeys
from tests.cli.command import COMMAND, run
from tests.support import Raw, form, join_all, nobody_listening, node, start, waiting

NASTY = "[red]\x1b[2J"


@pytest.fixture(autouse=True)
def url_in_the_environment(url, monkeypatch):
    monkeypatch.setenv("ASYNCRDZV_URL", url)


async def test_history_shows_rounds_totals_and_errors_as_text(url):
    (a, b), _ = await form(url, "ab", 1, host="gpu-1")
    await b.__aexit__(ValueError, ValueError(f"{NASTY}\nsecond line"), None)
    await a.join()
    result = await run("history", "job")
    head, first, second, _, share, caveat, hosts, _, *details = result.rows
    assert head == "ROUND BEGAN LASTED SIZE COMMIT LOST WHY IT ENDED"
    when = r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d"
    assert re.fullmatch(rf"1 {when} \S+ s 2 - \S+ s 'b' on gpu-1 raised an error", first)
    assert re.fullmatch(rf"2 {when} - 1 - - still running", second)
    assert re.match(r"[\d.]+% of the time went to training", share)
    assert "the start of new workers" in caveat
    assert hosts == "the hosts that failed most: gpu-1 (1)"
    assert details[1:] == [repr(f"ValueError: {NASTY}"), "second line"]
    found = json.loads((await run("history", "job", "--json")).out)
    assert found["rounds"][0]["endings"][0]["detail"] == f"ValueError: {NASTY}\nsecond line"
    assert re.search(
        rf"last change +{when} \(.* ago\): 'b' on gpu-1 raised", (await run("status", "job")).out
    )


async def test_a_job_that_has_ended_has_a_history_until_it_is_reset(url):
    (a,), _ = await form(url, "a")
    await a.leave()
    assert "asyncrdzv history" in (await run("status", "job")).err
    assert (await run("history", "job")).code == 0
    assert (await run("reset", "job")).out == "deleted job 'job'\n"
    gone = await run("history", "job")
    assert (gone.code, "there is no history of a job 'job'" in gone.err) == (1, True)


async def test_drain_names_what_is_wrong(url):
    await form(url, "a", host="gpu-1")
    for arguments, code, message in [
        (["a"], 1, "cannot be drained"),
        (["--host", "gpu-2"], 1, "no node on host 'gpu-2'; its hosts are gpu-1"),
        ([], 2, "one of the arguments node_id --host is required"),
    ]:
        result = await run("drain", "job", *arguments)
        assert (result.code, message in result.err) == (code, True)


def samples(families):
    return {(each.name, *each.labels.values()): each.value for f in families for each in f.samples}


async def test_metrics_are_served_on_loopback_until_a_signal(url):
    run_id = 'say "hi"\n'
    (a, _), _ = await form(url, "ab", 1, run_id=run_id)
    spares = [await start(node(url, name, 1, 2, run_id=run_id).join()) for name in "st"]
    await waiting(url, *"st", run_id=run_id)
    await Raw(url).lapse('jobs/say "hi"%0A/members/b')
    await a.join()
    with subprocess.Popen([*COMMAND, "metrics", "--port", "0"], stdout=subprocess.PIPE) as server:
        try:
            address = (await asyncio.to_thread(server.stdout.readline)).decode().strip()
            listening = psutil.Process(server.pid).net_connections()
            assert {each.laddr.ip for each in listening} == {"127.0.0.1"}
            opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            with await asyncio.to_thread(opener.open, address) as page:
                found = samples(text_string_to_metric_families(page.read().decode()))
        finally:
            server.send_signal(signal.SIGTERM)
    assert server.returncode == 0
    assert found.pop(("asyncrdzv_lost_seconds_total", run_id)) >= 0
    assert found == {
        ("asyncrdzv_up",): 1,
        ("asyncrdzv_world_size", run_id): 2,
        ("asyncrdzv_spares", run_id): 1,
        ("asyncrdzv_stall_seconds", run_id): 0,
        ("asyncrdzv_regroups_total", "died", run_id): 1,
    }
    for each in spares:
        each.cancel()


async def test_counters_keep_growing_when_the_history_forgets(url, monkeypatch):
    monkeypatch.setattr(HistoryKeys, "SLOTS", 3)
    (a,), _ = await form(url, "a")
    collector = JobsCollector(url, 30)
    for count in range(1, 7):
        await join_all([a])
        found = await asyncio.to_thread(lambda: samples(collector.collect()))
        assert found["asyncrdzv_regroups_total", "job", "rejoined"] == count


def test_an_etcd_that_is_down_is_a_figure():
    with nobody_listening() as address:
        assert samples(JobsCollector(address, 0).collect()) == {("asyncrdzv_up",): 0}
