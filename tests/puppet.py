"""A node that evaluates each line of its input, and prints the result or the error as JSON."""

import json
import os
import signal
import sys
import threading

import asyncrdzv
from asyncrdzv._rendezvous.lifeline import Lifeline
from asyncrdzv._runtime import bridge, handle_of

r = asyncrdzv.BlockingRendezvous(**json.loads(sys.argv[1]))
m = None


def join():
    global m
    m = r.join()
    return [m.round, m.rank, m.world_size]


def join_in_background():
    threading.Thread(target=join, daemon=True).start()


def interrupt_the_next_call():
    """Ctrl-C, once that call has handed its work to the background loop."""

    def interrupt(work):
        del bridge.block
        threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
        return bridge.block(work)

    bridge.block = interrupt


def changed():
    change = m.changed()
    return [change.reason, *(node.node_id for node in change.nodes)]


def watched_by(count):
    """Wait until so many nodes hold this one's lifeline."""
    listener, enough = handle_of(r)._node._registration._lifeline._listener, threading.Event()

    def check():
        if len(listener._callers) >= count:
            enough.set()

    async def observe():
        listener._acceptor._on_call = lambda *call: (listener._greet(*call), check())
        check()

    bridge.block(observe())
    enough.wait()


def advertise(address):
    """As behind a NAT: the lifeline's address leads nowhere."""
    Lifeline.listen = lambda self, route: address


def fork_a_worker():
    """A child that outlives this process, until the test closes its input."""
    if not os.fork():
        os.close(1)
        sys.stdin.read()
        os._exit(0)


signal.signal(signal.SIGINT, signal.default_int_handler)
print("ready", flush=True)
for line in sys.stdin:
    try:
        reply = True, eval(line)
    except (Exception, KeyboardInterrupt) as error:
        reply = False, f"{type(error).__name__}: {error}"
    print(json.dumps(reply, default=repr), flush=True)
