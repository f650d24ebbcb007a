"""The example notebook, and the habits of notebook users, in a real kernel."""

import asyncio
import contextlib
import html
import re

import nbformat
import psutil
import pytest
from jupyter_client.manager import start_new_async_kernel
from nbclient import NotebookClient

from asyncrdzv import Job, Store
from tests.support import ROOT

NOTEBOOK = ROOT / "examples" / "notebook.ipynb"

FLAVOURS = pytest.mark.parametrize(
    ("kind", "wait"),
    [("Rendezvous", "await "), ("BlockingRendezvous", "")],
    ids=["async", "blocking"],
)


@pytest.fixture(scope="module", autouse=True)
def private_jupyter(tmp_path_factory):
    """Keeps the user's profiles, kernels and history out of it."""
    with pytest.MonkeyPatch.context() as patch:
        for name in ("IPYTHONDIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR"):
            patch.setenv(name, str(tmp_path_factory.mktemp("jupyter")))
        patch.delenv("MPLBACKEND", raising=False)
        yield


def rows(page):
    return [
        [html.unescape(cell) for cell in re.findall(r"<td[^>]*>(.*?)</td>", row)]
        for row in re.findall(r"<tr[^>]*>(.*?)</tr>", page)[1:]
    ]


@pytest.mark.slow
def test_the_example_runs(tmp_path):
    notebook = nbformat.read(NOTEBOOK, as_version=4)
    assert not any(cell.get("outputs") for cell in notebook.cells), "store it without outputs"
    NotebookClient(notebook, timeout=120, resources={"metadata": {"path": tmp_path}}).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    shown = [output.data for output in outputs if "data" in output]
    [table] = (each["text/html"] for each in shown if "text/html" in each)
    assert [row[0] for row in rows(table)] == ["0", "1"]
    assert ": finished, round" in table
    assert "lr 0.002" in table
    printed = "".join(output.get("text", "") for output in outputs)
    rounds = re.findall(r"\[worker 0\]:round \d+: (\d) workers, from step (\d+)", printed)
    assert (rounds[0], [size for size, _ in rounds[-2:]]) == (("2", "0"), ["3", "2"])
    assert "because an operator drains it" in printed
    assert all(int(step) >= 30 for _, step in rounds[1:])
    assert "was killed by SIGKILL" in printed
    assert float(re.search(r"error is (\S+)", printed)[1]) < 0.05
    assert "Traceback" not in printed
    assert "image/png" in shown[-1]


class Kernel:
    def __init__(self, manager, client):
        self.manager, self._client = manager, client

    async def run(self, code, fails=False):
        """The cell's value, by MIME type, or the name of its error."""
        results = []

        def keep(message):
            if message["msg_type"] == "execute_result":
                results.append(message["content"]["data"])

        reply = await self._client.execute_interactive(
            code, output_hook=keep, stop_on_error=False, timeout=60
        )
        content = reply["content"]
        assert (content["status"] == "error") == fails, content.get("traceback")
        return content["ename"] if fails else results[0] if results else None

    async def value(self, code):
        return (await self.run(code))["text/plain"]

    async def interrupt(self, code, url):
        """Run a cell that does not end, and interrupt it once it has begun."""
        # The store outlives the cell, since Python drops an interrupt that lands in a finalizer.
        await self.run(f"signs = BlockingStore({url!r}, prefix='signs')")
        cell = asyncio.create_task(self.run(f"signs.set({code!r}, '')\n{code}", fails=True))
        async with Store(url, prefix="signs") as signs:
            await signs.wait([code])
        await self.manager.interrupt_kernel()
        assert await cell in ("KeyboardInterrupt", "CancelledError")
        await self.run("signs.close()")


@contextlib.asynccontextmanager
async def new_kernel():
    manager, client = await start_new_async_kernel()
    try:
        kernel = Kernel(manager, client)
        await kernel.run("from asyncrdzv import *")
        yield kernel
    finally:
        await manager.shutdown_kernel()
        client.stop_channels()


@pytest.fixture(scope="module")
async def kernel(private_jupyter):
    async with new_kernel() as kernel:
        yield kernel


async def until(job, holds):
    async with asyncio.timeout(60), contextlib.aclosing(job.events()) as events:
        async for event in events:
            if holds(event.status):
                return


@FLAVOURS
async def test_a_node_lives_across_cells_and_shows_as_a_table(kernel, url, kind, wait):
    name = "<img src=x> & $1"
    await kernel.run(f"node = {kind}({url!r}, run_id='a', min_nodes=1, node_id={name!r})")
    table = (await kernel.run(f"membership = {wait}node.join(); membership"))["text/html"]
    await kernel.run(f"{wait}membership.store.set('key', 'value')")
    assert await kernel.value(f"{wait}membership.store.get('key')") == "b'value'"
    status = (await kernel.run(f"await Job({url!r}, 'a').status()"))["text/html"]
    for page in (table, status):
        assert [row[:2] for row in rows(page)] == [["0", name]]
        assert "<img" not in page
    await kernel.run(f"{wait}node.leave()")


