import pytest
import torch

from tests.torch.zygote import eventually
from tests.trainers.settings import EPOCHS, global_batches


@pytest.mark.slow
def test_an_accelerator_and_a_prepared_loader_follow_each_round(new_job):
    alone, job = new_job("with_accelerate", "alone"), new_job("with_accelerate")
    alone.in_process("a", 1, 1)
    job.order("c-dies-7", "hold-10")
    job.in_process("a", env={"LOCAL_RANK": "5", "RANK": "17"})
    for name in "bc":
        job.in_process(name)
    job.wait_for_step(10, world_size=2)
    job.in_process("d")
    eventually(lambda: job.status().state == "outdated", job.outputs)
    job.release(10)

    (undisturbed,), (a, b, d) = alone.results("a"), job.results(*"abd")
    for result in a, b, d:
        torch.testing.assert_close(result["weights"], undisturbed["weights"])
        assert result["changed"] == []
    kept = [list(step.values())[-1] for step in job.steps()]
    assert [sorted(index for entry in step for index in entry["samples"]) for step in kept] == [
        sorted(batch) for epoch in range(EPOCHS) for batch in global_batches(epoch)
    ]
    assert [each["LOCAL_RANK"] for each in a["seen"]] == [5, 5, 5]
    assert [each["WORLD_SIZE"] for each in b["seen"]] == [3, 2, 3]
    for each in b["seen"]:  # All are on one machine.
        assert (each["LOCAL_RANK"], each["GROUP_RANK"]) == (each["RANK"], 0)
        assert each["LOCAL_WORLD_SIZE"] == each["WORLD_SIZE"]
