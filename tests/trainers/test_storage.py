"""Storage that is full or hangs costs a trainer a checkpoint, and not its run."""

import pytest

QUICK = [("hugging_face", "full", True)]
CASES = [
    *QUICK,
    ("lightning", "full", True),
    *((name, "hung", True) for name in ("hugging_face", "lightning")),
    *((name, "hung_in_a_write", False) for name in ("hugging_face", "lightning")),
    *(
        (name, fault, False)
        for name in ("hugging_face_fsdp", "lightning_fsdp")
        for fault in ("full", "hung")
    ),
]


@pytest.mark.parametrize(
    ("name", "fault", "in_process"),
    [pytest.param(*case, marks=[pytest.mark.slow] * (case not in QUICK)) for case in CASES],
)
def test_training_goes_on_and_checkpoints_come_again(new_job, name, fault, in_process):
    job = new_job(None)
    arguments = name, fault, str(job.folder), job.url if in_process else None
    job.check(f"from tests.trainers import storage; storage.check(*{arguments})")


def test_no_url_becomes_a_folder(new_job):
    job = new_job(None)
    job.check(
        f"from tests.trainers import storage; storage.no_url_becomes_a_folder('{job.folder}')"
    )
