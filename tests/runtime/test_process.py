"""What asyncrdzv does to the process that imports it."""

import contextvars
import os

import asyncrdzv
from asyncrdzv._runtime import bridge
from tests.support import nobody_listening, python

JOIN = """
import asyncrdzv, os, sys
rendezvous = asyncrdzv.BlockingRendezvous(sys.argv[1], run_id="job", min_nodes=1)
membership = rendezvous.join()
"""


def test_importing_loads_neither_torch_nor_grpc():
    program = """
import os, sys
before = dict(os.environ)
import asyncrdzv
assert not {"torch", "grpc"} & set(sys.modules) and os.environ == before
from asyncrdzv import *
print("torch" in sys.modules)
"""
    assert python("-c", program).stdout == "False\n"


def test_every_public_name_is_documented():
    assert [name for name in asyncrdzv.__all__ if not getattr(asyncrdzv, name).__doc__] == []


def test_a_blocking_call_sees_its_callers_context():
    variable = contextvars.ContextVar("variable")

    async def read():
        return variable.get()

    for value in ("first", "second"):
        variable.set(value)
        assert bridge.block(read()) == value


def test_exit_is_silent_with_everything_left_open():
    program = """
import asyncio, asyncrdzv, logging, threading
# With -Xdev, asyncio also reports each step that a busy machine makes slow.
logging.getLogger("asyncio").addFilter(lambda record: not record.msg.startswith("Executing"))
etcd = asyncrdzv.LocalEtcd().start()
print(etcd.members[0].pid)
membership = asyncrdzv.BlockingRendezvous(etcd.url, run_id="job", min_nodes=1).join()
store = asyncrdzv.BlockingStore(etcd.url, prefix="p")
store.set("k", "v")
threading.Thread(target=store.get, args=("never",), daemon=True).start()
events = asyncrdzv.Job(etcd.url, "job").events()
async def first():
    await anext(events)
asyncio.run(first())
"""
    result = python("-Xdev", "-Werror", "-c", program)
    assert result.stderr == ""
    assert not os.path.exists(f"/proc/{int(result.stdout)}")


def test_exit_ends_the_tasks_that_grpc_has_started_by_itself():
    program = """
import asyncio
from asyncrdzv._runtime import bridge
async def linger():
    try:
        await asyncio.sleep(1000)
    except asyncio.CancelledError:
        print("ended")
async def call():
    asyncio.create_task(linger())
bridge.block(call())
"""
    result = python("-c", program)
    assert (result.stdout, result.stderr) == ("ended\n", "")


def test_a_forked_child_is_told_to_spawn_and_harms_nothing(url):
    program = """
if not os.fork():
    try:
        membership.store.set("k", "v")
    except asyncrdzv.RendezvousError as error:
        print(error)
    sys.exit()
assert os.wait()[1] == 0
print(rendezvous.join().round)
"""
    complaint, round = python("-c", JOIN + program, url).stdout.splitlines()
    assert ("'spawn'" in complaint, round) == (True, "2")


def test_http_proxy_does_not_capture_etcd_traffic(url):
    with nobody_listening() as address:
        proxies = dict.fromkeys(("http_proxy", "https_proxy", "grpc_proxy"), f"http://{address}")
        environment = os.environ | proxies | {"no_proxy": ""}
        assert python("-c", JOIN + "print(membership.rank)", url, env=environment).stdout == "0\n"
