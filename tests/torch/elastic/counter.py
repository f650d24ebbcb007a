"""A node whose training is counting, one step for each word from the test."""

import time

import torch
import torch.distributed as dist

from asyncrdzv.torch import ElasticState, run_elastic
from tests.torch.nodes import LONG, job, warnings_logged


def counter(pipe, url, name, least, most=None, settings=None, **options):
    """Says its count and world size whenever `train` begins or has committed, and then obeys:

    "step" commits, "end" returns, "bug" raises, and "await" commits until the round changes.
    """
    warnings = warnings_logged()

    def train(membership, state):
        while True:
            assert state.weights.unique().tolist() == [state.commits]
            pipe.send((state.commits, membership.world_size))
            order = pipe.recv()
            state.weights += 1
            if order == "end":
                return state.commits
            if order == "bug":
                raise ZeroDivisionError
            while order == "await" and membership.state == "current":
                time.sleep(0.01)
            dist.barrier()
            state.commit()

    state = ElasticState(weights=torch.zeros(100_000))
    rendezvous = job(url, least, most, node_id=name, **settings or {})
    try:
        outcome = run_elastic(rendezvous, train, state, **{"timeout": LONG} | options)
    except (Exception, SystemExit) as error:
        outcome = error
    return outcome, warnings


def tell(nodes, order):
    for node in nodes:
        node.send(order)


def all_say(nodes):
    (word,) = {node.recv() for node in nodes}
    return word


def step(nodes, times=1):
    for _ in range(times):
        tell(nodes, "step")
        word = all_say(nodes)
    return word
