"""A released node cannot take attached objects, so a job that has some turns it away."""

from tests.torch.nodes import job, starter

RELEASED = """
import sys
from asyncrdzv import BlockingRendezvous, ConfigError
from asyncrdzv.torch import ElasticState, run_elastic

rendezvous = BlockingRendezvous(sys.argv[1], run_id="job", min_nodes=1, max_nodes=2)
try:
    run_elastic(rendezvous, print, ElasticState())
except ConfigError as error:
    print(error)
"""


def attach_and_wait_for_a_newcomer(pipe, url):
    import torch

    from asyncrdzv.torch import ElasticState, run_elastic

    def train(membership, state):
        state.attach(model=torch.nn.Linear(1, 1))
        if not state.commits:
            state.model.bias.data.fill_(7)
            pipe.send("training")
            membership.changed()
            state.commit()
        return membership.world_size, state.model.bias.item()

    return run_elastic(job(url, 1, 2, last_call=0), train, ElasticState())


def test_a_released_newcomer_is_told_to_upgrade_and_the_job_goes_on(url, released):
    with starter() as start:
        node = start(attach_and_wait_for_a_newcomer, url)
        assert node.recv() == "training"
        said = released.python("-c", RELEASED, url)
        assert "attached objects" in said
        assert "upgrade asyncrdzv" in said
        assert node.recv() == (1, 7)