@FLAVOURS
async def test_interrupting_a_join_leaves_no_ghost(kernel, url, kind, wait):
    job = Job(url, "a")
    # The lease outlasts the test, so only a real leave can remove the node.
    await kernel.run(f"node = {kind}({url!r}, run_id='a', min_nodes=2, lease_ttl=3600)")
    for _ in range(2):
        cell = asyncio.create_task(kernel.run(f"{wait}node.join()", fails=True))
        await until(job, lambda status: status.spares)
        await kernel.manager.interrupt_kernel()
        assert await cell in ("KeyboardInterrupt", "CancelledError")
        await until(job, lambda status: not status.spares)


@FLAVOURS
async def test_running_a_cell_again_replaces_its_node(kernel, url, kind, wait):
    # With room for two, a ghost would get a rank. Out[] keeps each old membership alive.
    cell = (
        f"node = {kind}({url!r}, run_id='a', min_nodes=1, max_nodes=2, last_call=0, "
        f"node_id='me', lease_ttl=3600)\nmembership = {wait}node.join()\nmembership"
    )
    await kernel.run(cell)
    for _ in range(2):
        await kernel.run("old = membership")
        await kernel.run(cell)
        assert await kernel.value("membership.rank, membership.world_size") == "(0, 1)"
        assert await kernel.run(f"{wait}old.store.set('k', 'v')", fails=True) == "StaleRoundError"
    status = await Job(url, "a").status()
    assert ([node.node_id for node in status.nodes], status.spares) == (["me"], ())
    await kernel.run(f"{wait}node.leave()")


@FLAVOURS
async def test_an_interrupt_spares_the_local_etcd_and_a_member(kernel, kind, wait):
    await kernel.run("etcd = LocalEtcd().start()")
    url = (await kernel.value("etcd.url")).strip("'")
    await kernel.run(f"node = {kind}(etcd.url, run_id='a', min_nodes=1)")
    await kernel.run(f"membership = {wait}node.join()")
    await kernel.interrupt(f"{wait}membership.changed()", url)
    assert (
        await kernel.value(f"membership.state, {wait}membership.store.add('n', 1)")
        == "('current', 1)"
    )
    await kernel.run(f"{wait}node.leave(); etcd.stop()")


CELL = """
import os, time
os.environ["PYTHONPATH"] = {no_torch!r}

def main():
    store = BlockingStore(os.environ["ASYNCRDZV_URL"], prefix="cell")
    store.set("began", "")
    raise KeyError(store.get("go"))
"""


async def test_a_cells_workers_survive_an_interrupt_and_fail_with_its_source(kernel, url):
    await kernel.run(CELL.format(no_torch=str(ROOT / "tests/launcher/no_torch")))
    await kernel.run(f"run = await launch(main, url={url!r}, max_restarts=0)")
    pids = await kernel.value("run.pids")
    async with Store(url, prefix="cell") as store:
        await store.wait(["began"])
        # An interrupt that comes just before a sleep is raised only at its end.
        for code in "while True: time.sleep(0.1)", "await run.wait()":
            await kernel.interrupt(code, url)
        assert await kernel.value("run.pids") == pids
        await store.set("go", "late")
    await kernel.run("try: await run.wait()\nexcept WorkerFailedError as error: text = str(error)")
    assert 'raise KeyError(store.get("go"))' in await kernel.value("text")


async def test_killing_the_kernel_ends_its_workers_standbys_and_etcd():
    async with new_kernel() as kernel:
        await kernel.run(CELL.format(no_torch=str(ROOT / "tests/launcher/no_torch")))
        await kernel.run("run = await launch(main, nodes=2)")
        process = psutil.Process(int(await kernel.value("os.getpid()")))
        children = process.children(recursive=True)
        assert len(children) > 3
        process.kill()
        await until_gone(children)


async def until_gone(processes):
    async with asyncio.timeout(60):
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                while process.status() != psutil.STATUS_ZOMBIE:
                    await asyncio.sleep(0.02)


async def test_shutting_the_kernel_down_ends_its_node_and_its_etcd(url):
    async with new_kernel() as kernel:
        await kernel.run(f"node = Rendezvous({url!r}, run_id='a', min_nodes=1, lease_ttl=30)")
        await kernel.run("await node.join()")
        etcd = psutil.Process(int(await kernel.value("LocalEtcd().start().members[0].pid")))
    # A kernel that is slow to exit is killed, and then its node's lease has to lapse.
    await until(Job(url, "a"), lambda status: not status.nodes)
    await until_gone([etcd])
