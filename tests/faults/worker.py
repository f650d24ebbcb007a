"""A node for the fault harness. It joins and counts for ever, and prints all that it sees.

SIGUSR1 makes it call join() and cancel that a moment later.
"""

import asyncio
import json
import logging
import random
import signal
import sys
import time

from asyncrdzv import OutcomeUnknownError, Rendezvous, StaleRoundError, Store
from asyncrdzv._runtime import handle_of

URL, NAME, OPTIONS = sys.argv[1], sys.argv[2], json.loads(sys.argv[3])


def record(op, **fields):
    print(json.dumps({"op": op, "node": NAME, "time": time.monotonic(), **fields}), flush=True)


async def add(store, counter, token=None):
    """An add whose end is never recorded, or has no total, may or may not have been applied."""
    record("add", counter=counter, token=token)
    try:
        record("added", total=await store.add(counter, 1))
    except (StaleRoundError, OutcomeUnknownError) as error:
        record("added", total=None, error=type(error).__name__)


async def work(membership, standalone):
    token = membership.fencing_token
    roster = [[seat.node_id, seat.registration] for seat in handle_of(membership).roster]
    record("round", token=token, number=membership.round, rank=membership.rank, roster=roster)
    while True:
        # It also writes after a change, as a training step would.
        change = await membership.changed(0.05)
        if change and change.reason in ("died", "left"):
            record("gone", token=token, nodes=[node.node_id for node in change.nodes])
        await add(membership.store, f"round {token}", token)
        await add(standalone, NAME)
        if change:
            return


async def main():
    rendezvous = Rendezvous(URL, node_id=NAME, join_timeout=None, store_timeout=None, **OPTIONS)
    standalone, told = Store(URL, prefix="counters", timeout=None), asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGUSR1, told.set)
    record("started")

    async def live():
        while True:
            record("join")
            await work(await rendezvous.join(), standalone)

    while True:
        async with asyncio.TaskGroup() as group:
            living = group.create_task(live())
            await told.wait()
            living.cancel()
        told.clear()
        record("join")
        try:
            await asyncio.wait_for(rendezvous.join(), random.uniform(0, 0.03))
        except TimeoutError:
            record("cancelled")


logging.basicConfig(level=logging.ERROR)
asyncio.run(main())
