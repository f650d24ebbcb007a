"""What early stopping and its kin look at must not depend on the world size."""

import pytest


@pytest.mark.parametrize(
    ("framework", "count"), [("classifier", 2), ("language_model", 2), ("in_lightning", 5)]
)
def test_two_ranks_get_the_values_of_the_frameworks_own_in_one_process(new_job, framework, count):
    job = new_job("evaluating")
    for name in "ab":
        job.in_process(name, 2, 2, framework=framework)
    own = job.alone(own=True, framework=framework)["values"]

    assert len(own) == count
    for result in job.results(*"ab"):
        assert result["values"] == pytest.approx(own, rel=1e-5)
