"""What both trainers copy and send, with and without `copy_weights`."""

import pytest
import torch

from tests.trainers.test_faults import IN_PROCESS, SCRIPTS, let_arrive, own, own_results

__all__ = ["own", "own_results"]
BASE_BYTES = 2**21


@pytest.mark.slow
@SCRIPTS
@pytest.mark.parametrize("copy_weights", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_death_in_an_evaluation_and_an_arrival(new_job, script, own, copy_weights):
    job = new_job("counting")

    def start(name):
        job.in_process(name, 1, 2, script=script, copy_weights=copy_weights)

    job.order("b-dies-evaluating-5", "hold-8")
    start("a"), start("b")
    job.wait_for_step(8, world_size=1)
    let_arrive(job, 8, lambda: start("c"), IN_PROCESS)

    survivor, newcomer = job.results(*"ac")
    for result in survivor, newcomer:
        weights = {key: each for key, each in result["weights"].items() if "base" not in key}
        torch.testing.assert_close(weights, own["weights"], atol=1e-5, rtol=0)
        assert (result["evaluations"], result["counts"]) == (own["evaluations"], own["counts"])
    assert newcomer["facts"]["sent"] < BASE_BYTES
    facts, size = survivor["facts"], sum(each.nbytes for each in own["weights"].values())
    assert facts["wrappers"] == [0] * len(facts["wrappers"])
    assert sum(each >= BASE_BYTES for each in facts["copied"]) == copy_weights
    if copy_weights:
        assert facts["overlapped"][-1] > facts["copied"][-1] / 2 > size
        assert set(facts["after backward"]) == {True}
    else:
        assert max(facts["copied"]) < size / 10


def test_without_a_copy_a_callback_that_changes_the_weights_is_refused(new_job):
    job = new_job(None)
    output = job.check(
        "import pytest\n"
        "from asyncrdzv import BlockingRendezvous, ConfigError\n"
        "from tests.trainers import with_lightning as script\n"
        "script.Module.on_train_batch_end = lambda m, *_: next(m.parameters()).data.mul_(0.9)\n"
        f"rendezvous = BlockingRendezvous({job.url!r}, run_id='job', min_nodes=1, max_nodes=1)\n"
        "with pytest.raises(ConfigError) as refusal:\n"
        f"    script.main({str(job.folder)!r}, rendezvous, copy_weights=False)\n"
        "print(refusal.value)"
    )
    assert "only the optimizer's step may change the model's parameters" in output
    assert {entry["step"] for entry in job.diary()} == {0}
