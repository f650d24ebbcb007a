"""No code of the user's runs on the background loop."""

import asyncio
import contextlib
import contextvars
import logging
import random
import threading

import pytest

from asyncrdzv import BlockingStore, EtcdConnectionError, Store
from asyncrdzv._runtime import bridge, log
from tests.support import form, nobody_listening, python


@contextlib.contextmanager
def handling(emit, name="asyncrdzv"):
    logger, handler = logging.getLogger(name), logging.Handler()
    handler.emit, level = emit, logger.level
    logger.addHandler(handler)
    logger.setLevel(logging.DEBUG)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)


async def test_a_handler_that_blocks_costs_no_lease(url):
    entered, released = threading.Event(), threading.Event()
    with handling(lambda record: (entered.set(), released.wait())):
        try:
            _, members = await form(url, "ab", lease_ttl=3)
            await asyncio.to_thread(entered.wait)
            assert await members[0].changed(4) is None
            await asyncio.gather(*(m.barrier("alive") for m in members))
        finally:
            released.set()


async def test_a_handler_may_use_a_store(url):
    store = BlockingStore(url, prefix="log")
    with handling(lambda record: store.queue_push("lines", record.getMessage())):
        await form(url, "a")
        while b"'a' has rank 0 of 1" not in await Store(url, prefix="log").queue_pop("lines"):
            pass


async def test_no_record_is_handled_on_the_loop_whoever_logs_it(url):
    threads, done = set(), threading.Event()

    def emit(record):
        threads.add(threading.current_thread().name)
        if record.msg == "last":
            done.set()

    async def log_on_the_loop():
        logging.getLogger("asyncio").error("first")
        log.warning("last")

    with handling(emit, name=None):
        await form(url, "ab")
        await bridge.call(log_on_the_loop())
        await asyncio.to_thread(done.wait)
    assert "asyncrdzv-log" in threads
    assert "asyncrdzv" not in threads


def test_a_record_keeps_its_callers_context_and_a_bad_handler_stops_no_other():
    variable, seen, done = contextvars.ContextVar("variable"), [], threading.Event()

    def emit(record):
        if record.msg == "bad":
            raise ValueError
        if record.msg == "good":
            seen.append(variable.get())
            done.set()

    async def log_twice():
        log.warning("bad")
        log.warning("good")

    variable.set("mine")
    with handling(emit):
        bridge.block(log_twice())
        done.wait()
    assert seen == ["mine"]


def test_records_that_wait_at_exit_are_still_written():
    program = """
import logging, time
from asyncrdzv._runtime import bridge, log
log.addFilter(lambda record: time.sleep(0.1) or True)
async def work():
    log.warning("last words")
bridge.block(work())
"""
    assert python("-c", program).stderr == "last words\n"


async def test_arguments_are_converted_on_the_callers_thread(url):
    threads = []

    class Keys:
        def __iter__(self):
            threads.append(threading.current_thread())
            return iter(["n"])

    class Amount:
        def __index__(self):
            threads.append(threading.current_thread())
            return 2

    assert await Store(url, prefix="p").add("n", Amount()) == 2
    assert BlockingStore(url, prefix="p").multi_get(Keys()) == [b"2"]
    assert threads == [threading.current_thread()] * 2


async def test_retries_leave_the_users_random_numbers_alone():
    before = random.getstate()
    with nobody_listening() as address, pytest.raises(EtcdConnectionError):
        await Store(address, prefix="p", timeout=0.2).get("k")
    assert random.getstate() == before
